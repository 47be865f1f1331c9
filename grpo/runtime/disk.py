"""Whether a run's checkpoints will fit the disk, found out before the first step."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from grpo.runtime.errors import UserError
from grpo.runtime.numbers import counted


@dataclass(frozen=True)
class DiskUse:
    """The most that the rest of a run adds to its folder, without the logs."""

    checkpoints: int
    checkpoint_bytes: int
    final_bytes: int = 0
    replay_bytes: int = 0  # SAC's replay buffers, which do not grow with the number of checkpoints

    @property
    def total_bytes(self) -> int:
        return self.checkpoints * self.checkpoint_bytes + self.final_bytes + self.replay_bytes

    def __str__(self) -> str:
        final = "final/ and " if self.final_bytes else ""
        checkpoints = counted(self.checkpoints, "checkpoint")
        replay = "the replay buffer and " if self.replay_bytes else ""
        return f"{decimal(self.total_bytes)} for {final}{replay}{checkpoints} of {decimal(self.checkpoint_bytes)}"

    def check(self, folder: Path, interval_setting: str = "save_steps") -> None:
        """Refuses a run that would fill the folder's disk. The message advises raising `interval_setting`."""
        usage = shutil.disk_usage(nearest_existing(folder))
        if usage.total and self.total_bytes > usage.free:  # a mounted bucket may report no size at all
            lower = "algorithm.buffer_size or save_total_limit" if self.replay_bytes else "save_total_limit"
            raise UserError(
                f"This run needs {self}, and the disk of {folder} has {decimal(usage.free)} free. "
                f"Set a lower {lower} or a higher {interval_setting}, free some space, or use another disk."
            )


def checkpoints_added(saves: int, limit: int | None, held: int) -> int:
    """How many more checkpoints there are at the fullest moment. An old one goes only once a newer one is whole."""
    return saves if limit is None else min(saves, max(limit + 1 - held, 1))


def nearest_existing(path: Path) -> Path:
    """The path itself, or its nearest parent that exists."""
    return next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.exists())
