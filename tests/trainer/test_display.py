"""What the console says of a run."""

import logging
import os
import re
import subprocess
import sys

from grpo import GRPOConfig
from grpo.cli.libraries import load_libraries
from grpo.trainer.grpo_display import GRPODisplay
from tests.runs import metrics, train


def step_line(capsys, earlier, row, **settings):
    GRPODisplay(earlier, row["step"] - 1, GRPOConfig(**settings)).show_step(row)
    return capsys.readouterr().out.splitlines()[0]


def test_the_step_line_has_each_reward(capsys):
    row = {"step": 1, "reward": 1.25, "rewards/tags/mean": 1.0, "rewards/a{0}/mean": 0.0004, "rewards/x/mean": None}
    row |= {"eval/reward": 0.5, "eval/rewards/tags/mean": 0.5, "eval/rewards/a{0}/mean": 0.0}
    assert step_line(capsys, [], row, max_steps=1) == (
        "step 1/1  reward 1.250 (tags 1.000, a{0} 0.0004, x missing)  held-out reward 0.500 (tags 0.500, a{0} 0.000)"
    )


def test_a_lone_reward_is_named_only_if_its_weight_hides_its_score(capsys):
    row = {"step": 1, "rewards/right/mean": 0.5}
    assert step_line(capsys, [], row | {"reward": 0.5}, max_steps=1) == "step 1/1  reward 0.500"
    assert step_line(capsys, [], row | {"reward": 0.0}, max_steps=1) == "step 1/1  reward 0.000 (right 0.500)"


def test_the_eta_counts_the_evaluations_that_are_left(capsys):
    """Seven steps of 2 s are left, and evaluations of a minute after steps 4, 8 and 10."""
    earlier = [{"step": 0, "eval/reward": 0.5, "time/evaluation": 60.0}]
    row = {"step": 3, "reward": 0.5, "step_time": 2.0}
    assert step_line(capsys, earlier, row, max_steps=10, eval_steps=4).endswith("ETA 0:03:14")
    assert step_line(capsys, earlier, row, max_steps=10).endswith("ETA 0:01:14")
    assert step_line(capsys, [], row, max_steps=10).endswith("ETA 0:00:14")


def test_the_summary_of_one_step_and_one_prompt(capsys):
    held_out = {"eval/reward": 0.5, "eval/completions/count": 1}
    GRPODisplay([{"step": 0, **held_out}, {"step": 1, "reward": 0.5, **held_out}], 1, GRPOConfig()).show_summary(1)
    summary = capsys.readouterr().out
    assert "(mean of 1 prompt, steps 0 and 1)" in summary and "training reward (mean of the one step)" in summary


def test_a_run_says_what_it_loads_and_times_its_evaluations(tiny_model, tmp_path, capsys):
    train(tiny_model, tmp_path, data={"eval_size": 2})
    start_up, _, rest = capsys.readouterr().out.partition("step 0/2")
    assert re.findall(r"^Loading the (\w+)", start_up, re.M) == ["rewards", "data", "tokenizer", "weights"]
    assert "Evaluating on 2 held-out prompts" in start_up and "mean of 2 prompts" in rest
    assert [row["step"] for row in metrics(tmp_path) if row.get("time/evaluation")] == [0, 2]


def test_a_command_drops_only_the_notices_that_tell_nothing(caplog):
    """Only some CPUs get bitsandbytes' own, so it is given here."""
    load_libraries()
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    logger.warning("Failed to load CPU gemm_4bit_forward from kernels-community: %s.", "untrusted")
    logger.warning("Something else is wrong.")
    assert caplog.messages == ["Something else is wrong."]


def test_a_command_drops_the_notice_that_deepspeed_gives_on_import():
    script = "from grpo.cli.libraries import load_libraries; load_libraries(); import deepspeed"
    without_gpus = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    printed = subprocess.check_output([sys.executable, "-c", script], env=without_gpus, text=True)
    assert "Setting accelerator" not in printed
