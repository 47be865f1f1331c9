"""The least time that each phase of a step could take: the work that it needs, over what this machine can do."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from grpo.models.packing import build_tree

# A phase's metric. Rewards and delivery have no bound: they depend on the user's function and on the engine.
PHASES = {
    "prefill": "time/rollout/prefill",
    "decode": "time/rollout/decode",
    "rewards": "time/rollout/rewards",
    "forward": "time/learn/forward",
    "backward": "time/learn/backward",
    "optimizer": "time/learn/optimizer",
    "delivery": "time/delivery",
}


class Work(NamedTuple):
    flops: float
    bytes: float


@dataclass(frozen=True)
class Machine:
    flops_per_second: float
    bytes_per_second: float

    @classmethod
    def measure(cls, device: str, dtype: torch.dtype) -> "Machine":
        """The best of ten large products, and of ten copies far larger than any cache."""
        side = 2048 if device == "cpu" else 8192
        left, right, product = torch.randn(3, side, side, device=device, dtype=dtype)
        source, target = torch.ones(2, 2**26, device=device)
        return cls(
            2 * side**3 / best_time(lambda: torch.mm(left, right, out=product), device),
            2 * source.nbytes / best_time(lambda: target.copy_(source), device),
        )

    def bound(self, work: Work) -> float:
        return max(work.flops / self.flops_per_second, work.bytes / self.bytes_per_second)


def needed_work(config: Any, responses: Sequence[tuple[list[int], list[int]]], itemsize: int) -> dict[str, Work]:
    """For prompt and response ids, on a Llama-like model that trains all its weights. A shared prefix counts once."""
    layers, hidden, heads = config.num_hidden_layers, config.hidden_size, config.num_attention_heads
    width = getattr(config, "head_dim", None) or hidden // heads
    body = layers * hidden * (2 * width * (heads + config.num_key_value_heads) + 3 * config.intermediate_size)
    head = hidden * config.vocab_size
    weight_bytes, key_bytes = (body + head) * itemsize, 2 * layers * config.num_key_value_heads * width * itemsize

    def flops(positions: np.ndarray) -> float:
        return 2.0 * body * len(positions) + 4.0 * layers * heads * width * int((positions + 1).sum())

    prompts = build_tree([np.array(prompt) for prompt, _ in responses]).positions
    whole = build_tree([np.array(prompt + ids[:-1]) for prompt, ids in responses]).positions
    decoded = np.concatenate([len(prompt) + np.arange(len(ids) - 1) for prompt, ids in responses])
    lengths = [len(ids) for _, ids in responses]
    logits, own_keys = 2.0 * head * sum(lengths), sum(length * (length - 1) // 2 for length in lengths)
    decode_bytes = max(lengths) * (weight_bytes + len(prompts) * key_bytes) + own_keys * key_bytes
    trained = body + head * (1 if config.tie_word_embeddings else 2)
    return {
        "prefill": Work(flops(prompts), body * itemsize),
        "decode": Work(flops(decoded) + logits, decode_bytes),
        "forward": Work(flops(whole) + logits, weight_bytes),
        "backward": Work(2 * (flops(whole) + logits), 2 * weight_bytes),
        # In fp32: the gradient is read for its norm and again, and the weight and two moments are read and written.
        "optimizer": Work(0, 8 * 4 * trained),
    }


def training_share(steps: Sequence[dict[str, Any]], machine: Machine) -> float:
    """The FLOPs a second of the forward and backward passes, over the machine's."""
    passes = [(step["work"][name].flops, step[PHASES[name]]) for step in steps for name in ("forward", "backward")]
    flops, seconds = np.sum(passes, axis=0)
    return float(flops / seconds / machine.flops_per_second)


def phase_table(steps: Sequence[dict[str, Any]], machine: Machine) -> dict[str, dict[str, float]]:
    """For each phase, the mean seconds that it took and its bound."""
    table = {}
    for name, metric in PHASES.items():
        table[name] = {"seconds": float(np.mean([step.get(metric, 0) for step in steps]))}
        if name in steps[0]["work"]:
            table[name]["bound"] = float(np.mean([machine.bound(step["work"][name]) for step in steps]))
    return table


def best_time(work: Callable[[], Any], device: str, repeats: int = 10) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return min(times)
