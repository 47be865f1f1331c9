"""The ways in which weights, gradients and the optimizer's state lie over the ranks."""

from grpo.learner.config import LearnerSettings
from grpo.learner.launch import Launch
from grpo.learner.sharding.interface import Sharding
from grpo.learner.sharding.replicated import Replicated
from grpo.models.hardware import Precision


def choose_sharding(launch: Launch, config: LearnerSettings, precision: Precision) -> type[Sharding]:
    """The strategy that the launcher asks for. Refuses settings that it cannot train with."""
    strategy: type[Sharding] = Replicated
    if launch.uses_deepspeed:
        from grpo.learner.sharding import zero

        stage = zero.configure(launch.accelerator, config, precision)
        strategy = zero.Zero3 if stage == 3 else zero.Zero
    elif launch.uses_fsdp:
        from grpo.learner.sharding.fsdp import Fsdp

        strategy = Fsdp
    strategy.check(config)
    return strategy
