"""What each rank runs for `benchmarks.sharding`. It loads, resumes, saves and writes a model, and measures each.

It is started by its path, so that `grpo` may be that of an earlier checkout.
"""

import argparse
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from grpo import GRPOConfig, Learner, Sample
from grpo.learner.launch import Launch, join_ranks
from grpo.models.checkpoints import describe_model
from grpo.runtime import checkpoint


def resident(field: str) -> int:
    """`VmRSS`, or its peak `VmHWM`, in bytes. Pages of mapped files count."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


class Phases:
    """This rank's memory and time in each phase."""

    def __init__(self, launch: Launch) -> None:
        self.figures: dict[str, Any] = {"interpreter": resident("VmRSS")}
        self._ranks = launch.ranks

    @contextmanager
    def measured(self, name: str) -> Iterator[None]:
        self._ranks.all_gather(None)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = resident("VmRSS")
        began = time.perf_counter()
        yield
        self.figures[name] = {"before": before, "peak": resident("VmHWM"), "seconds": time.perf_counter() - began}


def step(learner: Learner) -> None:
    ids = torch.randint(256, (4, 8), generator=torch.Generator().manual_seed(learner.steps))
    samples = [Sample(row.tolist(), [False] + [True] * 7) for row in ids]
    learner.forward_backward(samples, lambda logprobs: -logprobs)
    learner.optim_step(1e-5)


def save_as_a_run_does(learner: Learner, folder: Path) -> float:
    """On rank 0. Returns the seconds until training could go on, but only once the checkpoint is whole."""
    began = time.perf_counter()
    assert learner.sharding.are_finite()
    state = {"model": describe_model(learner.model, learner.tokenizer), "learner": learner.state_dict()}
    if not hasattr(checkpoint, "start_checkpoint"):  # the baseline
        checkpoint.write_checkpoint(folder, state)
        return time.perf_counter() - began
    saving = checkpoint.start_checkpoint(folder, state, once_whole=lambda: None)
    stall = time.perf_counter() - began
    saving.result()
    return stall


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("output", type=Path)
    parser.add_argument("--resume", type=Path)
    args = parser.parse_args()
    config = GRPOConfig(precision="bf16")
    launch = join_ranks(config)
    phases = Phases(launch)

    with phases.measured("loading"):
        learner = Learner(args.model, config, max_length=64, launch=launch)
    if args.resume:
        with phases.measured("resuming"):
            learner.load(args.resume)
    with phases.measured("a step"):
        step(learner)
    with phases.measured("saving"):
        stall = launch.ranks.lead(lambda: save_as_a_run_does(learner, args.output / "checkpoint"))
    with phases.measured("final/"):
        learner.save_model(args.output / "final")

    figures = launch.ranks.all_gather(phases.figures)
    if not learner.rank:
        (args.output / "figures.json").write_text(json.dumps({"stall": stall, "ranks": figures}))


if __name__ == "__main__":
    main()
