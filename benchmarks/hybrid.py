"""The time of a step on a hybrid with random weights, on the 4-shot workload, beside TRL's."""

import argparse
import tempfile
from dataclasses import replace
from statistics import median

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks import workloads
from benchmarks.limits import PHASES
from benchmarks.measure import measure
from benchmarks.throughput import TRL_PRECISIONS, WORKLOADS, report
from grpo.models.hardware import best_precision

TARGET = 4.0  # times TRL
PEAK_GB = 6
# Qwen3.5-0.8B at half its width, with its heads' sizes and three gated-delta layers to each of attention.
SIZES = {
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_hidden_layers": 20,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
}


def save_hybrid(folder: str) -> int:
    """Saves the model with SmolLM2's tokenizer, and returns how many weights it has."""
    tokenizer = AutoTokenizer.from_pretrained(workloads.MODEL)
    tokens = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    config = AutoConfig.for_model("qwen3_5_text", vocab_size=len(tokenizer), **tokens, **SIZES)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.num_parameters()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", choices=TRL_PRECISIONS, default=best_precision(torch.device("cpu")))
    parser.add_argument("--steps", type=int, default=2, help="steps that grpo runs in a turn; TRL runs the first")
    parser.add_argument("--repeats", type=int, default=2, help="turns that each takes; TRL repeats its best settings")
    parser.add_argument("--trl-micro-batches", nargs="+", type=int, default=[1, 4])
    args = parser.parse_args()
    shots, new_tokens = WORKLOADS["4-shot"]
    problems = workloads.gsm8k_problems()
    trl_precision = TRL_PRECISIONS[args.precision][0]
    sizes = args.trl_micro_batches
    ratios = []
    peaks = []
    with tempfile.TemporaryDirectory() as folder:
        print(f"A hybrid of {save_hybrid(folder) / 1e6:.0f}M weights")
        workload = replace(workloads.gsm8k(problems, shots, new_tokens, args.steps), model=folder)
        trl_workload = replace(workloads.gsm8k(problems, shots, new_tokens, steps=1), model=folder)
        for _ in range(args.repeats):
            ours = report("grpo", measure("grpo", workload, precision=args.precision))
            print(*(f"  {name} {ours.steps[-1].get(metric, 0):.1f}" for name, metric in PHASES.items()))
            assert not any(step["frac_reward_zero_std"] for step in ours.steps), "a flat group was skipped"
            peers = {}
            for size in sizes:
                peer = measure("trl", trl_workload, precision=trl_precision, micro_batch=size)
                peers[size] = report(f"TRL {trl_precision} x{size}", peer).seconds_per_step
            sizes = [min(peers, key=peers.__getitem__)]
            ratios.append(peers[sizes[0]] / ours.seconds_per_step)
            peaks.append(ours.peak_gb)

    ratio = median(ratios)
    results = {
        f"{ratio:.2f}x TRL's best ({min(ratios):.2f} to {max(ratios):.2f}), target {TARGET}x": ratio >= TARGET,
        f"{max(peaks):.2f} GB at the peak, target {PEAK_GB}": max(peaks) < PEAK_GB,
    }
    for figure, is_met in results.items():
        print(f"{figure}: {'met' if is_met else 'MISSED'}")
    raise SystemExit(not all(results.values()))


if __name__ == "__main__":
    main()
