"""Experts on real ranks, against one process."""

import json

import pytest
import torch

from tests import tiny
from tests.models.experts.on_ranks import CASES, take_step
from tests.ranks.launching import ACCELERATE, launcher, run
from tests.ranks.test_gradients import TIGHT
from tests.runs import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "zero3", "fsdp"])
def test_ranks_give_the_gradient_and_the_load_of_one_process(layout, tmp_path):
    start = launcher(layout)
    if layout == "zero3":
        settings = tmp_path / "ds.json"
        zero = {"stage": 3, **{f"stage3_{key}": value for key, value in TIGHT.items()}}
        settings.write_text(json.dumps({"zero_optimization": zero}))
        start = [ACCELERATE, "launch", "--use_deepspeed", f"--deepspeed_config_file={settings}", "--num_processes=2"]
        start += ["--main_process_port=0"]
    run([*start, "-m", "tests.models.experts.on_ranks", tmp_path], ROOT)
    for case in CASES:
        found = torch.load(tmp_path / f"{case}.pt")
        expected, _ = take_step(case, tmp_path / "alone")
        tolerance = 0.1 if case == "bf16" else 1e-4
        assert tiny.relative_error(found["momentum"], expected["momentum"]) < tolerance, case
        assert tiny.relative_error(found["after"], expected["after"]) < tolerance, case
        assert found["metrics"] == pytest.approx(expected["metrics"], rel=tolerance), case
        assert "experts/routing_mismatch" in found["metrics"]
