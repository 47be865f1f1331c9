"""Every choice and every refusal of a run on a fixed data set, made before any weights load."""

import math
from dataclasses import dataclass
from typing import Any

from grpo.learner.launch import Launch, choose_precision
from grpo.learner.sharding import choose_sharding
from grpo.models.hardware import Precision
from grpo.models.loading import new_adapter
from grpo.runtime.checkpoint import Checkpoint
from grpo.runtime.console import say_loading
from grpo.runtime.errors import UserError
from grpo.runtime.tracking import check_installed
from grpo.trainer.best import check_can_compare
from grpo.trainer.schedule import count_in_steps
from grpo.trainer.supervised.config import SupervisedConfig
from grpo.trainer.supervised.data import SupervisedData
from grpo.trainer.supervised.objective import Objective


@dataclass(frozen=True)
class SupervisedPlan:
    """What a run will do. Rank 0 alone has it: the others never read the data or the run folder."""

    config: SupervisedConfig  # with epochs and ratios turned into steps, and the learning rate filled in
    objective: Objective
    data: SupervisedData
    steps_per_epoch: int  # the last step of an epoch takes the examples that are left
    is_adapter: bool
    resumed_adapter: dict[str, Any] | None  # describes the one that the run has trained so far
    precision: Precision

    def check_same_data(self, checkpoint: Checkpoint) -> None:
        if "supervised" not in checkpoint.state:
            raise UserError(f"{checkpoint.path} is not a checkpoint of this command. To start from it, export it.")
        before = checkpoint.state["supervised"]["contents"]["the training data"]
        now = self.data.contents["the training data"]
        if before != now:
            raise UserError(
                f"The run being resumed had other training data ({before}; now {now}), so it would repeat or skip "
                "some. Use the same data and `data` settings, or start a new run from its model."
            )


def resolve(
    config: SupervisedConfig, kind: type[Objective], launch: Launch, checkpoint: Checkpoint | None
) -> SupervisedPlan:
    """Reads the model's config and the data. It loads no weights. `checkpoint` is the one to resume."""
    if not config.model:
        raise UserError("There is no model to train. Set `model` to a Hub id or a folder.")
    if not config.data.path:
        raise UserError("There is no data to train on. Set data.path to a file or a Hub id.")
    check_installed(config.report_to)
    precision = choose_precision(config, launch.device)
    choose_sharding(launch, config, precision)

    say_loading("the tokenizer, and tokenizing the data")
    objective = kind(config)
    resumed_adapter = checkpoint.state["model"]["adapter"] if checkpoint and config.lora.rank else None
    adapter = new_adapter(objective.model, config.lora, None, resumed_adapter) or objective.model.adapter
    data = SupervisedData(config.data, objective)

    config.optim.learning_rate = config.optim.peak_rate(is_adapter=adapter is not None)
    steps_per_epoch = math.ceil(len(data.training) / config.batch_size)
    count_in_steps(config, steps_per_epoch)
    check_can_compare(config, has_held_out=bool(data.held_out))
    plan = SupervisedPlan(config, objective, data, steps_per_epoch, adapter is not None, resumed_adapter, precision)
    if checkpoint:
        plan.check_same_data(checkpoint)
    return plan
