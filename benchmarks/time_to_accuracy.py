"""Wall time until the quickstart task's held-out accuracy reaches a goal, beside TRL's."""

import argparse
import time
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from transformers import TrainerCallback

from benchmarks.learning import quickstart_workload
from benchmarks.measure import measure
from grpo.rewards import math_answer

TARGET = 3.0
HELD_OUT, EVERY, MOST_STEPS = 128, 2, 24


class Race(TrainerCallback):
    """Evaluates either trainer's model by plain `generate`, off the clock, and stops it at the goal."""

    def __init__(self, rows: list[dict[str, str]], new_tokens: int, goal: float) -> None:
        self._rows, self._new_tokens, self._goal = rows, new_tokens, goal
        self.curve: list[dict[str, float]] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._origin = time.perf_counter()

    def on_step_end(self, _: Any, state: Any, control: Any, model: Any, processing_class: Any, **__: Any) -> None:
        if state.global_step % EVERY:
            return
        paused = time.perf_counter()
        accuracy = self._accuracy(model, processing_class)
        self.curve.append({"step": state.global_step, "seconds": paused - self._origin, "accuracy": accuracy})
        control.should_training_stop |= accuracy >= self._goal
        self._origin += time.perf_counter() - paused

    def _accuracy(self, model: Any, tokenizer: Any) -> float:
        chats = [[{"role": "user", "content": row["prompt"]}] for row in self._rows]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
        inputs = tokenizer(prompts, padding=True, padding_side="left", add_special_tokens=False, return_tensors="pt")
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            ids = model.generate(**inputs, max_new_tokens=self._new_tokens, do_sample=True, top_k=0, use_cache=True)
        texts = tokenizer.batch_decode(ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        return fmean(math_answer(completions=texts, answer=[row["answer"] for row in self._rows]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--goal", type=float, default=0.5)
    parser.add_argument("--trl-precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--trl-micro-batch", type=int, default=16)
    args = parser.parse_args()
    peer = {"precision": args.trl_precision, "micro_batch": args.trl_micro_batch}
    seconds: dict[str, list[float]] = {"grpo": [], "trl": []}
    for seed in args.seeds:
        workload, unseen = quickstart_workload(seed, MOST_STEPS)
        workload = replace(workload, callback=Race(unseen[:HELD_OUT], workload.new_tokens, args.goal))
        for side, settings in (("grpo", {}), ("trl", peer)):
            curve = measure(side, workload, **settings).callback.curve
            points = "  ".join("{step}: {accuracy:.2f} at {seconds:.0f} s".format(**point) for point in curve)
            print(f"{side}, seed {seed}: step {points}", flush=True)
            if curve[-1]["accuracy"] < args.goal:
                raise SystemExit(f"{side} did not reach {args.goal} in {MOST_STEPS} steps.")
            seconds[side].append(curve[-1]["seconds"])
    ratio = fmean(seconds["trl"]) / fmean(seconds["grpo"])
    print(f"{ratio:.2f}x sooner than TRL, target {TARGET}x: {'met' if ratio >= TARGET else 'MISSED'}")
    raise SystemExit(ratio < TARGET)


if __name__ == "__main__":
    main()
