"""What a way for the learner's weights to reach a sampler must do."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from grpo.runtime.seeds import derive_seed

LABEL_PREFIX = "grpo-"


class Delivery(ABC):
    likely_fault = "It may have skipped a tensor"  # if the probe fails

    @abstractmethod
    def stage(self, label: str) -> None:
        """Runs once per version, on the learner's thread, while the samplers still generate."""

    @abstractmethod
    async def send(self, sampler: Any, label: str) -> None:
        """The sampler is paused."""

    async def leave(self, sampler: Any) -> None:  # noqa: B027
        """The sampler is lost, or the run is ending."""


@contextmanager
def scratch_folder(root: str | None, run_folder: Path) -> Iterator[Path]:
    """Named after the run, so that a resume clears what a kill left."""
    folder = Path(root or run_folder).expanduser().resolve() / f".weights-{derive_seed(str(run_folder.resolve())):x}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def new_version_folder(root: Path, label: str, keep: int = 0) -> Path:
    """Deletes all but `keep` of the earlier versions'."""
    earlier = sorted(root.glob(f"{LABEL_PREFIX}*"), key=lambda path: int(path.name.rpartition("-")[2]), reverse=True)
    for folder in earlier[keep:]:
        shutil.rmtree(folder)
    (root / label).mkdir()
    return root / label
