"""A buffer that lives in a Ray actor, between producers and a learner in other processes."""

import io
import math
import pickle
import sys
import time
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import cloudpickle
import numpy as np

from grpo.buffer.groups import group_from_state, group_to_state
from grpo.buffer.queue import BatchQueue
from grpo.buffer.responses import GroupBufferEntry, entry_from_state, entry_to_state
from grpo.records import Group
from grpo.runtime import cluster

_NAMESPACE = "grpo"
_STATE_VERSION = 3  # 2 held no images or routing, and 1 no `Group` or `Trajectory`. Both are read as they are.
_SECONDS_PER_WAIT = 10.0
_OPEN: dict[str, Any] = {}  # Ray ends an actor once its first handle is collected, whatever copies are in use


class DetachedReplayBuffer:
    """Queues groups, or transitions, and gives them out as whole batches, oldest first. Thread-safe.

    It can be pickled, and so passed to Ray tasks and to spawned processes. It lasts until `close`, or until the
    process that made it ends. With no Ray connected, it joins $RAY_ADDRESS or starts one on loopback.

    Args:
        sample_batch_size: Items in a batch. A group is one item.
        limit: The most batches that it holds before producers wait; 0 or less: no limit.
    """

    def __init__(self, sample_batch_size: int, limit: int = 0) -> None:
        if sample_batch_size < 1:
            raise ValueError(f"sample_batch_size is {sample_batch_size}, but must be at least 1")
        self.sample_batch_size = sample_batch_size
        self.limit = limit
        self._name = f"buffer-{uuid.uuid4().hex}"
        ray = cluster.connect()
        self._credentials = cluster.credentials()
        # On this machine, so that losing a worker's loses nothing that it has handed in.
        here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
            ray.get_runtime_context().get_node_id(), soft=True
        )
        placed = ray.remote(BatchQueue).options(
            name=self._name, namespace=_NAMESPACE, num_cpus=0, max_concurrency=100_000, scheduling_strategy=here
        )
        self._actor = placed.remote(sample_batch_size, limit)
        _OPEN[self._name] = self._actor

    def append(self, experience: Any, timeout: float | None = None) -> None:
        """Adds a list of groups, or a TensorDict whose first dimension counts transitions.

        While the buffer is full it waits. After `timeout` seconds it raises TimeoutError, and takes back the items
        that have not been sampled.
        """
        chunk, kind = _packed(experience)
        added = self._ask("put", chunk, kind, timeout)
        if added < len(chunk):
            kept = f"the first {added} of the {len(chunk)} items were" if added else "nothing was"
            raise TimeoutError(f"The buffer was still full after {timeout} s, and {kept} added.")

    def extend(self, items: Iterable[Any], timeout: float | None = None) -> None:
        """As `append`, for groups or single transitions."""
        items = items if _is_tensordict(items) else list(items)
        if isinstance(items, list) and items and all(map(_is_tensordict, items)):
            items = sys.modules["torch"].stack(items)
        self.append(items, timeout)

    def sample(self, worker_rank: int = 0, to_device: Any = "cpu", timeout: float | None = None) -> Any:
        """Waits for the oldest batch and removes it, or raises TimeoutError. Its tensors are put on `to_device`.

        All ranks share one queue, whatever their `worker_rank`, so each batch goes to one of them.
        """
        if to_device != "cpu":
            import torch

            torch.empty(0, device=to_device)  # fails before a batch is taken
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while (chunks := self._ask("take")) is None:
            seconds_left = deadline - time.monotonic()
            if seconds_left <= 0:
                raise TimeoutError(f"No batch of {self.sample_batch_size} arrived within {timeout} s.")
            self._ask("wait", min(seconds_left, _SECONDS_PER_WAIT))
        return _unpacked(chunks, to_device)

    def get_length(self) -> int:
        """The number of whole batches."""
        return self._ask("length")

    def clear(self) -> None:
        """Drops all that it holds, part of a batch too. Producers that were waiting go on."""
        self._ask("replace", [], None)

    def close(self) -> None:
        """Ends it for every holder. Their calls, those that are waiting too, raise RuntimeError."""
        with suppress(LookupError):  # somebody already has
            actor = self._handle()
            cluster.connect().kill(actor)
        _OPEN.pop(self._name, None)
        self._name = ""

    def state_dict(self) -> dict[str, Any]:
        """What it holds, part of a batch too."""
        held = _unpacked(self._ask("contents"), "cpu")
        state = {"format_version": _STATE_VERSION}
        if _is_tensordict(held):
            return {**state, "transitions": held.to_dict(), "batch_size": list(held.batch_size)}
        return {**state, "groups": [_to_state(group) for group in held]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replaces what it holds, even past `limit`."""
        if state["format_version"] > _STATE_VERSION:
            raise ValueError(f"The state has format {state['format_version']}, which needs a later grpo.")
        if "groups" in state:
            held = [_from_state(stored) for stored in state["groups"]]
        else:
            from tensordict import TensorDict

            held = TensorDict(state["transitions"], state["batch_size"])
        self._ask("replace", *_packed(held))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_actor": None}

    def _handle(self) -> Any:
        """The actor, which a copy in another process finds by name. Raises LookupError if it has ended."""
        if not self._name or (self._actor is not None and not cluster.is_connected()):
            raise LookupError
        if self._actor is None:
            try:
                self._actor = cluster.join(self._credentials).get_actor(self._name, _NAMESPACE)
            except ValueError as error:
                raise LookupError from error
        return self._actor

    def _ask(self, method: str, *arguments: Any) -> Any:
        import ray

        cluster.check_not_forked()
        try:
            return ray.get(getattr(self._handle(), method).remote(*arguments))
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except (ray.exceptions.RayActorError, LookupError) as error:
            raise RuntimeError("The buffer is closed, or the process that made it has ended.") from error


def _to_state(group: Any) -> dict[str, Any]:
    if isinstance(group, Group):
        return {"group": group_to_state(group)}
    if isinstance(group, GroupBufferEntry):
        return {"entry": entry_to_state(group)}
    return {"value": group}


def _from_state(stored: dict[str, Any]) -> Any:
    if "group" in stored:
        return group_from_state(stored["group"])
    if "entry" in stored:
        return entry_from_state(stored["entry"])
    return stored["value"]


def _is_tensordict(value: Any) -> bool:
    return "tensordict" in sys.modules and isinstance(value, sys.modules["tensordict"].TensorDictBase)


def _packed(experience: Any) -> tuple[Any, str]:
    """A chunk for the queue, and a description of its kind.

    Groups travel as bytes, so that the actor neither reads them nor imports their classes.
    """
    if _is_tensordict(experience):
        if not experience.batch_size:
            raise ValueError("This TensorDict has no batch dimension. Give it a batch_size, or use extend([it]).")
        leaves = sorted(f"{key} {one.dtype} {list(one.shape[1:])}" for key, one in experience.items(True, True))
        return experience.detach().cpu().clone(), f"transitions of ({', '.join(leaves)})"
    if not isinstance(experience, list | tuple):
        raise TypeError(f"An experience is a list of groups or a TensorDict, not a {type(experience).__name__}.")
    return [_Packer.pack(group) for group in experience], "groups"


def _unpacked(chunks: Sequence[Any], device: Any) -> Any:
    if chunks and _is_tensordict(chunks[0]):
        return sys.modules["torch"].cat(list(chunks)).to(device)
    return [_Unpacker(group, device).load() for chunk in chunks for group in chunk]


def _tensor(pickled: bytes, device: Any = "cpu") -> Any:
    return pickle.loads(pickled).to(device)


class _Packer(cloudpickle.Pickler):
    """Finds a group's tensors wherever they are, and takes them off their device."""

    @classmethod
    def pack(cls, group: Any) -> Any:
        file = io.BytesIO()
        cls(file, pickle.HIGHEST_PROTOCOL).dump(group)
        return np.frombuffer(file.getbuffer(), np.uint8)  # Ray would copy `bytes` twice more at each hop

    def reducer_override(self, obj: Any) -> Any:
        if _is_tensordict(obj) or ("torch" in sys.modules and isinstance(obj, sys.modules["torch"].Tensor)):
            return _tensor, (pickle.dumps(obj.detach().cpu().clone()),)
        return super().reducer_override(obj)


class _Unpacker(pickle.Unpickler):
    """Reads what `_Packer` wrote, and puts its tensors on a device."""

    def __init__(self, group: Any, device: Any) -> None:
        super().__init__(io.BytesIO(group))
        self._device = device

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return partial(_tensor, device=self._device) if found is _tensor else found
