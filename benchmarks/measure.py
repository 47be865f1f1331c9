"""Runs one trainer in a fresh process, so that it has the machine and its peak memory to itself."""

import os
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from multiprocessing import get_context
from threading import Event, Thread
from typing import Any

import psutil

from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Result:
    steps: list[dict[str, Any]]
    responses_per_step: int
    peak_gb: float
    callback: Any  # the workload's, with what it saw

    @property
    def seconds_per_step(self) -> float:
        return sum(step["step_time"] for step in self.steps) / len(self.steps)

    @property
    def tokens_per_second(self) -> float:
        tokens = sum(step["completions/mean_length"] for step in self.steps) * self.responses_per_step
        return tokens / sum(step["step_time"] for step in self.steps)

    def __str__(self) -> str:
        return f"{self.tokens_per_second:7.1f} tokens/s {self.seconds_per_step:7.1f} s/step {self.peak_gb:5.2f} GB"


def measure(side: str, workload: Workload, prepare: Callable[[], Any] | None = None, **settings: Any) -> Result:
    """`side` is `grpo` or `trl`. It runs on the CPU, after `prepare`, and its own output goes to standard error."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with ProcessPoolExecutor(1, mp_context=get_context("spawn"), initializer=prepare) as pool:
        return pool.submit(measure_here, side, workload, **settings).result()


def measure_here(side: str, workload: Workload, **settings: Any) -> Result:
    os.dup2(2, 1)
    finished, children = Event(), [0]

    def watch_children() -> None:
        while not finished.wait(1):
            with suppress(psutil.Error):
                children.append(sum(child.memory_info().rss for child in psutil.Process().children(recursive=True)))

    Thread(target=watch_children, daemon=True).start()
    steps = import_module(f"benchmarks.{side}_side").train(workload, **settings)
    finished.set()
    own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak_gb = (own + max(children)) / 1e9
    return Result(steps, workload.group_size * workload.prompts_per_step, peak_gb, workload.callback)
