"""The commands that users type, as real processes."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml
from transformers import AutoModelForCausalLM

from grpo.evaluation.diagnoses import diagnose_whole_run
from grpo.runtime.run_folder import RunFolder
from tests.runs import ROOT, ROWS, SMALL, assert_same_run, is_alive, metrics, processes_in, wait_for

BIN = Path(sys.executable).parent
LAUNCH = [BIN / "accelerate", "launch", "--num_processes=1", ROOT / "recipes/grpo.py"]
TRAIN = [BIN / "grpo", "train"]
# Stalls at step 4 while a file says so, which gives the test a known moment to send its signal at.
REWARD = """
import pathlib
def low_ids(completion_ids, trainer_state, **_):
    if trainer_state.global_step == 3 and pathlib.Path("stall").exists():
        pathlib.Path("stalled").touch()
        9**9**9**9
    return [-sum(ids) / len(ids) for ids in completion_ids]
"""


def run(command, *flags, **options):
    subprocess.run([*command, *map(str, flags)], check=True, **options)


@pytest.fixture(scope="module", autouse=True)
def default_threads():
    """As in a user's shell, so that a launched run and a plain one have the same threads, and the same bits."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("OMP_NUM_THREADS", raising=False)
        yield


@pytest.fixture(scope="module")
def project(tiny_model, tmp_path_factory):
    """A user's folder, with an unbroken run in it."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "reward.py").write_text(REWARD)
    (folder / "rows.json").write_text(json.dumps(ROWS))
    settings = {"model": tiny_model, "max_steps": 5, "save_steps": 2, "rewards": ["reward.py:low_ids"], "scoring": {}}
    (folder / "c.yaml").write_text(yaml.safe_dump({**SMALL, **settings, "data": {"path": "rows.json", "eval_size": 2}}))
    run(LAUNCH, "--config", "c.yaml", "--output_dir", "whole", cwd=folder)
    return folder


@pytest.mark.parametrize(
    ("command", "number", "status", "saved"),
    [
        (LAUNCH, signal.SIGINT, 130, [2, 3]),
        pytest.param(TRAIN, signal.SIGTERM, 143, [2, 3], marks=pytest.mark.slow),
        (TRAIN, signal.SIGKILL, -9, [2]),
        pytest.param(LAUNCH, signal.SIGKILL, -9, [2, 3], marks=pytest.mark.slow),
    ],
    ids=["ctrl-c", "sigterm", "sigkill", "sigkill of the launcher"],
)
def test_after_a_signal_no_child_remains_and_a_resume_equals_an_unbroken_run(project, command, number, status, saved):
    folder = project / f"{command[0].name}-{number.name}"
    flags = ["--config", "whole/config.yaml", "--output_dir", folder]
    (project / "stall").touch()
    (project / "stalled").unlink(missing_ok=True)
    with subprocess.Popen(
        [*command, *flags],
        cwd=project,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),  # a background job ignores it
    ) as process:
        try:
            wait_for((project / "stalled").exists)
            children = [child.pid for child in processes_in(project)]
            (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
            assert process.wait(60) == status
        finally:
            process.kill()
            (project / "stall").unlink()
    assert len(children) >= 2
    wait_for(lambda: not any(map(is_alive, children)), seconds=20)
    assert RunFolder(folder).checkpoints.steps() == saved
    run(command, *flags, "--resume", "true", cwd=project)
    assert_same_run(project / "whole", folder)


def test_the_launchers_one_thread_is_not_kept_on_a_cpu(project):
    facts = RunFolder(project / "whole").facts()
    assert facts["device"] != "cpu" or facts["cpu_threads"] > 1 or psutil.cpu_count(logical=False) == 1


def test_the_recipe_does_not_hide_the_package_from_its_own_folder():
    result = subprocess.run(
        [sys.executable, "grpo.py", "--seed", "x"], cwd=ROOT / "recipes", capture_output=True, text=True
    )
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)


@pytest.mark.slow
def test_the_quickstart_starts_on_the_real_model(tmp_path):
    run(LAUNCH, "--output_dir", tmp_path, "--max_steps", 1, "--data.eval_size", 8, "--precision", "fp32")
    assert RunFolder(tmp_path).facts()["fast_path"]
    assert metrics(tmp_path)[1]["sampling/logprob_gap"] < 1e-4


@pytest.mark.slow
def test_the_quickstart_learns(tmp_path):
    run(LAUNCH, cwd=tmp_path)
    before, *_, after = metrics(tmp_path / "runs/quickstart")
    assert after["eval/reward"] >= before["eval/reward"] + 0.3
    config = yaml.safe_load((tmp_path / "runs/quickstart/config.yaml").read_text())
    assert diagnose_whole_run(metrics(tmp_path / "runs/quickstart"), config) == []
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "runs/quickstart/final").config.model_type == "llama"


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 8])
def test_the_gsm8k_recipe_trains_and_resumes(gsm8k, tmp_path, rank):
    """The length penalty ensures a gradient in two short steps, in which this model may solve nothing."""
    flags = [
        "--config",
        ROOT / "recipes/gsm8k_cpu.yaml",
        "--output_dir",
        tmp_path,
        "--lora.rank",
        rank,
        "--resume",
        "true",
    ]
    flags += ["--data.path", gsm8k / "train.jsonl", "--data.eval_path", gsm8k / "test.jsonl", "--data.eval_size", 4]
    flags += ["--rewards", "grpo.rewards:math_answer", "--rewards", "grpo.rewards:length_penalty"]
    for steps in (1, 2):
        run(LAUNCH, *flags, "--rollout.prompts_per_step", 1, "--max_steps", steps)
    _, *steps = metrics(tmp_path)
    assert [(row["step"], row["groups/trained"]) for row in steps] == [(1, 1), (2, 2)]
    assert all(row["grad_norm"] > 0 and row["sampling/logprob_gap"] < 0.05 for row in steps)
    assert (tmp_path / "final/adapter_config.json").exists() == bool(rank)
