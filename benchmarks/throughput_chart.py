"""Draws what `benchmarks.throughput` measured: a step beside TRL's, and its phases beside their bounds."""

import argparse
import json
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from benchmarks.throughput import RESULTS

OURS, PEER, BOUND = "#0072b2", "#d55e00", "#222222"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("docs/throughput.png"))
    paths = sorted(RESULTS.glob("*/*.json"))
    figure = Figure((9, 2.1 * len(paths)), layout="constrained")
    for path, (speeds, times) in zip(paths, figure.subplots(len(paths), 2, squeeze=False), strict=True):
        name = f"{path.parent.name}, {path.stem}"
        result = json.loads(path.read_text())
        for side, color in (("TRL", PEER), ("grpo", OURS)):
            speeds.barh(side, fmean(result[side]), color=color)
            speeds.plot(result[side], [side] * len(result[side]), ".", color=BOUND)
        speeds.set(title=f"{name}: whole steps; a dot for each turn", xlabel="completion tokens a second")
        phases = {phase: own for phase, own in reversed(result["phases"].items()) if "bound" in own}
        times.barh(list(phases), [own["seconds"] for own in phases.values()], color=OURS)
        times.plot([own["bound"] for own in phases.values()], list(phases), "|", color=BOUND, markersize=16, mew=2)
        times.set(title=f"{name}: grpo's phases and their bounds", xlabel="seconds a step")
    figure.savefig(parser.parse_args().output, dpi=90)


if __name__ == "__main__":
    main()
