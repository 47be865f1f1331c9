"""Which checkpoint a run goes on from, and whether it may."""

import re
from pathlib import Path
from typing import Any

from grpo.curriculum import config as curriculum
from grpo.curriculum.sources import Moves
from grpo.rollout.engines.interface import NOTHING
from grpo.runtime.checkpoint import Checkpoint, read_checkpoint
from grpo.runtime.config import check_unchanged, flatten
from grpo.runtime.errors import UserError
from grpo.runtime.run_folder import RunFolder
from grpo.trainer.config import RunConfig

# With one of these changed, a checkpoint's weights or its place in the data would mean something else.
_FIXED = ("model", "seed", "loading.", "lora.", "optim.optimizer", "data.shuffle_dataset", "rollout.group_size")
_EDITABLE = (
    *("max_steps", "save_steps", "eval_steps", "save_total_limit", "resume", "push_to_hub", "report_to", "run_name"),
    *("optim.learning_rate", "optim.lr_scheduler_type", "optim.warmup_steps", "num_completions_to_print", "scoring."),
)


def checkpoint_to_resume(
    folder: RunFolder, config: RunConfig, asked: bool | str | Path | None = None, trained_to: int | None = None
) -> Checkpoint | None:
    """`asked` is `resume_from_checkpoint`, and `trained_to` the step of a trainer that has run before.

    Refuses whatever would overwrite a trained step.
    """
    folder.check(config.resume or bool(asked) or trained_to is not None)
    named = _named(folder, asked) if asked and asked is not True else None
    step = int(named.name.removeprefix("step-")) if named else max(folder.checkpoints.steps(), default=0)
    if asked is True and not step:
        raise UserError(
            f"resume_from_checkpoint: {folder.path} has no checkpoint. Set `resume` to start if it has none."
        )
    if step <= (trained_to or 0):
        return None
    if not config.num_train_epochs and step > config.max_steps:
        raise UserError(f"max_steps = {config.max_steps}, but {named or folder.path} is already at step {step}.")
    found = Checkpoint(step, named, read_checkpoint(named)) if named else folder.checkpoints.newest_whole()
    check_unchanged(found.state["config"], config, (*_FIXED, *curriculum.FIXED_ON_RESUME))
    return found


def check_edits(before: dict[str, Any], config: RunConfig) -> None:
    """The parts were built from `before`, and would follow another change only in part."""
    old, new = flatten(before), flatten(config.model_dump(mode="json"))
    if edited := [key for key in old | new if old.get(key) != new.get(key) and not key.startswith(_EDITABLE)]:
        raise UserError(
            f"trainer.args: {edited[0]} was changed, which needs a new trainer. "
            f"These can change between calls: {', '.join(name.rstrip('.') for name in _EDITABLE)}."
        )


def groups_to_score_again(state: dict[str, Any], moves: Moves) -> dict[str, Any]:
    """A scheduler's state in which no waiting group has rewards, since they came from other data or code.

    The responses stay, as finished drafts. A group whose row is gone is dropped as stale.
    """
    buffer = state["buffer"]
    unfinished = {saved["group_id"]: saved for saved in state.get("unfinished", [])}
    groups = []
    to_run = []
    for group in buffer["groups"]:
        prompt_id = moves.get(group["prompt_id"], group["prompt_id"])
        if prompt_id is not None:
            emptied: dict[str, list[Any]] = {name: [] for name, value in group.items() if isinstance(value, list)}
            groups.append(group | emptied | {"prompt_id": prompt_id})
            to_run.append((unfinished.get(group["group_id"]) or _as_drafts(group)) | {"prompt_id": prompt_id})
    stale = buffer["counts"]["dropped/stale"] + len(buffer["groups"]) - len(groups)
    buffer = buffer | {"groups": groups, "counts": buffer["counts"] | {"dropped/stale": stale}}
    return state | {"buffer": buffer, "unfinished": to_run}


def _as_drafts(group: dict[str, Any]) -> dict[str, Any]:
    responses = [stored["record"] for stored in group["responses"]]
    drafts = [{name: response[name] for name in vars(NOTHING)} for response in responses]
    return {"group_id": group["group_id"], "prompt_ids": responses[0]["prompt_ids"], "drafts": drafts}


def _named(folder: RunFolder, asked: str | Path) -> Path:
    path, steps = Path(asked).expanduser().resolve(), folder.checkpoints.steps()
    if not path.is_dir() or not re.fullmatch(r"step-\d+", path.name):
        raise UserError(f"resume_from_checkpoint: {asked} is not one of grpo's checkpoints, RUN/checkpoints/step-N.")
    if not steps:
        folder.check(resume=False)
    elif path != folder.checkpoints.path(steps[-1]).resolve():
        raise UserError(f"{folder.path} is at step-{steps[-1]}. To go on from {asked}, set another output_dir.")
    return path
