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
from grpo.control.runner_config import RunnerConfig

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
_LOG_INTERVAL = 100
_COLUMNS = 6
_SHARES_OF_UNIFORMS_SUCCESS = (1, 0.95, 0.5)  # near the top a curve is flat, so the first is the noisiest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2, 3, 4])
    parser.add_argument("--curricula", nargs="*", choices=_CURRICULA, default=_CURRICULA, help="beside uniform")
    parser.add_argument("--iterations", type=int, default=3000)
    parser.add_argument("--eval-interval", type=int, default=100, help="iterations between evaluations")
    parser.add_argument("--algorithm", type=json.loads, default=LEARNER, help="SAC's options, in place of those here")
    parser.add_argument("--runs", type=Path, default=Path("runs/sac_curricula"), help="finished runs here are reused")
    args = parser.parse_args()
    torch.set_num_threads(1)
    runs: dict[str, list[Curve]] = {sampler: [] for sampler in ["uniform", *args.curricula]}
    for seed in args.seeds:
        for sampler, curves in runs.items():
            config = runner_config(sampler, args.algorithm)
            settings = RunnerConfig(**config).model_dump(mode="json") | {"num_envs": NUM_ENVS}
            training = partial(train, config, seed, args.iterations, args.eval_interval)
            curves.append(kept_curve(args.runs / f"{sampler}-{seed}", settings, args.iterations, training))
    report(runs)


def runner_config(sampler: str, algorithm: dict[str, Any]) -> dict[str, Any]:
    nearest, farthest = Dock.DISTANCES
    curriculum = {"sampler": sampler, "parameters": {"distance": {"min_value": nearest, "max_value": farthest}}}
    return {"algorithm": algorithm, "curriculum": curriculum, "log_interval": _LOG_INTERVAL}


def train(config: dict[str, Any], seed: int, iterations: int, eval_interval: int) -> Iterator[dict[str, float]]:
    """Each evaluation is on held-out starts, whose distances are spread evenly over the whole range."""
    torch.manual_seed(seed)
    runner = OffPolicyRunner(Dock(NUM_ENVS, seed=seed), config)
    return learning_curve(runner, [*range(0, iterations, eval_interval), iterations])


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
        means = comma_separated(curves.mean(0)[shown])
        print(f"  {sampler}: {means}; seeds end at {comma_separated(curves[:, -1])}")
        print(f"    a run takes {cpu_time:.0f} s of the training process's CPU time, {wall_time:.0f} s of wall time")

    uniform = successes["uniform"]
    for share in _SHARES_OF_UNIFORMS_SUCCESS:
        goal = share * uniform[:, -1].mean()
        if goal <= uniform[:, 0].mean():
            print(f"Uniform starts at or above {share:.0%} of its last success, so there is nothing to compare.")
            continue
        print(f"Samples to a success of {goal:.3f}, which is {share:.0%} of uniform's last (inf: never)")
        for sampler, curves in successes.items():
            needed = step_reaching(goal, steps, curves.mean(0))
            ratio = needed / step_reaching(goal, steps, uniform.mean(0))
            by_seed = ", ".join(f"{step_reaching(goal, steps, curve):,.0f}" for curve in curves)
            print(f"  {sampler}: {needed:,.0f} on the mean curve, {ratio:.2f} of uniform's; by seed {by_seed}")


def comma_separated(successes: np.ndarray) -> str:
    return ", ".join(f"{success:.2f}" for success in successes)


if __name__ == "__main__":
    main()
