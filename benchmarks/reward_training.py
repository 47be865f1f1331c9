"""Tokens per second of `grpo train-reward` beside TRL's RewardTrainer, and its peak memory at ten times the rows."""

import argparse
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset

from benchmarks.workloads import MODEL, gsm8k_problems
from grpo.models.hardware import best_precision
from grpo.runtime.run_folder import RunFolder

SHOTS = 3
PAIRS_PER_STEP = 2
LEARNING_RATE = 1e-5
TARGET = 1.8  # times TRL
TRL_PRECISIONS = {"bf16": ["pure-bf16", "bf16"], "fp32": ["fp32"]}
MOST_GROWTH = 0.02  # of a peak, at ten times the rows


@dataclass(frozen=True)
class Result:
    tokens: list[int]  # of each step: both texts of every pair, without padding
    seconds: list[float]
    peak_gb: float
    reading_peak_gb: float | None = None  # once the data is read, before the weights would hide it

    @property
    def tokens_per_second(self) -> float:
        """Without the first step, which makes Adam's state."""
        return sum(self.tokens[1:]) / sum(self.seconds[1:])


def pairs(problems: list[dict[str, str]], count: int) -> Iterator[dict[str, Any]]:
    """GSM8K questions, each with its own solution and another's. Each has its own few-shot lead, which none shares."""
    generator = np.random.default_rng(0)
    for _ in range(count):
        *shots, own, other = (problems[index] for index in generator.choice(len(problems), SHOTS + 2, replace=False))
        lead = "".join(f"Question: {shot['question']}\nAnswer: {shot['answer']}\n\n" for shot in shots)
        yield {
            "prompt": [{"role": "user", "content": f"{lead}Question: {own['question']}"}],
            "chosen": [{"role": "assistant", "content": own["answer"]}],
            "rejected": [{"role": "assistant", "content": other["answer"]}],
        }


def write_pairs(path: Path, problems: list[dict[str, str]], count: int) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in pairs(problems, count))
    return path


def train_ours(model: str, data: Path, steps: int, batch_size: int, precision: str) -> Result:
    from grpo.trainer.supervised.reward import RewardObjective
    from grpo.trainer.supervised.reward_config import RewardTrainingConfig
    from grpo.trainer.supervised.trainer import SupervisedTrainer

    reading_peaks = []

    class Watched(RewardObjective):
        def read(self, path: str, split: str) -> Iterator[Any]:
            yield from super().read(path, split)
            reading_peaks.append(_peak_gb())

    with tempfile.TemporaryDirectory() as folder:
        config = RewardTrainingConfig(
            model=model,
            output_dir=folder,
            max_steps=steps,
            batch_size=batch_size,
            precision=precision,
            cpu_threads=torch.get_num_threads(),
            optim={"learning_rate": LEARNING_RATE},
            data={"path": str(data), "shuffle_dataset": False, "eval_size": 0},
        )
        SupervisedTrainer(config, Watched).train()
        logs = RunFolder(folder).read_metrics()
    return Result(_tokens(logs), [log["step_time"] for log in logs], _peak_gb(), reading_peaks[0])


def train_trl(model: str, data: Path, steps: int, precision: str, micro_batch: int) -> Result:
    from trl import RewardConfig, RewardTrainer

    from benchmarks.trl_side import StepClock

    clock = StepClock()
    with tempfile.TemporaryDirectory() as folder:
        args = RewardConfig(
            output_dir=folder,
            max_steps=steps,
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=PAIRS_PER_STEP // micro_batch,
            train_sampling_strategy="sequential",
            max_length=None,
            pad_to_multiple_of=None,
            use_cpu=True,
            bf16=precision != "fp32",
            model_init_kwargs={"dtype": "bfloat16" if precision == "pure-bf16" else "float32"},
            gradient_checkpointing=False,  # on by default, which costs TRL a second forward pass
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        rows = Dataset.from_list([json.loads(line) for line in data.read_text().splitlines()])
        trainer = RewardTrainer(model, args, train_dataset=rows, callbacks=[clock])
        trainer.train()
    return Result(_tokens([log for log in trainer.state.log_history if "loss" in log]), clock.seconds, _peak_gb())


def _tokens(logs: list[dict[str, Any]]) -> list[int]:
    return np.diff([0, *(log["num_tokens"] for log in logs)]).astype(int).tolist()


def _peak_gb() -> float:
    """This process's own. `ru_maxrss` would start from its parent's."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9


def apart(train: Callable[..., Result], *arguments: Any) -> Result:
    """Runs a trainer in a fresh process, whose own output goes to standard error."""
    with ProcessPoolExecutor(1, get_context("spawn"), initializer=os.dup2, initargs=(2, 1)) as pool:
        return pool.submit(train, *arguments).result()


def compare_speed(args: argparse.Namespace, data: Path) -> bool:
    ours = apart(train_ours, args.model, data, args.steps, PAIRS_PER_STEP, args.precision)
    print(f"{args.steps} steps of {PAIRS_PER_STEP} pairs, with {ours.tokens} tokens")
    report(f"grpo {args.precision}", ours)
    peers = []
    for precision, size in product(args.trl_precisions or TRL_PRECISIONS[args.precision], args.trl_micro_batches):
        peer = apart(train_trl, args.model, data, args.steps, precision, size)
        assert peer.tokens == ours.tokens, "the two trainers read different batches"
        report(f"TRL {precision} x{size}", peer)
        peers.append(peer.tokens_per_second)
    ratio = ours.tokens_per_second / max(peers)
    return verdict(f"{ratio:.2f}x TRL's best, target {TARGET}x", ratio >= TARGET)


def compare_memory(args: argparse.Namespace, files: list[Path]) -> bool:
    """One step on one pair, which is the same in both files, so that little but the rows could move the peak."""
    peaks = []
    for file in files:
        result = apart(train_ours, args.model, file, 1, 1, args.precision)
        peaks.append([result.reading_peak_gb, result.peak_gb])
        rows = f"{file.stem} rows, {file.stat().st_size / 1e6:.0f} MB of text"
        print(f"{rows}: {result.reading_peak_gb:.3f} GB while reading, {result.peak_gb:.3f} GB in all", flush=True)
    growth = np.divide(peaks[1], peaks[0]).max() - 1
    return verdict(f"{growth:+.1%} memory at ten times the rows, target {MOST_GROWTH:.0%}", growth < MOST_GROWTH)


def report(label: str, result: Result) -> None:
    print(f"{label:20}{result.tokens_per_second:7.1f} tokens/s {result.peak_gb:5.2f} GB", flush=True)


def verdict(figure: str, is_met: bool) -> bool:
    print(f"{figure}: {'met' if is_met else 'MISSED'}", flush=True)
    return is_met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--parts", nargs="+", choices=["speed", "memory"], default=["speed", "memory"])
    parser.add_argument("--precision", choices=TRL_PRECISIONS, default=best_precision(torch.device("cpu")))
    parser.add_argument("--steps", type=int, default=3, help="steps that each trainer runs; the first is not timed")
    parser.add_argument("--trl-micro-batches", nargs="+", type=int, choices=[1, 2], default=[1, 2])
    parser.add_argument("--trl-precisions", nargs="+", choices=["fp32", "bf16", "pure-bf16"])
    parser.add_argument("--rows", type=int, default=800, help="the smaller of the two sizes at which memory is taken")
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    problems = gsm8k_problems().to_list()
    are_met = []
    with tempfile.TemporaryDirectory() as folder:
        if "speed" in args.parts:
            data = write_pairs(Path(folder, "speed.jsonl"), problems, args.steps * PAIRS_PER_STEP)
            are_met.append(compare_speed(args, data))
        if "memory" in args.parts:
            files = [write_pairs(Path(folder, f"{rows}.jsonl"), problems, rows) for rows in (args.rows, 10 * args.rows)]
            are_met.append(compare_memory(args, files))
    raise SystemExit(not all(are_met))


if __name__ == "__main__":
    main()
