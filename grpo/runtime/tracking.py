"""wandb and TensorBoard, through Accelerate's trackers. Neither is imported unless `report_to` names it.

After a resume, each shows the run as `metrics.jsonl` has it, without the steps that were lost.
"""

import json
import os
import sys
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from accelerate.tracking import TensorBoardTracker, WandBTracker

from grpo.runtime.console import say
from grpo.runtime.errors import UserError, brief
from grpo.runtime.extras import require
from grpo.runtime.files import json_line, write_text
from grpo.runtime.secrets import masked, redact

Row = Mapping[str, Any]


def check_installed(names: Sequence[str], setting: str = "report_to") -> None:
    """Refuses a tracker whose library is missing."""
    for name in names:
        require(name, user=setting)


@contextmanager
def tracking(
    names: Sequence[str],
    folder: Path,
    run_id: str,
    run_name: str,
    config: Row,
    history: Sequence[Row] = (),
    wandb_project: str | None = None,
) -> Iterator[Callable[[Row], None]]:
    """Gives a function that logs one row of metrics.

    A resumed run passes the same `run_id`, and as `history` the rows up to the step that it goes on from.
    """
    with ExitStack() as stack:
        trackers: list[_TensorBoard | _Wandb] = []
        if "tensorboard" in names:
            trackers.append(stack.enter_context(closing(_TensorBoard(folder, history))))
        if "wandb" in names:
            trackers.append(
                stack.enter_context(closing(_Wandb(folder, run_id, run_name, config, history, wandb_project)))
            )

        def log(row: Row) -> None:
            for tracker in trackers:
                tracker.log(row)

        yield log


class _TensorBoard:
    """Logs to `tensorboard/`, whose readers drop the steps that came after `history`."""

    def __init__(self, folder: Path, history: Sequence[Row]) -> None:
        self._tracker = TensorBoardTracker("tensorboard", folder, purge_step=_last_step(history) + 1)
        _start(self._tracker)

    def log(self, row: Row) -> None:
        self._tracker.log(_values(row), step=row["step"])

    def close(self) -> None:
        self._tracker.finish()


class _Wandb:
    """Logs to wandb, which ignores a step that it has had, and not all of whose servers can rewind a run.

    So a resume goes on in the same wandb run only if it repeats no step of it. Otherwise it starts a new one, which
    gets the history first. `wandb/position.json` names the current wandb run, and the last row that it got.
    """

    def __init__(
        self, folder: Path, run_id: str, run_name: str, config: Row, history: Sequence[Row], project: str | None
    ) -> None:
        self._project = project or os.environ.get("WANDB_PROJECT", "grpo")
        self._folder = folder
        self._run_id = run_id
        self._run_name = run_name
        self._config = config
        self._position = folder / "wandb" / "position.json"
        by_step: dict[int, Row] = {}
        for row in history:
            by_step[row["step"]] = {**by_step.get(row["step"], {}), **row}
        self._rows = list(by_step.values())
        self._sent = 0  # how many of the rows the wandb run has
        position = self._read_position()
        checksums = [_checksum(row) for row in self._rows]
        if position and position["last_row"] in checksums:
            self._open(position["wandb_id"])
            self._sent = checksums.index(position["last_row"]) + 1
        elif position or history:
            self._open_another()
        else:
            self._open(run_id)

    def log(self, row: Row) -> None:
        if row["step"] == _last_step(self._rows):  # its evaluation has been made up
            if self._sent == len(self._rows):
                self._tracker.finish()
                self._open_another()
            row = {**self._rows.pop(), **row}
        self._rows.append(row)
        self._send()

    def close(self) -> None:
        try:
            self._send()
        finally:
            self._tracker.finish()

    def _read_position(self) -> dict[str, Any] | None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            position = json.loads(self._position.read_bytes())
            if position["run_id"] == self._run_id:
                return position
        return None

    def _open_another(self) -> None:
        """Starts a new wandb run, which is to get all the rows."""
        self._open(f"{self._run_id}-{uuid.uuid4().hex[:6]}")
        self._sent = 0
        say(f"wandb cannot log a step twice, so the whole history goes to a new run there, {self._wandb_id}.")

    def _open(self, wandb_id: str) -> None:
        self._wandb_id = wandb_id
        self._tracker = WandBTracker(
            self._project, dir=self._folder, id=wandb_id, name=self._run_name, config=self._config, resume="allow"
        )
        with _keys_masked_in_argv():
            _start(self._tracker)

    def _send(self) -> None:
        """Sends the rows that the wandb run does not have."""
        unsent = self._rows[self._sent :]
        if not unsent:
            return
        # The position first: one that is ahead of wandb costs a new run, where one behind it would keep a lost step.
        position = {"run_id": self._run_id, "wandb_id": self._wandb_id, "last_row": _checksum(unsent[-1])}
        write_text(self._position, [json.dumps(position)])
        for row in unsent:
            # Given a step, wandb holds the row back until the next one.
            self._tracker.log(_values(row), step=row["step"], commit=True)
            self._sent += 1


@contextmanager
def _keys_masked_in_argv() -> Iterator[None]:
    """Masks the keys in `sys.argv`, which wandb records, with no setting for what to record in its place."""
    typed = sys.argv
    sys.argv = [redact(word) for word in masked(typed)]
    try:
        yield
    finally:
        sys.argv = typed


def _start(tracker: Any) -> None:
    try:
        tracker.start()
    except Exception as error:  # most often a missing login
        raise UserError(f"report_to: {tracker.name} could not start. {brief(error)}") from None


def _last_step(rows: Sequence[Row]) -> int:
    return rows[-1]["step"] if rows else -1


def _checksum(row: Row) -> int:
    """A checksum that is the same for a row and for what its line in `metrics.jsonl` reads back as."""
    return zlib.crc32(json_line(dict(sorted(row.items()))).encode())


def _values(row: Row) -> dict[str, Any]:
    return {name: value for name, value in row.items() if name != "step" and value is not None}
