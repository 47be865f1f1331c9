"""Real runs with a curriculum beside uniform sampling: GRPO on sums of mixed length, and SAC on varied pendulums."""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np

from grpo.runtime.run_folder import RunFolder

# Each experiment's command, recipe, score, and the samplers that it compares.
EXPERIMENTS = {
    "arithmetic": ("train", "recipes/curriculum.yaml", "eval/reward", ["uniform", "learnability"]),
    "pendulum": ("sac", "recipes/pendulum_physics.yaml", "eval/return", ["uniform", "learnability", "active"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experiments", nargs="+", choices=EXPERIMENTS, default=list(EXPERIMENTS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--runs", type=Path, default=Path("runs/curricula"), help="finished runs here are reused")
    args = parser.parse_args()
    for name in args.experiments:
        command, recipe, score, samplers = EXPERIMENTS[name]
        runs: dict[str, list[list[dict]]] = {sampler: [] for sampler in samplers}
        for seed in args.seeds:
            for sampler in samplers:
                folder = RunFolder(args.runs / name / f"{sampler}-{seed}")
                if not folder.final.exists():
                    flags = [f"--curriculum.sampler={sampler}", f"--seed={seed}", f"--output_dir={folder.path}"]
                    program = [sys.executable, "-m", "grpo", command, f"--config={recipe}", "--resume"]
                    subprocess.run([*program, *flags], check=True, stdout=sys.stderr)
                runs[sampler].append(folder.read_metrics())
        report(name, score, runs)


def report(name: str, score: str, runs: dict[str, list[list[dict]]]) -> None:
    """A step is a fixed number of samples, and none is generated beside those, so steps compare as samples do."""
    steps = [row["step"] for row in runs["uniform"][0] if score in row]
    curves = {
        sampler: np.array([[row[score] for row in rows if score in row] for rows in of_seeds])
        for sampler, of_seeds in runs.items()
    }
    goal = curves["uniform"][:, -1].mean()
    uniform_needs = step_reaching(goal, steps, curves["uniform"].mean(0))
    print(f"{name}: {score} at steps {steps}")
    for sampler, curve in curves.items():
        needs = step_reaching(goal, steps, curve.mean(0))
        print(f"  {sampler}: mean {curve.mean(0).round(3).tolist()}; seeds end at {curve[:, -1].round(3).tolist()}")
        reached = f"at step {needs:.1f}: {uniform_needs / needs:.2f}x fewer samples" if needs <= steps[-1] else "never"
        print(f"    reaches uniform's last score {reached}")
        if flat := [row["frac_reward_zero_std"] for rows in runs[sampler] for row in rows if "reward" in row]:
            print(f"    flat groups: {np.mean(flat):.2f}")


def step_reaching(goal: float, steps: list[int], curve: np.ndarray) -> float:
    """The first, by a straight line between evaluations."""
    for index in np.flatnonzero(curve[1:] >= goal - 1e-9)[:1]:
        return float(np.interp(goal, curve[index : index + 2], steps[index : index + 2]))
    return float("inf")


if __name__ == "__main__":
    main()
