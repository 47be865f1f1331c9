"""GRPO with a curriculum beside uniform sampling, for a pretrained model on sums of mixed length."""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np

from grpo.runtime.run_folder import RunFolder

SAMPLERS = ("uniform", "learnability")
SCORE = "eval/reward"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--runs", type=Path, default=Path("runs/curricula"), help="finished runs here are reused")
    args = parser.parse_args()
    runs: dict[str, list[list[dict]]] = {sampler: [] for sampler in SAMPLERS}
    for seed in args.seeds:
        for sampler in SAMPLERS:
            folder = RunFolder(args.runs / "arithmetic" / f"{sampler}-{seed}")
            if not folder.final.exists():
                flags = [f"--curriculum.sampler={sampler}", f"--seed={seed}", f"--output_dir={folder.path}"]
                program = [sys.executable, "-m", "grpo", "train", "--config=recipes/curriculum.yaml", "--resume"]
                subprocess.run([*program, *flags], check=True, stdout=sys.stderr)
            runs[sampler].append(folder.read_metrics())
    report(runs)


def report(runs: dict[str, list[list[dict]]]) -> None:
    """A step is a fixed number of samples, and none is generated beside those, so steps compare as samples do."""
    steps = [row["step"] for row in runs["uniform"][0] if SCORE in row]
    curves = {
        sampler: np.array([[row[SCORE] for row in rows if SCORE in row] for rows in of_seeds])
        for sampler, of_seeds in runs.items()
    }
    goal = curves["uniform"][:, -1].mean()
    uniform_needs = step_reaching(goal, steps, curves["uniform"].mean(0))
    print(f"{SCORE} at steps {steps}")
    for sampler, curve in curves.items():
        needs = step_reaching(goal, steps, curve.mean(0))
        print(f"  {sampler}: mean {curve.mean(0).round(3).tolist()}; seeds end at {curve[:, -1].round(3).tolist()}")
        reached = f"at step {needs:.1f}: {uniform_needs / needs:.2f}x fewer samples" if needs <= steps[-1] else "never"
        print(f"    reaches uniform's last score {reached}")
        flat = [row["frac_reward_zero_std"] for rows in runs[sampler] for row in rows if "reward" in row]
        print(f"    flat groups: {np.mean(flat):.2f}")


def step_reaching(goal: float, steps: list[int], curve: np.ndarray) -> float:
    """The first, by a straight line between evaluations."""
    for index in np.flatnonzero(curve[1:] >= goal - 1e-9)[:1]:
        return float(np.interp(goal, curve[index : index + 2], steps[index : index + 2]))
    return float("inf")


if __name__ == "__main__":
    main()
