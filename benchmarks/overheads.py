"""What the host does for each decoded token and each micro-batch, and the bytes that its operations move."""

import argparse
import json
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.workloads import MODEL, random_group
from grpo.models.hardware import DTYPES, best_precision
from grpo.models.packing import pack
from grpo.models.parity import choose_path
from grpo.models.policy import Policy
from grpo.rollout.engines.interface import Request, SamplingParams
from grpo.rollout.engines.local.decoding import Decoding

ROWS = 32
PROMPT_TOKENS = 64
NEW_TOKENS = 64


class Traffic(TorchDispatchMode):
    """Counts the operations that are more than views. Each is taken to read its inputs and write its outputs whole."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not func.is_view and "_unsafe_view" not in func.__name__:
            touched = tree_leaves((args, result))
            if func.__name__.startswith(("index", "embedding.", "gather")):  # only the rows that they name
                touched = tree_leaves(args[1:] if func._schema.is_mutable else result) * 2
            self.counts["launches"] += 1
            self.counts["megabytes"] += sum(one.numel() * one.itemsize for one in touched if torch.is_tensor(one)) / 1e6
        return result


def count(work: Callable[[], Any], device: torch.device) -> Counter[str]:
    """On a GPU, the launches and waits among the calls of the CUDA API. A CPU never waits, and shows the bytes."""
    if device.type != "cuda":
        with Traffic() as traffic:
            work()
        return traffic.counts
    with torch.profiler.profile() as profile, torch.profiler.record_function("counted"):
        work()
    (span,) = (one.time_range for one in profile.events() if one.name == "counted" and one.device_type.name == "CPU")
    calls = [one.name for one in profile.events() if span.start <= one.time_range.start <= span.end]
    launches = sum(name.startswith("cu") and ("Launch" in name or "Memcpy" in name) for name in calls)
    return Counter(launches=launches, host_waits=sum(name.endswith("Synchronize") for name in calls))


def per_token(policy: Policy, tokenizer: Any) -> dict[str, Any]:
    """For a batch that is under way."""
    prompts = np.random.default_rng(0).integers(256, size=(ROWS // 8, PROMPT_TOKENS), dtype=np.int32)
    decoding = Decoding(policy, tokenizer)
    decoding.advance({row: Request(prompts[row // 8], SamplingParams(NEW_TOKENS), row) for row in range(ROWS)}, 0)
    before = decoding.tokens_in_flight
    counts = count(lambda: [decoding.advance({}, 0) for _ in range(2)], policy.device)
    tokens = (decoding.tokens_in_flight - before) / ROWS
    assert decoding.kernels
    return {"kernels": decoding.kernels.names, **{name: total / tokens for name, total in counts.items()}}


def per_micro_batch(policy: Policy) -> dict[str, Any]:
    """For the forward and backward passes of one group."""
    (batch,) = pack(random_group(policy.text_config.vocab_size, PROMPT_TOKENS, NEW_TOKENS, 8), budget=2**30)

    def passes() -> None:
        with policy.running():
            policy(batch).logprobs.sum().backward()

    passes()
    return dict(count(passes, policy.device))


def measure_overheads(model: str) -> dict[str, dict[str, Any]]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    precision = best_precision(device)
    policy = Policy(AutoModelForCausalLM.from_pretrained(model, dtype=DTYPES[precision]).to(device), precision)
    if reason := choose_path(policy, PROMPT_TOKENS + NEW_TOKENS):
        raise SystemExit(f"The model takes the plain path: {reason}.")
    return {"token": per_token(policy, AutoTokenizer.from_pretrained(model)), "micro_batch": per_micro_batch(policy)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    print(json.dumps(measure_overheads(parser.parse_args().model), indent=2))
