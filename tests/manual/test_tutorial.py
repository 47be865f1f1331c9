"""Follows the tutorial as a reader does: its own files and commands, on the real model."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from grpo.cli import sft, train_reward
from grpo.cli.train import read_config
from tests.manual.pages import PIPELINE, TUTORIAL, blocks_of
from tests.ranks.launching import run
from tests.runs import ROOT, metrics

# A sentence that ends with a file's name, and then the block to save under it.
FILE = re.compile(r"`([\w.]+)`:\n\n```\w+\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture
def folder(tmp_path):
    """A folder with the files that the reader is told to save."""
    for name, text in FILE.findall(TUTORIAL.read_text()):
        (tmp_path / name).write_text(text)
    return tmp_path


def typed(steps, folder):
    """What each block of commands prints."""
    activated = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    return [run(["bash", "-e", "-c", step], folder, env=activated) for step in steps]


def test_the_tutorials_config_is_valid(folder):
    assert read_config(["--config", str(folder / "orders.yaml")]).data.path == "orders.jsonl"


@pytest.mark.slow
def test_the_tutorial_ends_with_a_better_model(folder):
    _installation, *steps = blocks_of(TUTORIAL, "bash")
    printed = typed(steps, folder)

    first_rows, *_, answer = blocks_of(TUTORIAL, "text")
    assert printed[0] == first_rows
    assert printed[-1].endswith(answer)

    runs = folder / "runs"
    assert json.loads((runs / "orders-reward/results.json").read_text())["accuracy"] == 1
    assert metrics(runs / "orders")[-1]["eval/reward"] >= 0.9
    assert (runs / "orders/report.html").exists()
    least_gain, _ = json.loads((runs / "orders-eval/results.json").read_text())["difference"]["reward_interval"]
    assert least_gain > 0


def test_each_stage_of_the_pipeline_takes_the_model_of_the_one_before():
    recipes = ROOT / "recipes/support"
    warm_start = sft.read_config(["--config", str(recipes / "sft.yaml")])
    reward = train_reward.read_config(["--config", str(recipes / "reward.yaml")])
    policy = read_config(["--config", str(recipes / "grpo.yaml")])
    assert reward.model == policy.model == f"{warm_start.output_dir}/final"
    assert policy.rewards[0].classifier.model == f"{reward.output_dir}/final"


@pytest.mark.slow
def test_the_pipeline_ends_with_a_model_that_beats_its_base_and_its_warm_start(tmp_path):
    typed(blocks_of(PIPELINE, "bash"), tmp_path)
    results = {path.parent.name: json.loads(path.read_text()) for path in tmp_path.glob("runs/*/results.json")}
    assert results["support-reward-eval"]["accuracy"] >= 0.9
    for baseline in ("base", "sft"):
        least_gain, _ = results[f"support-vs-{baseline}"]["difference"]["reward_interval"]
        assert least_gain > 0
