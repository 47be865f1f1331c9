"""Training reward on the quickstart task, beside TRL's: the same prompts, order, reward and samples per step."""

import argparse
import random
from statistics import fmean

from benchmarks.measure import measure
from benchmarks.workloads import Workload
from grpo.cli.train import read_config
from grpo.data.builtin import sums
from grpo.rewards import math_answer


def quickstart_workload(seed: int, steps: int) -> tuple[Workload, list[dict[str, str]]]:
    """Also returns the other sums, shuffled."""
    config, shuffled = read_config([]), random.Random(seed).sample(sums(), len(sums()))
    per_step, new_tokens = config.rollout.prompts_per_step, config.rollout.max_completion_length
    rows = [{**row, "prompt": [{"role": "user", "content": row["prompt"]}]} for row in shuffled[: steps * per_step]]
    workload = Workload(rows, math_answer, new_tokens, steps, config.optim.learning_rate, seed, per_step)
    return workload, shuffled[len(rows) :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--steps", type=int, default=read_config([]).max_steps)
    parser.add_argument("--trl-precision", choices=["fp32", "bf16"], default="fp32")
    args = parser.parse_args()
    curves: dict[str, list[list[float]]] = {"grpo": [], "trl": []}
    for seed in args.seeds:
        workload, _ = quickstart_workload(seed, args.steps)
        for side, settings in (("grpo", {}), ("trl", {"precision": args.trl_precision, "micro_batch": 16})):
            result = measure(side, workload, **settings)
            curves[side].append([step["reward"] for step in result.steps])
            print(
                f"{describe(f'{side}, seed {seed}', curves[side][-1])}  {result.seconds_per_step:.1f} s/step",
                flush=True,
            )
    for side, runs in curves.items():
        print(describe(f"{side}, mean", [fmean(rewards) for rewards in zip(*runs, strict=True)]))


def describe(label: str, curve: list[float]) -> str:
    return f"{label:14}{' '.join(f'{reward:.2f}' for reward in curve)}  mean {fmean(curve):.3f}"


if __name__ == "__main__":
    main()
