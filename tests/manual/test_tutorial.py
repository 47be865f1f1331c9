"""Follows the tutorial as a reader does: its own files and commands, on the real model."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from grpo.cli.train import read_config
from tests.manual.pages import TUTORIAL, blocks_of
from tests.ranks.launching import run
from tests.runs import metrics

# A sentence that ends with a file's name, and then the block to save under it.
FILE = re.compile(r"`([\w.]+)`:\n\n```\w+\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture
def folder(tmp_path):
    """A folder with the files that the reader is told to save."""
    for name, text in FILE.findall(TUTORIAL.read_text()):
        (tmp_path / name).write_text(text)
    return tmp_path


def test_the_tutorials_config_is_valid(folder):
    assert read_config(["--config", str(folder / "orders.yaml")]).data.path == "orders.jsonl"


@pytest.mark.slow
def test_the_tutorial_ends_with_a_better_model(folder):
    _installation, *steps = blocks_of(TUTORIAL, "bash")
    activated = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    printed = [run(["bash", "-e", "-c", step], folder, env=activated) for step in steps]

    first_rows, *_, answer = blocks_of(TUTORIAL, "text")
    assert printed[0] == first_rows
    assert printed[-1].endswith(answer)

    runs = folder / "runs"
    assert json.loads((runs / "orders-reward/results.json").read_text())["accuracy"] == 1
    assert metrics(runs / "orders")[-1]["eval/reward"] >= 0.9
    assert (runs / "orders/report.html").exists()
    least_gain, _ = json.loads((runs / "orders-eval/results.json").read_text())["difference"]["reward_interval"]
    assert least_gain > 0
