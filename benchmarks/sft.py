"""`grpo sft` on GSM8K's conversations: tokens a second beside TRL's SFTTrainer, and memory at ten times the rows."""

import argparse
import json
import math
import os
import resource
import sys
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
from datasets import Dataset

from benchmarks.workloads import MODEL, gsm8k_problems
from grpo.models.hardware import best_precision
from grpo.runtime.run_folder import RunFolder
from grpo.trainer.supervised.sft import SFTObjective
from grpo.trainer.supervised.sft_config import SFTConfig
from grpo.trainer.supervised.trainer import SupervisedTrainer

TARGET = 1.3  # times TRL's tokens a second
MOST_GROWTH = 0.01  # of the peak memory, at ten times the rows
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "one at a time": {"per_device_train_batch_size": 1},
    "padded": {"per_device_train_batch_size": 4},
    "padding-free": {"per_device_train_batch_size": 4, "padding_free": True},
    "packed": {"per_device_train_batch_size": 1, "packing": True, "max_length": 512},
}


class Speed(NamedTuple):
    """What one trainer did in one pass over the conversations."""

    tokens: int  # of the whole conversations, without padding
    seconds: float  # of its steps: forward, backward and update
    first_loss: float

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds

    def __str__(self) -> str:
        return f"{self.rate:6.1f} tokens/s, {self.tokens} tokens, first loss {self.first_loss:.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default=best_precision(torch.device("cpu")))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--batch-size", type=int, default=8, help="conversations in a step")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=2, help="turns that each takes; 0 skips the speed")
    parser.add_argument("--trl-settings", nargs="+", choices=TRL_SETTINGS, default=list(TRL_SETTINGS))
    parser.add_argument("--rows", type=int, default=2500, help="of the smaller data set; 0 skips the memory")
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(args.threads)
    problems = gsm8k_problems()
    figures = {}
    if args.rows:  # first, since a process starts with its parent's peak
        figures |= compare_memory(problems, args)
    if args.repeats:
        figures |= compare_speed(list(conversations(problems, args.batch_size * args.steps)), args)
    for figure, is_met in figures.items():
        print(f"{figure}: {'met' if is_met else 'MISSED'}")
    raise SystemExit(not all(figures.values()))


def conversations(problems: Dataset, count: int) -> Iterator[dict[str, Any]]:
    """The problems in order, and again from the first if there are too few."""
    for index in range(count):
        problem = problems[index % len(problems)]
        turns = (("user", problem["question"]), ("assistant", problem["answer"]))
        yield {"messages": [{"role": role, "content": content} for role, content in turns]}


def compare_speed(rows: list[dict[str, Any]], args: argparse.Namespace) -> dict[str, bool]:
    """The two take turns. In its first, TRL tries each of its settings, and it then keeps the fastest."""
    names = args.trl_settings
    ratios = []
    for _ in range(args.repeats):
        ours = report("grpo", train_ours(rows, args))
        theirs = {name: report(f"TRL {name}", train_trl(rows, name, args)).rate for name in names}
        best = max(theirs, key=theirs.__getitem__)
        names = [best]
        ratios.append(ours.rate / theirs[best])
    ratio = median(ratios)
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    return {f"{ratio:.2f}x TRL's fastest, {best} ({spread}), target {TARGET}x": ratio >= TARGET}


def compare_memory(problems: Dataset, args: argparse.Namespace) -> dict[str, bool]:
    peaks = []
    for count in (args.rows, 10 * args.rows):
        with tempfile.TemporaryDirectory() as folder:
            path = write_rows(Path(folder), conversations(problems, count))
            with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
                peaks.append(pool.submit(peak_of_one_step, path, args).result())
            print(
                f"{count:6} rows, {path.stat().st_size / 1e6:5.1f} MB: {peaks[-1] / 1e6:.0f} MB at the peak", flush=True
            )
    growth = peaks[1] / peaks[0] - 1
    return {f"{growth:+.2%} memory at ten times the rows, target under {MOST_GROWTH:.0%}": growth < MOST_GROWTH}


def peak_of_one_step(path: Path, args: argparse.Namespace) -> int:
    """The most bytes that this process holds as it reads all the rows, trains on the first, and saves."""
    run_ours(path, args, batch_size=1, max_steps=1)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def run_ours(path: Path, args: argparse.Namespace, **settings: Any) -> list[dict[str, Any]]:
    """Trains in a folder beside the rows. Returns each step's metrics."""
    config = SFTConfig(
        model=MODEL,
        output_dir=str(path.parent / "run"),
        precision=args.precision,
        cpu_threads=args.threads,
        data={"path": str(path), "shuffle_dataset": False},
        **settings,
    )
    with redirect_stdout(sys.stderr):
        SupervisedTrainer(config, SFTObjective).train()
    return RunFolder(config.output_dir).read_metrics()


def train_ours(rows: list[dict[str, Any]], args: argparse.Namespace) -> Speed:
    with tempfile.TemporaryDirectory() as folder:
        steps = run_ours(write_rows(Path(folder), rows), args, batch_size=args.batch_size)
    seconds = sum(step["time/data"] + step["time/learn"] for step in steps)
    return Speed(steps[-1]["num_tokens"], seconds, steps[0]["loss"])


def train_trl(rows: list[dict[str, Any]], name: str, args: argparse.Namespace) -> Speed:
    """With as many updates as ours. TRL also trains the newline after each conversation, and counts it."""
    import trl  # only here, to keep it out of the process whose memory is measured

    from benchmarks.trl_side import StepClock

    def make_trainer(folder: str, inputs: int) -> Any:
        settings = TRL_SETTINGS[name]
        config = trl.SFTConfig(
            output_dir=folder,
            num_train_epochs=1,
            gradient_accumulation_steps=math.ceil(inputs / args.steps / settings["per_device_train_batch_size"]),
            train_sampling_strategy="sequential",
            assistant_only_loss=True,
            lr_scheduler_type="constant",
            use_cpu=True,
            bf16=args.precision == "bf16",
            model_init_kwargs={"dtype": "float32"},  # the master weights, as ours has them
            gradient_checkpointing=False,  # on by default, which costs TRL a second forward pass
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            **{"max_length": None} | settings,
        )
        return trl.SFTTrainer(MODEL, config, train_dataset=Dataset.from_list(rows))

    clock = StepClock()
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        trainer = make_trainer(folder, len(rows))
        if trainer.args.packing:  # which leaves fewer inputs for each update
            trainer = make_trainer(folder, len(trainer.train_dataset))
        trainer.add_callback(clock)
        trainer.train()
    steps = [log for log in trainer.state.log_history if "loss" in log]
    tokens = sum(len(row["input_ids"]) for row in trainer.train_dataset)
    return Speed(tokens, sum(clock.seconds), steps[0]["loss"])


def write_rows(folder: Path, rows: Iterable[dict[str, Any]]) -> Path:
    path = folder / "rows.jsonl"
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def report(label: str, speed: Speed) -> Speed:
    print(f"{label:20}{speed}", flush=True)
    return speed


if __name__ == "__main__":
    main()
