"""Has each rank whose GPU a server shares make room for it."""

from grpo.learner.sharding.interface import Sharding
from grpo.models.offload import Offload, Room
from grpo.runtime.ranks import Ranks


class RanksOffload:
    """A `Tenant` of all the ranks. Every rank makes one, and rank 0 calls it."""

    def __init__(self, sharding: Sharding, can_move: bool, ranks: Ranks) -> None:
        self.own = Offload(sharding.policy, sharding.training_state)
        self._can_move = can_move
        self._ranks = ranks
        ranks.serve(self)

    def make_room(self, room: Room) -> None:
        self._ranks.call(self._make_room, room)

    def free_cache(self) -> None:
        self._ranks.call(self._free_cache)

    def come_back(self) -> None:
        self._ranks.call(self._come_back)

    def close(self) -> None:
        if self._ranks.is_broken:  # a call would hide the failure that broke them
            self._close()
        else:
            self._ranks.call(self._close)

    def _make_room(self, room: Room) -> None:
        if self._can_move and self._ranks.rank in room.ranks:
            self.own.make_room(room)
        else:
            self.own.free_cache()

    def _free_cache(self) -> None:
        self.own.free_cache()

    def _come_back(self) -> None:
        self.own.come_back()

    def _close(self) -> None:
        self.own.close()
