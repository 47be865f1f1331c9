"""The samples and time that distillation needs to reach GRPO's held-out score, on the quickstart's sums."""

import argparse
import json
import os
import random
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers import TrainerCallback

from grpo import GRPOConfig, GRPOTrainer
from grpo.data.builtin import sums
from grpo.rewards import math_answer

TARGET = 2.0
STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT = 128
SAMPLES_PER_STEP = 32
GRPO = {"max_steps": 16, "eval_steps": 4}
GRPO_GROUP_SIZE = 8
DISTILLATION = {"max_steps": 8, "eval_steps": 4, "reward_weights": [0.0]}  # the reward only measures
TEACHER = {"seed": 100, "max_steps": 64, "optim": {"learning_rate": 1.5e-5, "lr_scheduler_type": "linear"}}

Point = dict[str, float]


class Curve(TrainerCallback):
    """Notes each held-out score, with the wall and processor time of the steps before it. Evaluation is not timed."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self._seconds = 0.0
        self._cpu_seconds = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._seconds -= time.perf_counter()
        self._cpu_seconds -= time.process_time()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._seconds += time.perf_counter()
        self._cpu_seconds += time.process_time()

    def on_evaluate(self, _: Any, state: Any, __: Any, metrics: dict[str, float], **___: Any) -> None:
        self.points.append(
            {
                "score": metrics["eval_rewards/math_answer/mean"],
                "samples": state.global_step * SAMPLES_PER_STEP,
                "seconds": self._seconds,
                "cpu_seconds": self._cpu_seconds,
            }
        )


def in_groups_of(size: int) -> dict[str, Any]:
    return {"rollout": {"group_size": size, "prompts_per_step": SAMPLES_PER_STEP // size, "max_completion_length": 16}}


def train(settings: dict[str, Any], model_folder: Path | None) -> list[Point]:
    """Every run, the teacher's too, has the same held-out sums. The trained model is kept in `model_folder`."""
    os.dup2(2, 1)
    rows = random.Random(0).sample(sums(), len(sums()))
    curve = Curve()
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(output_dir=folder, save_steps=0, precision="fp32", cpu_threads=1, **settings)
        GRPOTrainer(STUDENT, [math_answer], config, rows[HELD_OUT:], rows[:HELD_OUT], callbacks=[curve]).train()
        if model_folder:
            shutil.copytree(Path(folder, "final"), model_folder, dirs_exist_ok=True)
    return curve.points


def curve_of(path: Path, settings: dict[str, Any], model_folder: Path | None = None) -> list[Point]:
    """Trains in a fresh process, unless `path` holds the curve."""
    if not path.exists():
        with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
            points = pool.submit(train, settings, model_folder).result()
        path.write_text(json.dumps(points))
    return json.loads(path.read_text())


def mean_curve(curves: list[list[Point]]) -> list[Point]:
    return [
        {name: fmean(point[name] for point in points) for name in points[0]} for points in zip(*curves, strict=True)
    ]


def reaching(goal: float, curve: list[Point]) -> Point | None:
    """Where the curve first has this score, by a straight line between evaluations."""
    for before, after in pairwise(curve):
        if after["score"] >= goal > before["score"]:
            share = (goal - before["score"]) / (after["score"] - before["score"])
            return {name: before[name] + share * (after[name] - before[name]) for name in after}
    return None


def compare(label: str, grpo: list[Point], distilled: list[Point]) -> float:
    """Prints both curves. Returns how many times fewer samples distillation needs for GRPO's last score, or 0."""
    goal = grpo[-1]["score"]
    print(f"{label}: the goal is {goal:.3f}")
    samples = []
    for name, curve in (("GRPO", grpo), ("distillation", distilled)):
        print(f"  {name}: " + ", ".join("{score:.3f} at {samples:.0f}".format(**point) for point in curve))
        reached = reaching(goal, curve)
        if not reached:
            print("    It never rises to the goal.")
            return 0.0
        print("    {samples:.0f} samples, {seconds:.0f} s, {cpu_seconds:.0f} s of the processor".format(**reached))
        samples.append(reached["samples"])
    return samples[0] / samples[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--grpo-rate", type=float, default=1e-5)
    parser.add_argument("--distillation-rate", type=float, default=1e-5)
    parser.add_argument("--grpo-group-size", type=int, default=GRPO_GROUP_SIZE, choices=[2, 4, 8, 16])
    parser.add_argument("--distillation-group-size", type=int, default=2, choices=[2, 4, 8, 16])
    parser.add_argument("--runs", type=Path, default=Path("runs/distillation"), help="finished runs here are reused")
    args = parser.parse_args()
    args.runs.mkdir(parents=True, exist_ok=True)
    teacher = args.runs.resolve() / "teacher"
    trained = curve_of(args.runs / "teacher.json", TEACHER | in_groups_of(GRPO_GROUP_SIZE), teacher)[-1]
    print(
        "The teacher has {score:.3f}, from {samples} samples and {cpu_seconds:.0f} s of the processor.".format(
            **trained
        )
    )

    def run(name: str, settings: dict[str, Any], rate: float, size: int, seed: int) -> list[Point]:
        own = {"seed": seed, "optim": {"learning_rate": rate}}
        return curve_of(args.runs / f"{name}-{rate:g}-{size}-{seed}.json", settings | own | in_groups_of(size))

    taught = DISTILLATION | {"loss": {"teacher": str(teacher)}}
    grpo = []
    distilled = []
    for seed in args.seeds:
        grpo.append(run("grpo", GRPO, args.grpo_rate, args.grpo_group_size, seed))
        distilled.append(run("distillation", taught, args.distillation_rate, args.distillation_group_size, seed))
        compare(f"Seed {seed}", grpo[-1], distilled[-1])
    ratio = compare("Mean", mean_curve(grpo), mean_curve(distilled))
    found = f"{ratio:.2f}x fewer samples than GRPO" if ratio else "GRPO's score is not reached"
    print(f"{found}, target {TARGET}x: {'met' if ratio >= TARGET else 'MISSED'}")
    raise SystemExit(ratio < TARGET)


if __name__ == "__main__":
    main()
