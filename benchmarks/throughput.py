"""Completion tokens per second of a whole step on a CPU, beside TRL at the best of the settings tried."""

import argparse
import os
from itertools import product
from pathlib import Path

import torch
from datasets import Dataset, load_dataset

from benchmarks import workloads
from benchmarks.measure import Result, measure
from grpo.models.hardware import best_precision

# For each workload: solved examples in the lead, new tokens, and the ratio to reach.
WORKLOADS = {"0-shot": (0, 128, 1.8), "4-shot": (4, 64, 4.0)}
PEAK_GB = 6


def main() -> None:
    has_bf16 = best_precision(torch.device("cpu")) == "bf16"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=1, help="steps that each trainer runs")
    parser.add_argument("--trl-micro-batches", nargs="+", type=int, default=[1, 2, 4])
    precisions = ["fp32", "bf16", "pure-bf16"]
    parser.add_argument("--trl-precisions", nargs="+", choices=precisions, default=precisions[: 3 if has_bf16 else 1])
    args = parser.parse_args()
    if folder := os.environ.get("GSM8K"):
        problems = Dataset.from_json(str(Path(folder) / "train.jsonl"))
    else:
        problems = load_dataset("openai/gsm8k", "main", split="train")
    missed = False
    for name in args.workloads:
        shots, new_tokens, target = WORKLOADS[name]
        workload = workloads.gsm8k(problems, shots, new_tokens, args.steps)
        ours = report(f"{name} grpo", measure("grpo", workload))
        assert not any(step["frac_reward_zero_std"] for step in ours.steps), "a flat group was skipped"
        peers = [
            report(f"{name} TRL {precision} x{size}", measure("trl", workload, precision=precision, micro_batch=size))
            for precision, size in product(args.trl_precisions, args.trl_micro_batches)
        ]
        ratio = ours.tokens_per_second / max(peer.tokens_per_second for peer in peers)
        met = ratio >= target and ours.peak_gb < PEAK_GB
        missed |= not met
        print(f"{name}: {ratio:.2f}x TRL's best. Target {target}x under {PEAK_GB} GB: {'met' if met else 'MISSED'}\n")
    raise SystemExit(missed)


def report(label: str, result: Result) -> Result:
    figures = f"{result.tokens_per_second:7.1f} tokens/s {result.seconds_per_step:7.1f} s/step {result.peak_gb:5.1f} GB"
    print(f"{label:28}{figures}", flush=True)
    return result


if __name__ == "__main__":
    main()
