"""The measurements of `gpu_check`, each of which runs as `python -m benchmarks.gpu_stages NAME FOLDER SIZE`."""

import copy
import gc
import json
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config

from benchmarks.gpu_sharing import measure_sharing
from benchmarks.limits import Machine, best_time, phase_table, training_share
from benchmarks.measure import Result, measure_here
from benchmarks.overheads import measure_overheads
from benchmarks.workloads import Workload, checksum, random_group
from grpo.models.hardware import DTYPES, best_precision
from grpo.models.packing import model_inputs, pack
from grpo.models.parity import choose_path
from grpo.models.policy import Policy
from grpo.models.precision import cast_model

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# The model's sizes, then prompts in a step, their tokens, and new tokens. The full one is Qwen2.5-1.5B's.
SHAPES = {"full": ((151_936, 1536, 8960, 28, 12), 16, 128, 512), "tiny": ((512, 64, 96, 2, 4), 2, 12, 8)}
LONG_RESPONSE = {"full": 16_384, "tiny": 64}
SHARING_TOKENS = {"full": 2048, "tiny": 64}
STEPS = 3
# TRL's precision and micro-batch. Its weights and Adam's state are bf16 too in the pure form, which is its fastest.
TRL_SETTINGS = [("pure-bf16", 8), ("pure-bf16", 16), ("pure-bf16", 32), ("bf16", 8)]
ADAPTERS = {"lora": {"lora_rank": 16}, "qlora": {"lora_rank": 16, "quantization": "nf4"}}
# In bf16 the fast path may be this many times as far from fp32 as transformers' own forward pass is.
_PARITY = 2


def main() -> None:
    name, folder, size = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
    stages = {
        "model": lambda: make_model(folder / "model", size),
        "overheads": lambda: measure_overheads(str(folder / "model")),
        "sharing": lambda: measure_sharing(str(folder / "model"), SHARING_TOKENS[size]),
        "long": lambda: time_long_response(folder / "model", size),
    }
    figures = stages[name]() if name in stages else (time_trl if "trl" in name else time_grpo)(name, folder, size)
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
    dtype = DTYPES[best_precision(torch.device(DEVICE))]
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
    (batch,) = pack(random_group(model.config.vocab_size, prompt_tokens, new_tokens, 4), budget=2**30)

    def run(policy: Policy) -> dict[str, torch.Tensor]:
        with policy.running():
            logprobs = policy(batch).logprobs
            gradients = torch.autograd.grad(logprobs.mean(), list(policy.parameters()))
        return {"logprobs": logprobs.detach(), "gradient": torch.cat([one.flatten() for one in gradients])}

    def errors(policy: Policy) -> dict[str, float]:
        return {kind: (one.float().dist(exact[kind]) / exact[kind].norm()).item() for kind, one in run(policy).items()}

    rounded = copy.deepcopy(model)
    cast_model(rounded, torch.bfloat16)
    model.load_state_dict(rounded.state_dict())
    exact = run(Policy(model))
    fast = Policy(rounded, "bf16")
    if reason := choose_path(fast, prompt_tokens + new_tokens):
        raise SystemExit(f"The model takes the plain path: {reason}.")
    return {"grpo": errors(fast), "transformers": errors(Policy(rounded, "bf16"))}


def time_long_response(path: Path, size: str) -> dict[str, Any]:
    """Forward and backward, beside transformers' own passes on PyTorch's fastest flash attention."""
    precision = best_precision(torch.device(DEVICE))
    model = AutoModelForCausalLM.from_pretrained(path, dtype=DTYPES[precision], attn_implementation="sdpa").to(DEVICE)
    (response,) = random_group(model.config.vocab_size, 1, LONG_RESPONSE[size], 1)
    (batch,) = pack([response], budget=0)
    policy = Policy(model, precision)
    choose_path(policy, LONG_RESPONSE[size])
    ids = torch.as_tensor(model_inputs(response), device=DEVICE).long()
    targets = torch.as_tensor(response.ids[1:], device=DEVICE).long()

    def ours() -> None:
        with policy.running():
            policy(batch).logprobs.mean().backward()

    def theirs() -> None:
        torch.nn.functional.cross_entropy(model(ids[None], use_cache=False).logits[0], targets).backward()

    figures: dict[str, Any] = {"kernels": policy.kernels.names, "seconds": best_time(ours, DEVICE, 4)}
    try:
        figures["transformers_seconds"] = best_time(theirs, DEVICE, 4)
    except torch.OutOfMemoryError:
        return figures | {"transformers_out_of_memory": True}
    return figures | {"times_transformers": figures["transformers_seconds"] / figures["seconds"]}


def time_grpo(name: str, folder: Path, size: str) -> dict[str, Any]:
    variant = name.partition("-")[2]
    result, figures = time_steps("grpo", folder, size, STEPS, **ADAPTERS.get(variant, {"engine": variant or "local"}))
    machine = Machine(**json.loads((folder / "model.json").read_text())["machine"])
    figures["logprob_gap"] = max(step["sampling/logprob_gap"] for step in result.steps)
    figures["phases"] = phase_table(result.steps, machine)
    if variant not in ADAPTERS:
        figures["training_mfu"] = training_share(result.steps, machine)
    return figures


def time_trl(name: str, folder: Path, size: str) -> dict[str, Any]:
    """The fastest of its settings that fit. Its vLLM cannot be started twice in a process, and so gets the first."""
    engine = name.partition("-")[2] or "local"
    has_bf16 = best_precision(torch.device(DEVICE)) == "bf16"
    tried = []
    for precision, micro_batch in TRL_SETTINGS if engine == "local" else TRL_SETTINGS[:1]:
        settings = {"precision": precision if has_bf16 else "fp32", "micro_batch": micro_batch}
        if micro_batch > SHAPES[size][1] * 8:
            continue
        try:
            tried.append(settings | time_steps("trl", folder, size, 2, engine=engine, **settings)[1])
        except torch.OutOfMemoryError:
            tried.append(settings | {"tokens_per_second": 0.0, "out_of_memory": True})
        gc.collect()
        torch.cuda.empty_cache()
    return max(tried, key=lambda figures: figures["tokens_per_second"]) | {"tried": tried}


def time_steps(side: str, folder: Path, size: str, steps: int, **settings: Any) -> tuple[Result, dict[str, Any]]:
    """The first step warms up, and does not count."""
    _, prompts, prompt_tokens, new_tokens = SHAPES[size]
    letters = np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz"), (steps * prompts, prompt_tokens))
    rows = [{"prompt": "".join(row)} for row in letters]
    workload = Workload(rows, checksum, new_tokens, steps, prompts_per_step=prompts, model=str(folder / "model"))
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    result = measure_here(side, workload, **settings)
    figures: dict[str, Any] = {"first_step_seconds": result.steps[0]["step_time"]}
    result = replace(result, steps=result.steps[1:])
    figures["step_seconds"] = [step["step_time"] for step in result.steps]
    figures["tokens_per_second"] = result.tokens_per_second
    figures["host_peak_gb"] = result.peak_gb
    if DEVICE == "cuda":  # this process's: our vLLM server is another, and TRL's is within it
        figures["gpu_peak_gb"] = torch.cuda.max_memory_allocated() / 1e9
    return result, figures


if __name__ == "__main__":
    main()
