"""Files that every rank must reach, since each writes and reads its own part of a checkpoint."""

import os
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from grpo.runtime.disk import nearest_existing
from grpo.runtime.errors import UserError, brief
from grpo.runtime.files import needing_room
from grpo.runtime.ranks import Ranks
from grpo.runtime.tensor_files import checksum

_ADVICE = (
    "Each rank writes and reads its own part of a checkpoint, so choose a folder that every machine mounts at the "
    "same path."
)


class SharedFiles:
    """Every rank makes one, and rank 0 calls it while it leads."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        ranks.serve(self)

    def check_shared(self, folder: Path) -> None:
        """Refuses a folder, which need not exist yet, unless every rank can write where rank 0 does."""
        if self._ranks.count == 1:
            return
        with needing_room(folder), TemporaryDirectory(prefix=".grpo-", dir=nearest_existing(folder)) as probe:
            can_write = self._ranks.each(self._can_write, [probe] * self._ranks.count)
        if not all(can_write):
            raise UserError(f"Rank {can_write.index(False)} does not share {folder.absolute()} with rank 0. {_ADVICE}")

    def checksums(self, paths: Sequence[Path]) -> dict[str, str]:
        """Each file's checksum, by its name. The ranks share out the reading."""
        count = self._ranks.count
        if count == 1:
            return own_checksums(paths)
        largest_first = sorted((path.absolute() for path in paths), key=lambda path: -path.stat().st_size)
        found: dict[str, str] = {}
        shares = [largest_first[rank::count] for rank in range(count)]
        for rank, outcome in enumerate(self._ranks.each(self._try_checksums, shares)):
            if isinstance(outcome, str):  # rank 0 sees the file, so the checkpoint may well be whole
                raise UserError(f"Rank {rank} cannot read {paths[0].parent}. {outcome}. {_ADVICE}")
            found |= outcome
        return found

    def _can_write(self, folder: str) -> bool:
        return os.access(folder, os.W_OK)

    def _try_checksums(self, paths: Sequence[Path]) -> dict[str, str] | str:
        try:
            return own_checksums(paths)
        except OSError as error:
            return brief(error)


def own_checksums(paths: Sequence[Path]) -> dict[str, str]:
    """Each file's checksum, by its name, as read by this process alone."""
    return {path.name: checksum(path) for path in paths}
