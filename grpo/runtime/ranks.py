"""Rank 0 leads a run, and the other ranks run what it tells them to."""

import atexit
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from grpo.runtime.errors import RankFailed, brief
from grpo.runtime.interrupts import Interrupted, signals_deferred, signals_handled

T = TypeVar("T")

_PATIENCE = timedelta(days=365)


class Ranks:
    """The processes of a run. Inside `lead`, rank 0 has the others run methods with `call` and `each`.

    Between calls a follower waits on a channel of its own, on the host and with no timeout.
    So a long generation trips nothing, and the GPUs' collectives happen only inside a call, with every rank there.
    A rank that dies closes its sockets, which ends the others' wait.
    """

    def __init__(self, is_distributed: bool = False) -> None:
        self.rank = 0
        self.count = 1
        self.local_count = 1  # on this machine
        self._channels: list[Any] = []  # none or one, in a list so that `_close` can drop the last reference
        if is_distributed:
            self.rank = dist.get_rank()
            self.count = dist.get_world_size()
            self.local_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            self._channels.append(dist.new_group(backend="gloo", timeout=_PATIENCE))
            atexit.register(_close, self._channels)
        self.is_leading = False  # true on rank 0 inside `lead`
        self.is_broken = False  # a rank failed, or they are no longer in step
        self._served: dict[str, Any] = {}
        self._is_in_step = False

    @property
    def _channel(self) -> Any:
        return self._channels[0] if self._channels else None

    def serve(self, owner: Any) -> None:
        """Registers this rank's object of a class, whose methods `call` and `each` can then name."""
        self._served[type(owner).__name__] = owner

    def lead(self, work: Callable[[], T]) -> T:
        """Has rank 0 do the work while the others follow. Every rank calls this, and gets the result."""
        if self.is_leading:
            return work()
        if self.rank:
            return self._follow()
        self.is_leading = True
        try:
            result = work()
        except BaseException as error:
            if self._channel:
                with suppress(RankFailed):
                    self._tell("failed", error if isinstance(error, Interrupted) else RankFailed(_report(0, error)))
            raise
        finally:
            self.is_leading = False
        if self._channel:
            self._tell("done", result)
        return result

    def call(self, method: Callable[..., T], *arguments: Any) -> T:
        """Runs a served object's method on every rank, and returns this one's result."""
        if not self._channel or self._is_in_step:
            return method(*arguments)
        with signals_deferred():
            self._tell("call", _name(method), arguments)
            with self.in_step():
                return method(*arguments)

    def each(self, method: Callable[[Any], T], shares: Sequence[Any]) -> list[T]:
        """Runs a served object's method on every rank with that rank's share, and returns all the results."""
        if not self._channel:
            return [method(shares[0])]
        with signals_deferred():
            self._tell("each", _name(method))
            return self._run_share(method, shares)

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value. It is for code that every rank is running."""
        values = [value] * self.count
        if self._channel:
            dist.all_gather_object(values, value, self._channel)
        return values

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Surrounds code that every rank runs. When one fails the others soon do, and then name the first."""
        self._is_in_step = True
        try:
            yield
        except Exception as error:
            if not self._channel:
                raise
            self.is_broken = True
            own = _report(self.rank, error)
            first = self._first_failure(own)
            if first != own:
                raise RankFailed(first) from None
            raise
        finally:
            self._is_in_step = False

    def _follow(self) -> Any:
        """Obeys the leader's messages until its work ends."""
        # A launcher signals every rank, and the leader needs the others in order to save.
        with signals_handled(signal.SIG_IGN):
            while True:
                match self._tell():
                    case "done", result:
                        return result
                    case "failed", error:
                        raise error
                    case "call", (owner, name), arguments:
                        with self.in_step():
                            getattr(self._served[owner], name)(*arguments)
                    case "each", (owner, name):
                        self._run_share(getattr(self._served[owner], name), None)

    def _run_share(self, method: Callable[[Any], T], shares: Sequence[Any] | None) -> list[T]:
        """Scatters the leader's `shares`, runs the method, and gathers the results. Followers pass None."""
        with self.in_step():
            received: list[Any] = [None]
            dist.scatter_object_list(received, [None, *shares[1:]] if shares else None, 0, self._channel)
            results: Any = [None] * self.count if shares else None
            dist.gather_object(method(shares[0] if shares else received[0]), results, 0, self._channel)
            return results

    def _tell(self, *message: Any) -> Any:
        """Broadcasts the leader's message, and returns it on every rank. Followers pass none."""
        box = [message]
        if not self.is_broken:
            with suppress(RuntimeError):
                dist.broadcast_object_list(box, 0, self._channel)
                return box[0]
        self.is_broken = True
        raise RankFailed(self._first_failure("A rank ended without an error: it was killed, or its machine was lost."))

    def _first_failure(self, own: str) -> str:
        """The report of whichever rank failed first, which is `own` if none has been made."""
        with suppress(RuntimeError):  # the store is gone too
            return self._channel.get_group_store().compare_set("grpo-failure", "", own).decode()
        return own


def _close(channels: list[Any]) -> None:
    """Destroys the channel, and drops the last reference to it, with which Gloo's threads end.

    One still freeing a message as Python exits would abort the rank.
    """
    channel = channels.pop()
    with suppress(ValueError, AssertionError):  # the user's script has destroyed every group
        dist.destroy_process_group(channel)


def _name(method: Any) -> tuple[str, str]:
    return type(method.__self__).__name__, method.__name__


def _report(rank: int, error: BaseException) -> str:
    return f"Rank {rank} failed. {brief(error)}"
