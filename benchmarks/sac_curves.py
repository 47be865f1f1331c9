"""Draws the runs of `benchmarks.sac_learning`: a panel for each task, and a line for each seed."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.sac_learning import evaluations
from grpo.runtime.run_folder import RunFolder

SIDES = {"grpo": ("grpo", "#0072b2", "-"), "sb3": ("Stable-Baselines3", "#d55e00", "--")}
COLUMNS = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, default=Path("runs/sac_learning"))
    parser.add_argument("--output", type=Path, default=Path("docs/sac_curves.png"))
    args = parser.parse_args()
    tasks = sorted(args.runs.iterdir())
    rows = -(-len(tasks) // COLUMNS)
    figure = Figure((4.8 * COLUMNS, 2.8 * rows), layout="constrained")
    for index, task in enumerate(tasks, 1):
        panel = figure.add_subplot(rows, COLUMNS, index, title=task.name, xlabel="thousand steps", ylabel="eval return")
        for side, (label, color, style) in SIDES.items():
            for number, run in enumerate(sorted(task.glob(f"{side}-*"))):
                curve = evaluations(RunFolder(run))
                steps, returns = [row["step"] / 1000 for row in curve], [row["eval/return"] for row in curve]
                panel.plot(steps, returns, style, color=color, linewidth=1.2, label=None if number else label)
        panel.grid(alpha=0.3)
        panel.legend(frameon=False)
    figure.savefig(args.output, dpi=90)


if __name__ == "__main__":
    main()
