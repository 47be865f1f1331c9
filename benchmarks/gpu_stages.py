"""The measurements of `gpu_check`, each of which runs as `python -m benchmarks.gpu_stages NAME FOLDER SIZE`."""

import json
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config

from benchmarks.limits import Machine, phase_table, training_share
from benchmarks.measure import measure_here
from benchmarks.workloads import Workload, checksum
from grpo.models.hardware import best_precision
from grpo.models.packing import pack
from grpo.models.parity import choose_path
from grpo.models.policy import Policy
from grpo.runtime.records import Response

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# The model's sizes, then prompts in a step, their tokens, and new tokens. The full one is Qwen2.5-1.5B's.
SHAPES = {"full": ((151_936, 1536, 8960, 28, 12), 16, 128, 512), "tiny": ((512, 64, 96, 2, 4), 2, 12, 8)}
STEPS = 3
# In bf16 the fast path may be this many times as far from fp32 as transformers' own forward pass is.
_PARITY = 2


def main() -> None:
    name, folder, size = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
    figures = make_model(folder / "model", size) if name == "model" else time_steps(name, folder, size)
    (folder / f"{name}.json").write_text(json.dumps(figures))


def make_model(path: Path, size: str) -> dict[str, Any]:
    """Saves it with random weights, checks it in bf16, and measures the machine."""
    sizes, _, prompt_tokens, new_tokens = SHAPES[size]
    config = Qwen2Config(**dict(zip(_SIZES, sizes, strict=True)), num_key_value_heads=2, tie_word_embeddings=True)
    config.eos_token_id = config.pad_token_id = 0
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    errors = bf16_errors(model, prompt_tokens, new_tokens)
    model.bfloat16().save_pretrained(path)
    make_tokenizer(config.vocab_size).save_pretrained(path)
    dtype = torch.bfloat16 if best_precision(torch.device(DEVICE)) == "bf16" else torch.float32
    name = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    figures = {"device": name, "machine": asdict(Machine.measure(DEVICE, dtype)), "bf16_errors": errors}
    if not all(ours <= _PARITY * errors["transformers"][kind] for kind, ours in errors["grpo"].items()):
        figures["failed"] = "in bf16 the fast path is further from fp32 than it may be"
    return figures


def make_tokenizer(size: int) -> PreTrainedTokenizerFast:
    """Qwen2's loader makes a byte-level BPE of any tokenizer, so this is one: a byte a token, and ids to fill up."""
    tokens = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"w{number}" for number in range(size - len(tokens))]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=tokens[0], pad_token=tokens[0])


def bf16_errors(model: Any, prompt_tokens: int, new_tokens: int) -> dict[str, dict[str, float]]:
    """Of a group's log-probs and gradient, relative to those of transformers' own forward pass in fp32."""
    generator, zeros = np.random.default_rng(0), np.zeros(new_tokens, np.int32)
    sizes = (prompt_tokens, *[new_tokens] * 4)
    prompt, *answers = (generator.integers(model.config.vocab_size, size=size, dtype=np.int32) for size in sizes)
    responses = [Response("", prompt, ids, zeros.astype(np.float32), zeros, zeros == 0, "length") for ids in answers]
    (batch,) = pack(responses, sum(sizes))

    def run(policy: Policy) -> dict[str, torch.Tensor]:
        with policy.running():
            logprobs = policy(batch).logprobs
            gradients = torch.autograd.grad(logprobs.mean(), list(model.parameters()))
        return {"logprobs": logprobs.detach(), "gradient": torch.cat([one.flatten() for one in gradients])}

    def errors(policy: Policy) -> dict[str, float]:
        return {kind: (one.dist(exact[kind]) / exact[kind].norm()).item() for kind, one in run(policy).items()}

    exact, fast = run(Policy(model)), Policy(model, "bf16")
    if reason := choose_path(fast, prompt_tokens + new_tokens):
        raise SystemExit(f"The model takes the plain path: {reason}.")
    return {"grpo": errors(fast), "transformers": errors(Policy(model, "bf16"))}


def time_steps(name: str, folder: Path, size: str) -> dict[str, Any]:
    """The first step warms up, and does not count."""
    _, prompts, prompt_tokens, new_tokens = SHAPES[size]
    letters = np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz"), (STEPS * prompts, prompt_tokens))
    rows = [{"prompt": "".join(row)} for row in letters]
    workload = Workload(rows, checksum, new_tokens, STEPS, prompts_per_step=prompts, model=str(folder / "model"))
    side, _, engine = name.partition("-")
    peer = {"precision": best_precision(torch.device(DEVICE)), "micro_batch": 8} if side == "trl" else {}
    result = measure_here(side, workload, engine=engine or "local", **peer)
    result = replace(result, steps=result.steps[1:])
    figures: dict[str, Any] = {"step_seconds": [step["step_time"] for step in result.steps], **peer}
    figures |= {"tokens_per_second": result.tokens_per_second, "host_peak_gb": result.peak_gb}
    if DEVICE == "cuda":  # this process's: our vLLM server is another, and TRL's is within it
        figures["gpu_peak_gb"] = torch.cuda.max_memory_allocated() / 1e9
    if side == "grpo":
        machine = Machine(**json.loads((folder / "model.json").read_text())["machine"])
        figures |= {"training_mfu": training_share(result.steps, machine), "phases": phase_table(result.steps, machine)}
    return figures


if __name__ == "__main__":
    main()
