"""Which checkpoint a run goes on from, and whether it may."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from grpo.runtime.checkpoint import Checkpoint
from grpo.runtime.config import check_unchanged, flatten
from grpo.runtime.errors import UserError
from grpo.runtime.run import checkpoint_to_resume
from grpo.runtime.run_folder import RunFolder
from grpo.trainer.config import TrainingConfig

_EDITABLE = (
    *("max_steps", "save_steps", "eval_steps", "save_total_limit", "resume", "push_to_hub", "report_to", "run_name"),
    *("optim.learning_rate", "optim.lr_scheduler_type", "optim.warmup_steps", "num_completions_to_print", "scoring."),
)


def find_checkpoint(
    folder: RunFolder, config: TrainingConfig, asked: bool | str | Path | None = None, trained_to: int | None = None
) -> Checkpoint | None:
    """As `checkpoint_to_resume`, and refuses one that these settings cannot go on from."""
    checkpoint = checkpoint_to_resume(folder, config.resume, asked, trained_to)
    if not checkpoint:
        return None
    if not config.num_train_epochs and checkpoint.step > config.max_steps:
        place = checkpoint.path if isinstance(asked, str | Path) else folder.path
        raise UserError(f"max_steps = {config.max_steps}, but {place} is already at step {checkpoint.step}.")
    check_unchanged(_with_targets_named(checkpoint.state["config"], config), config, config.fixed_on_resume)
    return checkpoint


def state_to_resume(folder: RunFolder, config: TrainingConfig) -> dict[str, Any] | None:
    """The folder's newest state, if it is of this model. A script says only later whether it resumes.

    What is loaded depends on it: the adapter's targets and the columns that are shown stay as the run had them.
    """
    for step in reversed(folder.checkpoints.steps()):
        with suppress(UserError):  # damaged, or of another run: `train` says so
            state = folder.checkpoints.load(step, verify=False)
            check_unchanged(state["config"], config, ("model", "loading.", "lora."))
            return state
    return None


def _with_targets_named(saved: dict[str, Any], config: TrainingConfig) -> dict[str, Any]:
    """Saved settings, in which default LoRA targets may since have been named. The weights' names are checked later."""
    lora = saved.get("lora", {})
    if lora.get("target_modules") or config.lora.target_modules != ["all-linear"]:
        return saved
    return saved | {"lora": lora | {"target_modules": ["all-linear"]}}


def check_edits(before: dict[str, Any], config: TrainingConfig) -> None:
    """Refuses a change to `trainer.args` that the plan, which was made from `before`, would follow only in part."""
    old = flatten(before)
    new = flatten(config.model_dump(mode="json"))
    edited = [key for key in old | new if old.get(key) != new.get(key) and not key.startswith(_EDITABLE)]
    if edited:
        raise UserError(
            f"trainer.args: {edited[0]} was changed, which needs a new trainer. "
            f"These can change between calls: {', '.join(name.rstrip('.') for name in _EDITABLE)}."
        )
