"""`Delivery`, the way that the learner's weights reach a replica, and the folders for weights that go through files."""

import asyncio
import shutil
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from grpo.rollout.engines.replica import Lost, Replica
from grpo.runtime.seeds import derive_seed

LABEL_PREFIX = "grpo-"

R = TypeVar("R", bound=Replica)


class Delivery(ABC):
    """Takes each version of the weights to a fleet's replicas. A `label` is the fleet's unique name for a version."""

    likely_fault = "It may have skipped a tensor"  # for the error message, if a replica fails the probe

    def stage(self, label: str) -> None:  # noqa: B027
        """Readies a version for sending. Runs once for each, on the learner's thread, while replicas still generate."""

    @abstractmethod
    async def deliver(self, replicas: Sequence[Any], label: str) -> None:
        """Loads the staged version into replicas, which are paused. Each then has all of it, or is marked as lost."""

    async def check(self, replica: Any, label: str) -> None:  # noqa: B027
        """Looks for faults that the probe cannot show, on a replica that runs its first version and has no requests."""

    async def leave(self, replica: Any) -> None:  # noqa: B027
        """Frees what is held for a replica that is lost, or whose run is ending."""

    def close(self) -> None:  # noqa: B027
        """Frees all that it holds, once the replicas have ended."""


class FolderDelivery(Delivery):
    """A delivery whose `stage` writes a folder, which each replica then reads for itself."""

    async def deliver(self, replicas: Sequence[Any], label: str) -> None:
        await on_each(replicas, lambda replica: self.send(replica, label))

    @abstractmethod
    async def send(self, replica: Any, label: str) -> None:
        """Has one replica load the staged version."""


def living(replicas: Sequence[R]) -> list[R]:
    return [replica for replica in replicas if not replica.lost.done()]


async def on_each(replicas: Sequence[R], action: Callable[[R], Awaitable[object]]) -> None:
    """Runs an action on all the living ones at once. One that is lost on the way is left for its fleet to replace."""
    for outcome in await asyncio.gather(*map(action, living(replicas)), return_exceptions=True):
        if isinstance(outcome, BaseException) and not isinstance(outcome, Lost):
            raise outcome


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
