"""The samplers on a synthetic learner, which gains only from tasks near the edge of what it can do."""

import argparse
from statistics import fmean, stdev

import numpy as np
import torch

from grpo.curriculum import TaskManager

ROUNDS, BATCH = 30, 4
_EDGE, _GAIN, _NOISE = 0.04, 0.012, 0.02


def learn(sampler: str, seed: int, rounds: int = ROUNDS) -> tuple[float, float]:
    """Returns the skill at the end, and the mean distance of the tasks from the skill after the first ten rounds.

    Performance p is a logistic step in difficulty, at the skill. A task adds to the skill in proportion to p(1 - p).
    """
    parameters = {"difficulty": {"min_value": 0, "max_value": 1}}
    manager = TaskManager({"learner": {"sampler": sampler, "parameters": parameters, "num_batch": BATCH}}, seed=seed)
    noise, skill, distances = np.random.default_rng(seed), 0.1, []
    for _ in range(rounds):
        tasks = manager.get_tasks("learner", BATCH)
        gaps = np.array([task["difficulty"] - skill for task in tasks])
        rates = 1 / (1 + np.exp(gaps / _EDGE))
        manager.update("learner", zip(tasks, rates + noise.normal(0, _NOISE, BATCH), strict=True))
        skill += _GAIN * (4 * rates * (1 - rates)).sum()
        distances.append(abs(gaps).mean())
    return float(skill), fmean(distances[10:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    seeds, uniform = range(args.first_seed, args.first_seed + args.seeds), ()
    for sampler in ("uniform", "learnability", "active"):
        skills, distances = zip(*(learn(sampler, seed) for seed in seeds), strict=True)
        uniform = uniform or skills
        wins = sum(ours > theirs for ours, theirs in zip(skills, uniform, strict=True))
        print(
            f"{sampler}: skill {fmean(skills):.3f} (deviation {stdev(skills):.3f}), "
            f"distance from the frontier {fmean(distances):.3f}, ahead of uniform on {wins} of {len(seeds)} seeds"
        )


if __name__ == "__main__":
    main()
