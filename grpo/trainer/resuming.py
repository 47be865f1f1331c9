"""Which checkpoint a run goes on from, and whether it may."""

import re
from pathlib import Path
from typing import Any

from grpo.curriculum import config as curriculum
from grpo.runtime.checkpoint import Checkpoints
from grpo.runtime.config import check_unchanged, flatten
from grpo.runtime.errors import UserError
from grpo.runtime.run_folder import RunFolder
from grpo.trainer.config import GRPOConfig

# With one of these changed, a checkpoint's weights or its place in the data would mean something else.
_FIXED = ("model", "seed", "loading.", "lora.", "optim.optimizer", "data.shuffle_dataset", "rollout.group_size")
_EDITABLE = (
    *("max_steps", "save_steps", "eval_steps", "save_total_limit", "resume", "push_to_hub", "report_to", "run_name"),
    *("optim.learning_rate", "optim.lr_scheduler_type", "optim.warmup_steps", "num_completions_to_print", "scoring."),
)


def checkpoint_to_resume(folder: RunFolder, asked: bool | str | Path | None, resume: bool) -> Path | None:
    """`asked` is `resume_from_checkpoint`. Refuses whatever would overwrite a trained step."""
    folder.check(resume or bool(asked))
    steps = folder.checkpoints.steps()
    newest = folder.checkpoints.path(steps[-1]) if steps else None
    if asked is True and not newest:
        raise UserError(
            f"resume_from_checkpoint: {folder.path} has no checkpoint. Set `resume` to start if it has none."
        )
    if not asked or asked is True:
        return newest
    path = Path(asked).expanduser().resolve()
    if not path.is_dir() or not re.fullmatch(r"step-\d+", path.name):
        raise UserError(f"resume_from_checkpoint: {asked} is not one of grpo's checkpoints, RUN/checkpoints/step-N.")
    if newest and path != newest.resolve():
        raise UserError(f"{folder.path} is at {newest.name}. To go on from {asked}, set another output_dir.")
    if not newest:
        folder.check(resume=False)
    return path


def check_edits(before: dict[str, Any], config: GRPOConfig) -> None:
    """The parts were built from `before`, and would follow another change only in part."""
    old, new = flatten(before), flatten(config.model_dump(mode="json"))
    if edited := [key for key in old | new if old.get(key) != new.get(key) and not key.startswith(_EDITABLE)]:
        raise UserError(
            f"trainer.args: {edited[0]} was changed, which needs a new trainer. "
            f"These can change between calls: {', '.join(name.rstrip('.') for name in _EDITABLE)}."
        )


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def read_checked(checkpoint: Path, config: GRPOConfig) -> dict[str, Any]:
    if not config.num_train_epochs and (step := step_of(checkpoint)) > config.max_steps:
        raise UserError(f"max_steps = {config.max_steps}, but {checkpoint.parent.parent} is already at step {step}.")
    saved = Checkpoints(checkpoint.parent).load(step_of(checkpoint))
    check_unchanged(saved["config"], config, (*_FIXED, *curriculum.FIXED_ON_RESUME))
    return saved
