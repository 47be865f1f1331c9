"""The newest rows of a stream, in one preallocated tensor."""

import torch
from torch import Tensor


class Ring:
    """Rows that overwrite the oldest. Its cursor is on the device, so the host never waits to learn how many it took.

    `rows` has one more than the capacity. That last one, at `spare`, takes the writes that are to be left out.
    """

    def __init__(self, capacity: int, width: int, device: torch.device) -> None:
        self.capacity = capacity
        self.spare = capacity
        self.rows = torch.empty(capacity + 1, width, device=device)
        self._written = torch.zeros((), dtype=torch.long, device=device)

    def __len__(self) -> int:
        """The rows that it holds. This waits for the device."""
        return min(int(self._written), self.capacity)

    def append(self, rows: Tensor, wanted: Tensor) -> Tensor:
        """Adds the rows that the mask marks, of which there are at most `capacity`. Returns each row's place."""
        counts = wanted.cumsum(0).add_(self._written)
        self._written.copy_(counts[-1])
        places = counts.sub_(1).remainder_(self.capacity).masked_fill_(~wanted, self.spare)
        self.rows.index_copy_(0, places, rows)
        return places

    def at(self, quantiles: Tensor) -> Tensor:
        """The rows at these quantiles, which run from 0 at the oldest row to just under 1 at the newest."""
        size = self._written.clamp(max=self.capacity)
        places = (quantiles * size).long().add_(self._written - size).remainder_(self.capacity)
        return self.rows.index_select(0, places)

    def held(self) -> tuple[Tensor, int]:
        """A copy of its rows on the host, as they lie, and the place that is written next."""
        return self.rows[: len(self)].to("cpu", copy=True), int(self._written) % self.capacity

    def restore(self, rows: Tensor, next_place: int) -> None:
        """Replaces its rows with those that `held` gave. If there is less room now, the newest are kept."""
        if len(rows) != self.capacity:
            rows = rows.roll(-next_place, 0)[-self.capacity :]  # oldest first
            next_place = 0
        self.rows[: len(rows)] = rows
        self._written.fill_(len(rows) + next_place)

    def clear(self) -> None:
        self._written.zero_()

    def drain(self) -> Tensor:
        """Empties it, and returns its rows on the host, oldest first."""
        rows, next_place = self.held()
        self.clear()
        return rows.roll(-next_place, 0)
