"""`Delivery`, the way that the learner's weights reach a replica, and the folders for weights that go through files."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from grpo.runtime.seeds import derive_seed

LABEL_PREFIX = "grpo-"


class Delivery(ABC):
    """Takes each version of the weights to a fleet's replicas. A `label` is the fleet's unique name for a version."""

    likely_fault = "It may have skipped a tensor"  # for the error message, if a replica fails the probe

    @abstractmethod
    def stage(self, label: str) -> None:
        """Readies a version for sending. Runs once for each, on the learner's thread, while replicas still generate."""

    @abstractmethod
    async def send(self, replica: Any, label: str) -> None:
        """Loads the staged version into a replica, which is paused."""

    async def check(self, replica: Any, label: str) -> None:  # noqa: B027
        """Looks for faults that the probe cannot show, on a replica that runs its first version and has no requests."""

    async def leave(self, replica: Any) -> None:  # noqa: B027
        """Frees what is held for a replica that is lost, or whose run is ending."""


@contextmanager
def scratch_folder(root: str | None, run_folder: Path) -> Iterator[Path]:
    """A temporary folder for weights in transit. It is named after the run, so a resume clears what a kill left."""
    run_hash = derive_seed(str(run_folder.resolve()))
    folder = Path(root or run_folder).expanduser().resolve() / f".weights-{run_hash:x}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def new_version_folder(root: Path, label: str, keep: int = 0) -> Path:
    """Makes the folder for a version, and deletes all but the newest `keep` of the earlier versions' folders."""
    earlier = sorted(root.glob(f"{LABEL_PREFIX}*"), key=lambda path: int(path.name.rpartition("-")[2]), reverse=True)
    for folder in earlier[keep:]:
        shutil.rmtree(folder)
    (root / label).mkdir()
    return root / label
