"""Training reward on the quickstart task, beside TRL's: the same prompts, order, reward and samples per step."""

import argparse
import random
from statistics import fmean

import torch

from benchmarks import bf16_products
from benchmarks.measure import measure
from benchmarks.workloads import Workload
from grpo.cli.train import read_config
from grpo.data.builtin import sums
from grpo.models.hardware import best_precision
from grpo.rewards import math_answer

RUNS = {
    **{f"grpo-{precision}": ("grpo", {"precision": precision}) for precision in ("fp32", "bf16")},
    **{f"trl-{one}": ("trl", {"precision": one, "micro_batch": 16}) for one in ("fp32", "bf16", "pure-bf16")},
}


def quickstart_workload(seed: int, steps: int) -> tuple[Workload, list[dict[str, str]]]:
    """Also returns the other sums, shuffled."""
    config, shuffled = read_config([]), random.Random(seed).sample(sums(), len(sums()))
    per_step, new_tokens = config.rollout.prompts_per_step, config.rollout.max_completion_length
    rows = [{**row, "prompt": [{"role": "user", "content": row["prompt"]}]} for row in shuffled[: steps * per_step]]
    workload = Workload(rows, math_answer, new_tokens, steps, config.optim.learning_rate, seed, per_step)
    return workload, shuffled[len(rows) :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=read_config([]).max_steps)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=["grpo-fp32", "grpo-bf16", "trl-bf16"])
    args = parser.parse_args()
    prepare = None if best_precision(torch.device("cpu")) == "bf16" else bf16_products.emulate
    curves: dict[str, list[list[float]]] = {name: [] for name in args.runs}
    for seed in args.seeds:
        workload, _ = quickstart_workload(seed, args.steps)
        for name in args.runs:
            side, settings = RUNS[name]
            result = measure(side, workload, prepare, **settings)
            curves[name].append([step["reward"] for step in result.steps])
            print(
                f"{describe(f'{name}, seed {seed}', curves[name][-1])}  {result.seconds_per_step:.1f} s/step",
                flush=True,
            )
    for name, runs in curves.items():
        print(describe(f"{name}, mean", [fmean(rewards) for rewards in zip(*runs, strict=True)]))


def describe(label: str, curve: list[float]) -> str:
    rewards = " ".join(f"{reward:.2f}" for reward in curve)
    quarters = " ".join(f"{fmean(curve[start : start + 4]):.3f}" for start in range(0, len(curve), 4))
    return f"{label:22}{rewards}  by fours {quarters}"


if __name__ == "__main__":
    main()
