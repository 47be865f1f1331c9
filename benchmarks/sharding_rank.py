"""What each rank runs for `benchmarks.sharding`. It loads, resumes, saves and writes a model, and measures each."""

import argparse
import json
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.nn.functional import pad

from grpo import GRPOConfig, Learner, Sample
from grpo.learner.launch import Launch, join_ranks
from grpo.models.checkpoints import describe_model
from grpo.runtime.checkpoint import start_checkpoint
from grpo.runtime.files import flush_to_disk
from grpo.runtime.tensor_files import checksum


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
    saving = start_checkpoint(folder, state, once_whole=lambda: None)
    stall = time.perf_counter() - began
    saving.result()
    return stall


def gather_and_write(learner: Learner, launch: Launch, folder: Path) -> None:
    """The peer, as format 5 was saved: the ranks gather each tensor, and rank 0 writes, checksums and flushes them."""
    sharding = learner.sharding
    spans = launch.ranks.all_gather({name: len(sharding.span(name)) for name in sharding.trained})
    folder.mkdir(exist_ok=True)
    held: dict[str, torch.Tensor] = {}
    for number, name in enumerate(sharding.trained, 1):
        master, moments = sharding.saved(name)
        size = spans[0][name]
        for key, own in (("master", master), ("m", moments["exp_avg"]), ("v", moments["exp_avg_sq"])):
            whole = torch.empty(launch.ranks.count, size)
            dist.all_gather(list(whole), own if len(own) == size else pad(own, (0, size - len(own))))
            if not learner.rank:
                held[f"{name}/{key}"] = whole
        if held and (number == len(sharding.trained) or sum(tensor.nbytes for tensor in held.values()) > 2**30):
            save_file(held, folder / f"{number}.safetensors")
            held.clear()
    if not learner.rank:
        for path in folder.iterdir():
            checksum(path)
            flush_to_disk(path)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("output", type=Path)
    parser.add_argument("--resume", type=Path, help="without it, only write a checkpoint for the next launch")
    args = parser.parse_args()
    config = GRPOConfig(precision="bf16")
    launch = join_ranks(config)
    phases = Phases(launch)

    with phases.measured("loading"):
        learner = Learner(args.model, config, max_length=64, launch=launch)
    if not args.resume:
        learner.save(args.output / "checkpoint")
        return
    with phases.measured("resuming"):
        learner.load(args.resume)
    step(learner)
    with phases.measured("saving"):
        stall = launch.ranks.lead(lambda: save_as_a_run_does(learner, args.output / "checkpoint"))
    with phases.measured("final/"):
        learner.save_model(args.output / "final")
    with phases.measured("the peer"):
        gather_and_write(learner, launch, args.output / "peer")

    figures = launch.ranks.all_gather(phases.figures)
    if not learner.rank:
        for name in ("final", "peer"):
            shutil.rmtree(args.output / name)
        (args.output / "figures.json").write_text(json.dumps({"stall": stall, "ranks": figures}))


if __name__ == "__main__":
    main()
