"""What neither DeepSpeed nor FSDP2 can train."""

from grpo.learner.config import LearnerSettings
from grpo.models.policy import Policy
from grpo.runtime.errors import UserError

_NOT_QUANTIZED = "A quantised model cannot be trained under {}. Use launch/ddp.yaml, or one process."


def check_shardable(config: LearnerSettings, library: str) -> None:
    """Refuses the settings, before any weights load."""
    if config.loading.quantization != "none":
        raise UserError(_NOT_QUANTIZED.format(library))
    if config.loading.train_vision:
        raise UserError(
            f"loading.train_vision does not work under {library}, whose ranks must all compute the same gradients "
            "in each pass, and a micro-batch may have no image. Use launch/ddp.yaml."
        )
    if config.optim.optimizer == "adamw_8bit":
        raise UserError(f"optim.optimizer = adamw_8bit cannot be sharded by {library}. Use adamw, or launch/ddp.yaml.")


def check_not_quantized(policy: Policy, library: str) -> None:
    """Refuses a model that was quantised by whoever loaded or saved it, which the settings do not show."""
    if policy.quantized:
        raise UserError(_NOT_QUANTIZED.format(library))
