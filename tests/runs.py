"""Helpers for tests that train."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

from grpo import GRPOConfig, GRPOTrainer
from grpo.runtime.config import merge

ROOT = Path(__file__).parent.parent
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # which a learner takes
ROWS = [{"prompt": f"Question {number}{'?' * number}", "answer": f"{number:03d}"} for number in range(7)]
SMALL = {
    "max_steps": 2,
    "precision": "fp32",
    "rollout": {"group_size": 4, "prompts_per_step": 2, "max_completion_length": 8},
    "optim": {"learning_rate": 1e-2},
    "scoring": {"workers": 0},
}


def low_ids(completion_ids, **_):
    return [-sum(ids) / len(ids) / 260 for ids in completion_ids]


def make_trainer(model, folder, rewards=low_ids, rows=ROWS, arguments=None, **settings):
    config = GRPOConfig(**merge(SMALL, {"output_dir": folder, **settings}))
    return GRPOTrainer(model, rewards, config, rows, **(arguments or {}))


def train(*args, **settings):
    trainer = make_trainer(*args, **settings)
    trainer.train()
    return trainer


def read_lines(*paths):
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def metrics(folder):
    return read_lines(folder / "metrics.jsonl")


def rollouts(folder):
    return read_lines(*sorted(folder.glob("rollouts/*.jsonl")))


def sequences_of(row):
    """The sequences of a row of `rollouts/`, each with its whole prompt and all of its images."""
    own = ("completion_ids", "logprobs", "versions", "loss_mask")
    sequences = [{name: row[name] for name in ("prompt_ids", *own)} | {"images": row.get("images", [])}]
    for branch in row.get("branches", []):
        parent = sequences[branch["parent"]]
        prompt_ids = (parent["prompt_ids"] + parent["completion_ids"])[: branch["shared"]] + branch["prompt_ids"]
        images = parent["images"][: branch.get("shared_images", 0)] + branch.get("images", [])
        sequences.append({"prompt_ids": prompt_ids, "images": images} | {name: branch[name] for name in own})
    return sequences


def assert_same_run(folder, other):
    """Bit for bit: the final weights, every response and every metric but the times."""
    weights, other_weights = (load_file(next(path.glob("final/*.safetensors"))) for path in (folder, other))
    assert weights.keys() == other_weights.keys()
    assert all(weight.equal(other_weights[name]) for name, weight in weights.items())
    assert rollouts(folder) == rollouts(other)
    untimed = [
        [{k: v for k, v in row.items() if "time" not in k and k != "tokens_per_second"} for row in metrics(path)]
        for path in (folder, other)
    ]
    assert untimed[0] == untimed[1]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def processes_in(folder):
    """Those that work in `folder`. A launched run is no descendant of its launcher."""
    return [one for one in psutil.process_iter(["cwd"]) if one.info["cwd"] == str(folder) and one.pid != os.getpid()]


def kill_ranks(folder):
    """SIGKILL for every process that runs the recipe, newest first, so that no rank hears of it in time to save."""
    for process in reversed(processes_in(folder)):
        with suppress(psutil.NoSuchProcess):
            if any(word.endswith("recipes/grpo.py") for word in process.cmdline()[:3]):
                process.kill()


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
