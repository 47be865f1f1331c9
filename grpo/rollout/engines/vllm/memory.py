"""The memory plan: what a server gets of its GPU, and what a learner on that GPU moves off. It is only arithmetic."""

import math
from dataclasses import dataclass

from grpo.models.hardware import Card
from grpo.models.occupancy import MOVES, Move, Occupancy
from grpo.models.sizes import ModelSizes
from grpo.rollout.engines.vllm.unsuited import Unsuited

OWN_GPU_SHARE = 0.9

_GIB = 2**30
_CONTEXT = _GIB // 2  # a server's CUDA context, which vLLM does not count in its share
_GRAPHS = _GIB  # its CUDA graphs and workspaces, which it counts, and keeps while it sleeps
_TOWER = _GIB  # the activations of a vision tower
_MARGIN = _GIB  # for the learner's fragmentation, and the probe's activations
_SLACK = _GIB  # on top of a cache that holds everything, in case the server's working memory is larger
_SERVER_PROCESS = 4 * _GIB  # of the host's memory
_LARGE_CARD = 70 * _GIB  # from which vLLM's default batches are larger
_SAMPLER_BYTES = 24  # for each sequence and each token of the vocabulary: six copies of the logits, in fp32
_PIECES_IN_TRANSIT = 3  # the learner's, the server's, and what merging or converting one takes


@dataclass(frozen=True)
class Serving:
    """What one server is asked to do."""

    sizes: ModelSizes
    sequences: int  # at once
    longest: int  # tokens in one
    gpus: int = 1
    takes_adapter: bool = False  # and not all the weights. Its base then sleeps in host memory
    has_images: bool = False
    share: float | None = None  # of each GPU, if the user has set it


@dataclass(frozen=True)
class ServerMemory:
    """Bytes on each of a server's GPUs."""

    weights: int
    working: int
    per_sequence: int  # of its cache, at the longest
    state: int  # the part of that which is a hybrid's recurrent state
    sequences: int
    delivery: int  # on top of the weights, while the cache sleeps

    @property
    def least(self) -> int:
        """With a cache for two of the longest sequences."""
        return self.with_cache_for(2)

    def with_cache_for(self, sequences: float) -> int:
        return self.weights + self.working + math.ceil(sequences * self.per_sequence)


@dataclass(frozen=True)
class MemoryPlan:
    """How a GPU is divided."""

    card: Card
    server: ServerMemory
    budget: int  # the server's weights, working memory and cache
    learner: Occupancy | None = None  # if it has the same GPU
    move: Move = "nothing"

    @property
    def share(self) -> float:
        """vLLM's `--gpu-memory-utilization`."""
        return math.floor(round(1000 * self.budget / self.card.total, 3)) / 1000

    @property
    def cache(self) -> int:
        return self.budget - self.server.weights - self.server.working

    @property
    def max_sequences(self) -> int:
        """A hybrid's server fails to start without a state for each. They get up to half of its cache."""
        if not self.server.state:
            return self.server.sequences
        return max(1, min(self.server.sequences, self.cache // (2 * self.server.state)))

    @property
    def bytes_to_wake(self) -> int:
        return self.budget - _GRAPHS

    def summary(self) -> str:
        """One sentence on a shared GPU."""
        assert self.learner
        moved = _gib(self.learner.moved(self.move))
        learner = {
            "nothing": "the learner stays on it",
            "state": f"the optimizer's state ({moved} GiB) waits in host memory",
            "layers": f"the learner's layers and optimizer state ({moved} GiB) wait in host memory",
        }[self.move]
        return f"While vLLM generates, it has {_gib(self.budget)} GiB of the learner's GPU, and {learner}."

    def table(self) -> str:
        """What is on the GPU in each phase."""
        server = self.server
        serving = {"server's weights": server.weights, "working memory": server.working + _CONTEXT, "cache": self.cache}
        phases = {"Generating": serving}
        if self.learner:
            left = {"learner": self.learner.left(self.move)}
            delivering = {"server's weights": server.weights, "its graphs and context": _GRAPHS + _CONTEXT}
            phases = {
                "Training": _training(self.learner),
                "Delivering": left | delivering | {"in transit": server.delivery},
                "Generating": left | serving,
            }
        lines = [f"{phase}: {_gib(sum(parts.values()))} GiB ({_listed(parts)})." for phase, parts in phases.items()]
        held = min(self.max_sequences, self.cache // server.per_sequence)
        lines.append(
            f"The GPU has {_gib(self.card.usable)} GiB free of {_gib(self.card.total)}. A server runs up to "
            f"{self.max_sequences} sequences, and its cache holds {held} of the longest."
        )
        return "\n".join([*lines, self.summary()] if self.learner else lines)


def server_memory(serving: Serving, card: Card) -> ServerMemory:
    """Batches are no larger than vLLM's defaults for the card."""
    sizes = serving.sizes
    batched_tokens, most_sequences = (8192, 1024) if card.total >= _LARGE_CARD else (2048, 256)
    sequences = min(serving.sequences, most_sequences)
    parameters = sizes.parameters + (sizes.trained if serving.takes_adapter else 0)
    activations = batched_tokens * sizes.passing_bytes_per_token // serving.gpus
    sampler = sequences * sizes.vocabulary * _SAMPLER_BYTES
    return ServerMemory(
        weights=parameters * sizes.itemsize // serving.gpus,
        working=_GRAPHS + activations + sampler + (_TOWER if serving.has_images else 0),
        per_sequence=(serving.longest * sizes.cache_bytes_per_token + sizes.state_bytes) // serving.gpus,
        state=sizes.state_bytes // serving.gpus,
        sequences=sequences,
        delivery=0 if serving.takes_adapter else _PIECES_IN_TRANSIT * sizes.largest_piece * sizes.itemsize,
    )


def plan_own_gpu(serving: Serving, card: Card) -> MemoryPlan:
    """For a server that has its GPUs to itself. Raises `Unsuited` if it does not fit them."""
    server = server_memory(serving, card)
    budget = int((serving.share or OWN_GPU_SHARE) * card.total)
    if budget < server.least:
        raise Unsuited(
            f"a server needs {_gib(server.least)} GiB of each of its GPUs, and would get {_gib(budget)}. "
            "Give it more GPUs, with rollout.vllm.gpus and tensor_parallel_size"
        )
    return MemoryPlan(card, server, budget)


def plan_shared_gpu(serving: Serving, learner: Occupancy, card: Card) -> MemoryPlan:
    """For a server that takes turns with the learner. Raises `Unsuited` if there is no way to fit both.

    The learner moves the least that leaves a cache for every sequence at half of its longest. If no move does, it
    moves all that it can.
    """
    training = _training(learner)
    if sum(training.values()) + _MARGIN > card.usable:
        raise Unsuited(
            f"training beside a sleeping server takes {_gib(sum(training.values()))} GiB ({_listed(training)}) and a "
            f"margin of {_gib(_MARGIN)}, and the GPU has {_gib(card.usable)} free. optim.activation_checkpointing, "
            "an adapter or shorter responses take less"
        )
    server = server_memory(serving, card)
    asked = int(serving.share * card.total) if serving.share else 0
    if 0 < asked < server.least:
        raise Unsuited(
            f"a server needs {_gib(server.least)} GiB, and rollout.vllm.gpu_memory_utilization gives it {_gib(asked)}"
        )
    needed = max(server.least, server.weights + _GRAPHS + server.delivery, asked)
    most_of_use = server.with_cache_for(max(server.sequences, 2)) + _SLACK
    moves = [move for move in MOVES if move == "nothing" or (learner.can_move and learner.moved(move))]
    plans = [
        MemoryPlan(card, server, asked or min(_room(learner, move, card), most_of_use), learner, move)
        for move in moves
        if _room(learner, move, card) >= needed
    ]
    if not plans:
        staying = "" if learner.can_move else ", since a sharded learner cannot move off it"
        raise Unsuited(
            f"a server needs {_gib(needed)} GiB of the learner's GPU, and at most "
            f"{_gib(max(0, *(_room(learner, move, card) for move in moves)))} can be made free{staying}"
        )
    possible = [plan for plan in plans if _host_bytes(serving, plan) <= card.host]
    if not possible:
        raise Unsuited(
            f"taking turns on the GPU needs {_gib(_host_bytes(serving, plans[0]))} GiB of host memory, and "
            f"{_gib(card.host)} are free"
        )
    roomy = (plan for plan in possible if asked or plan.budget >= server.with_cache_for(server.sequences / 2))
    return next(roomy, possible[-1])


def _room(learner: Occupancy, move: Move, card: Card) -> int:
    """The most that a server's share can be."""
    return card.usable - learner.left(move) - _CONTEXT - _MARGIN


def _host_bytes(serving: Serving, plan: MemoryPlan) -> int:
    assert plan.learner
    sleeping_base = plan.server.weights if serving.takes_adapter else 0
    return _SERVER_PROCESS + sleeping_base + plan.learner.moved(plan.move)


def _training(learner: Occupancy) -> dict[str, int]:
    return {
        "weights": learner.weights,
        "optimizer state": learner.state,
        "gradient": learner.gradient,
        "activations": learner.activations,
        "other models": learner.others,
        "sleeping server": _CONTEXT + _GRAPHS,
    }


def _listed(parts: dict[str, int]) -> str:
    return ", ".join(f"{name} {_gib(size)}" for name, size in parts.items() if size)


def _gib(size: int) -> str:
    return f"{size / _GIB:.1f}"
