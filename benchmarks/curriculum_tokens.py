"""The generated tokens that a curriculum needs to reach uniform sampling's held-out score, on a tiny model."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
from transformers import TrainerCallback

from benchmarks import digit_tasks
from benchmarks.curricula import step_reaching
from grpo import GRPOConfig, GRPOTrainer

TOKENS = 160_000  # that each run generates
POINTS = np.linspace(0, TOKENS, 17)  # the token counts at which runs are compared
HELD_OUT = 512
LEARNING_RATES = {"sort": 1e-4, "decode": 8e-4}  # the best for uniform sampling, on other seeds
_LEARNABILITY = {"sampler": "learnability", "exploration": 0.05}
CURRICULA = {
    "uniform": {},
    "columns": _LEARNABILITY | {"parameters": {"level": {"min_value": 1, "max_value": 16, "integer": True}}},
    "history": _LEARNABILITY,
}


class Curve(TrainerCallback):
    """Counts the generated tokens, takes the held-out score at each of `POINTS`, and ends the run at the last."""

    def __init__(self, held_out: list[dict]) -> None:
        self._held_out = digit_tasks.encode(held_out, digit_tasks.make_tokenizer())
        self._generated = 0.0
        self.tokens: list[float] = []
        self.scores: list[float] = []
        self.flat_shares: list[float] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._score(given["model"])

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        logs = given["logs"]
        if "completions/count" not in logs:
            return
        self._generated += logs["completions/count"] * logs["completions/mean_length"]  # no group is dropped
        self.flat_shares.append(logs["frac_reward_zero_std"])
        if self._generated >= POINTS[len(self.tokens)]:
            self._score(given["model"])
        control.should_training_stop = self._generated >= TOKENS

    def _score(self, model: Any) -> None:
        self.tokens.append(self._generated)
        self.scores.append(digit_tasks.accuracy(model, *self._held_out))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=digit_tasks.TASKS, default=list(digit_tasks.TASKS))
    parser.add_argument("--rows", nargs="+", type=int, default=[512, 4096], help="sizes of the training set")
    parser.add_argument("--seeds", nargs="+", type=int, default=[10, 11, 12])
    parser.add_argument("--curricula", nargs="+", choices=list(CURRICULA)[1:], default=list(CURRICULA)[1:])
    parser.add_argument("--runs", type=Path, default=Path("runs/curriculum_tokens"), help="results here are reused")
    args = parser.parse_args()
    for task in args.tasks:
        for rows in args.rows:
            with redirect_stdout(sys.stderr):
                results = {
                    name: [result_of(task, rows, name, seed, args.runs) for seed in args.seeds]
                    for name in ("uniform", *args.curricula)
                }
            report(f"{task}, {rows} rows", results)


def result_of(task: str, rows: int, curriculum: str, seed: int, runs: Path) -> dict[str, Any]:
    """One run's held-out scores at `POINTS`, and its share of flat groups."""
    model = runs / task / "warm_start"
    if not model.exists():
        digit_tasks.warm_start(task, model)
    folder = runs / task / f"{rows}-{curriculum}-{seed}"
    saved = folder / "curve.json"
    if not saved.exists():
        config = GRPOConfig(
            output_dir=folder,
            seed=seed,
            max_steps=10_000,
            save_steps=0,
            precision="fp32",
            cpu_threads=1,
            scoring={"workers": 0},
            rollout={"group_size": 8, "prompts_per_step": 16, "max_completion_length": 20},
            optim={"learning_rate": LEARNING_RATES[task]},
            curriculum=CURRICULA[curriculum],
        )
        every_row = digit_tasks.make_rows(task, HELD_OUT + rows)
        curve = Curve(every_row[:HELD_OUT])
        GRPOTrainer(str(model), digit_tasks.is_right, config, every_row[HELD_OUT:], callbacks=[curve]).train()
        scores = np.interp(POINTS, curve.tokens, curve.scores)
        saved.write_text(json.dumps({"scores": scores.tolist(), "flat": np.mean(curve.flat_shares)}))
    return json.loads(saved.read_text())


def report(title: str, results: dict[str, list[dict[str, Any]]]) -> None:
    curves = {name: np.array([run["scores"] for run in runs]) for name, runs in results.items()}
    uniform = curves["uniform"]
    print(f"{title}: held-out accuracy at {POINTS[::4].astype(int).tolist()} tokens", flush=True)
    for name, own in curves.items():
        flat = np.mean([run["flat"] for run in results[name]])
        savings = [saving(*pair) for pair in zip(own, uniform, strict=True)]
        print(f"  {name}: {own.mean(0)[::4].round(3).tolist()}; seeds end at {own[:, -1].round(3).tolist()}")
        print(
            f"    flat groups {flat:.2f}; saving {saving(own.mean(0), uniform.mean(0))}, by seed {savings}", flush=True
        )


def saving(curve: np.ndarray, uniform: np.ndarray) -> str:
    """The tokens with which uniform sampling first reaches its last score, over those with which `curve` does."""
    needs = step_reaching(uniform[-1], POINTS.tolist(), curve)
    uniform_needs = step_reaching(uniform[-1], POINTS.tolist(), uniform)
    return f"{uniform_needs / needs:.2f}x" if needs <= TOKENS else "not reached"


if __name__ == "__main__":
    main()
