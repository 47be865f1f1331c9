"""The memory plan's estimate of a learner beside what it really takes, and the time of a move off the GPU and back.

python -m benchmarks.gpu_sharing MODEL [TOKENS]
"""

import gc
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from grpo import GRPOConfig, Learner, Sample
from grpo.learner.occupancy import estimate_learner
from grpo.learner.placement import Placement
from grpo.models.hardware import precision_of
from grpo.models.inspection import inspect_model
from grpo.models.loading import new_adapter
from grpo.models.occupancy import MOVES, Move
from grpo.models.offload import Room
from grpo.rollout.engines.probe import PROBE_LENGTH

_LORA = {"lora": {"rank": 16}}
_CHECKPOINTING = {"optim": {"activation_checkpointing": True}}
LEARNERS: dict[str, dict[str, Any]] = {
    "full": {},
    "lora": _LORA,
    "lora, checkpointing": _LORA | _CHECKPOINTING,
    "qlora, checkpointing": _LORA | _CHECKPOINTING | {"loading": {"quantization": "nf4"}},
}
_GIB = 2**30
_MARGIN_GIB = 1  # which the plan keeps free beside its estimate


def measure_sharing(model: str, tokens: int = 2048) -> dict[str, Any]:
    """Each learner trains on one sequence of `tokens`, as the plan assumes. Without a GPU only the moves are timed."""
    figures: dict[str, Any] = {}
    for name, settings in LEARNERS.items():
        if "loading" not in settings or find_spec("bitsandbytes"):
            figures[name] = _measure(model, GRPOConfig(**settings), tokens)
            gc.collect()
            torch.cuda.empty_cache()
    over = [name for name, one in figures.items() if one.get("peak_gib", 0) > one["planned_peak_gib"] + _MARGIN_GIB]
    if over:
        figures["failed"] = f"the peak is over the plan and its margin: {'; '.join(over)}"
    return figures


def _measure(model: str, config: GRPOConfig, tokens: int) -> dict[str, Any]:
    on_gpu = torch.cuda.is_available()
    before = torch.cuda.memory_allocated() if on_gpu else 0
    learner = Learner(model, config, max_length=tokens)
    source = inspect_model(model, loading=config.loading)
    precision = precision_of(learner.sharding.policy.compute_dtype)
    adapter = new_adapter(source, config.lora, peft_config=None)
    plan = estimate_learner(source, adapter, precision, config.optim, Placement(), tokens)
    ids = np.random.default_rng(0).integers(source.rows, size=tokens, dtype=np.int32)

    def step() -> None:
        learner.forward_backward([Sample(ids, np.arange(tokens) > 0)], lambda logprobs: -logprobs / tokens)
        learner.optim_step()

    step()  # makes Adam's state, and compiles
    figures: dict[str, Any] = {
        "planned_held_gib": (plan.weights + plan.state) / _GIB,
        "planned_peak_gib": plan.peak / _GIB,
    }
    short = ids[:PROBE_LENGTH]
    probe = partial(learner.sharding.logprobs, Sample(short, np.arange(len(short)) >= len(short) - 8), 1.0)
    probe()
    figures["probe_seconds"] = _seconds(probe)
    for move in MOVES[1:]:
        figures[move] = {"planned_gib": plan.moved(move) / _GIB} | _time_move(learner, move, probe)
    if on_gpu:  # in a step that follows a move, as each of a run's does
        torch.cuda.reset_peak_memory_stats()
        figures["step_seconds"] = _seconds(step)
        figures["held_gib"] = (torch.cuda.memory_allocated() - before) / _GIB
        figures["peak_gib"] = (torch.cuda.max_memory_allocated() - before) / _GIB
        figures["peak_reserved_gib"] = (torch.cuda.max_memory_reserved() - before) / _GIB
    return figures


def _time_move(learner: Learner, move: Move, probe: Callable[[], object]) -> dict[str, float]:
    """The first move also pins the host's memory."""
    tenant = learner.engine.policy.tenant
    assert tenant
    leave = partial(tenant.make_room, Room(move))
    figures = {"first_off_seconds": _seconds(leave)}
    tenant.come_back()
    figures["off_seconds"] = _seconds(leave)
    if torch.cuda.is_available():
        figures["left_reserved_gib"] = torch.cuda.memory_reserved() / _GIB
        figures["left_allocated_gib"] = torch.cuda.memory_allocated() / _GIB
    figures["probe_seconds"] = _seconds(probe)
    figures["back_seconds"] = _seconds(tenant.come_back)
    tenant.close()
    return figures


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - began


if __name__ == "__main__":
    print(json.dumps(measure_sharing(sys.argv[1], *map(int, sys.argv[2:])), indent=2))
