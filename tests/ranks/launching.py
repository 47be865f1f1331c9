"""Starts real ranks, as a user does."""

import json
import subprocess
import sys
from pathlib import Path

import yaml

from grpo.runtime.config import merge
from tests.runs import ROOT, ROWS, SMALL

ACCELERATE = Path(sys.executable).with_name("accelerate")
RECIPE = ROOT / "recipes/grpo.py"
# Each kind's launch file. Those meant for GPUs start ranks on a CPU too, where there is no GPU.
FILES = {
    "ddp": "cpu_ddp",
    "zero1": "zero1",
    "zero2": "cpu_zero2",
    "zero3": "cpu_zero3",
    "zero3_offload": "zero3_offload",
    "fsdp": "cpu_fsdp",
}
REWARD = """
def low_ids(completion_ids, **_):
    return [-sum(ids) / len(ids) / 260 for ids in completion_ids]
"""


def launcher(kind, ranks=2):
    return [ACCELERATE, "launch", "--config_file", ROOT / f"launch/{FILES[kind]}.yaml", f"--num_processes={ranks}"]


def make_project(folder, model, reward=REWARD, **settings):
    """A user's folder. Returns the arguments that train in it."""
    (folder / "reward.py").write_text(reward)
    (folder / "rows.json").write_text(json.dumps(ROWS))
    files = {"model": model, "rewards": ["reward.py:low_ids"], "data": {"path": "rows.json"}, "output_dir": "run"}
    (folder / "c.yaml").write_text(yaml.safe_dump(merge(SMALL, merge(files, settings))))
    return [RECIPE, "--config", "c.yaml"]


def run(command, folder, succeeds=True, **options):
    """Returns all that it printed."""
    result = subprocess.run(
        list(map(str, command)),
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
        **options,
    )
    assert (result.returncode == 0) == succeeds, result.stdout
    return result.stdout
