"""wandb and TensorBoard, through Accelerate's trackers. Neither is imported unless `report_to` names it."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from accelerate.tracking import TensorBoardTracker, WandBTracker

from grpo.runtime.errors import UserError, brief
from grpo.runtime.extras import require


def check_installed(names: Sequence[str], setting: str = "report_to") -> None:
    for name in names:
        require(name, user=setting)


@contextmanager
def tracking(
    names: Sequence[str], folder: Path, run_id: str, run_name: str, config: Mapping[str, Any]
) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Gives a function that logs one row of metrics. A resumed run passes the same `run_id`."""
    trackers = []
    if "tensorboard" in names:
        trackers.append(TensorBoardTracker("tensorboard", folder))
    if "wandb" in names:
        project = os.environ.get("WANDB_PROJECT", "grpo")
        trackers.append(WandBTracker(project, dir=folder, id=run_id, name=run_name, config=config, resume="allow"))

    def log(row: Mapping[str, Any]) -> None:
        values = {name: value for name, value in row.items() if name != "step" and value is not None}
        for tracker in trackers:
            # Given a step, wandb holds the row back until the next one.
            tracker.log(values, step=row["step"], **({"commit": True} if tracker.name == "wandb" else {}))

    with ExitStack() as stack:
        for tracker in trackers:
            try:
                tracker.start()
            except Exception as error:  # most often a missing login
                raise UserError(f"report_to: {tracker.name} could not start. {brief(error)}") from None
            stack.callback(tracker.finish)
        yield log
