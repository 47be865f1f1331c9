"""SAC under each sampler on the task `Dock`, whose only reward is success. It compares the samples that they need."""

import argparse
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from benchmarks.curricula import step_reaching
from benchmarks.torch_runs import Curve, kept_curve, learning_curve
from grpo.control import Dock, OffPolicyRunner

NUM_ENVS = 256
# Every sampler has this learner. It is small, so that a run takes seconds.
LEARNER = {
    "actor_hidden_dims": [64, 64],
    "critic_hidden_dims": [64, 64],
    "batch_size": 256,
    "gradient_steps": 3,
    "learning_starts": 10 * NUM_ENVS,
    "random_steps": 100 * NUM_ENVS,
    "initial_alpha": 0.01,
    "gamma": 0.97,
    "n_steps": 3,
    "pessimism": 1,
}
_CURRICULA = ["learnability", "active"]
_EVAL_INTERVAL = 100
_COLUMNS = 6
_GOALS = (1, 0.95, 0.5)  # shares of uniform's last success. Near the top a curve is flat, so the first is the noisiest.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2, 3, 4])
    parser.add_argument("--curricula", nargs="*", choices=_CURRICULA, default=_CURRICULA, help="beside uniform")
    parser.add_argument("--iterations", type=int, default=3000)
    parser.add_argument("--algorithm", type=json.loads, default=LEARNER, help="SAC's options, in place of those here")
    parser.add_argument("--runs", type=Path, default=Path("runs/sac_curricula"), help="finished runs here are reused")
    args = parser.parse_args()
    torch.set_num_threads(1)
    runs: dict[str, list[Curve]] = {sampler: [] for sampler in ["uniform", *args.curricula]}
    for seed in args.seeds:
        for sampler, curves in runs.items():
            training = partial(train, sampler, seed, args.iterations, args.algorithm)
            curves.append(kept_curve(args.runs / f"{sampler}-{seed}", args.iterations, training))
    report(runs)


def train(sampler: str, seed: int, iterations: int, algorithm: dict[str, Any]) -> Iterator[dict[str, float]]:
    """Each evaluation is on held-out starts, whose distances are spread evenly over the whole range."""
    torch.manual_seed(seed)
    nearest, farthest = Dock.DISTANCES
    curriculum = {"sampler": sampler, "parameters": {"distance": {"min_value": nearest, "max_value": farthest}}}
    config = {"algorithm": algorithm, "curriculum": curriculum, "log_interval": _EVAL_INTERVAL}
    runner = OffPolicyRunner(Dock(NUM_ENVS, seed=seed), config)
    return learning_curve(runner, [*range(0, iterations, _EVAL_INTERVAL), iterations])


def report(runs: dict[str, list[Curve]]) -> None:
    """Prints the mean curves, and each sampler's samples as a share of what uniform needs for the same success."""
    steps = [int(row["step"]) for row in runs["uniform"][0]]
    successes = {
        sampler: np.array([[row["eval/return"] for row in curve] for curve in curves])
        for sampler, curves in runs.items()
    }
    shown = np.linspace(0, len(steps) - 1, _COLUMNS + 1).round().astype(int)[1:]
    print(f"Success after {', '.join(f'{steps[index]:,}' for index in shown)} samples")
    for sampler, curves in successes.items():
        cpu_time = fmean(curve[-1]["cpu_time"] for curve in runs[sampler])
        wall_time = fmean(curve[-1]["wall_time"] for curve in runs[sampler])
        print(f"  {sampler}: {listed(curves.mean(0)[shown])}; seeds end at {listed(curves[:, -1])}")
        print(f"    a run takes {cpu_time:.0f} s of the training process's CPU time, {wall_time:.0f} s of wall time")

    uniform = successes["uniform"]
    for share in _GOALS:
        goal = share * uniform[:, -1].mean()
        print(f"Samples to a success of {goal:.3f}, which is {share:.0%} of uniform's last (inf: never)")
        for sampler, curves in successes.items():
            needed = step_reaching(goal, steps, curves.mean(0))
            ratio = needed / step_reaching(goal, steps, uniform.mean(0))
            by_seed = ", ".join(f"{step_reaching(goal, steps, curve):,.0f}" for curve in curves)
            print(f"  {sampler}: {needed:,.0f} on the mean curve, {ratio:.2f} of uniform's; by seed {by_seed}")


def listed(successes: np.ndarray) -> str:
    return ", ".join(f"{success:.2f}" for success in successes)


if __name__ == "__main__":
    main()
