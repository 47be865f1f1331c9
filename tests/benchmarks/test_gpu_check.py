import json
import sys
from importlib import metadata

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.limits import Machine, Work, needed_work
from grpo.runtime.run_folder import RunFolder
from tests.ranks.launching import run
from tests.runs import ROOT, train
from tests.tiny import make_model


def test_the_flops_counted_are_those_of_transformers_own_passes():
    """Its attention computes all 30 x 30 scores, of which 30 x 31 / 2 are needed."""
    model = make_model()
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(30)[None], logits_to_keep=11)
    counts = counter.get_flop_counts()
    rotary = sum(sum(ops.values()) for name, ops in counts.items() if name.endswith("rotary_emb"))
    masked = 2 * 4 * 4 * 8 * (30 * 29 // 2)
    response = list(range(20)), list(range(20, 31))
    work = needed_work(model.config, [response], 4)
    assert work["forward"].flops == counter.get_total_flops() - rotary - masked
    assert work["prefill"].flops + work["decode"].flops == work["forward"].flops
    assert needed_work(model.config, [response] * 2, 4)["prefill"] == work["prefill"]


def test_a_phase_is_bound_by_the_scarcer_of_compute_and_memory():
    assert [Machine(100, 10).bound(Work(300, size)) for size in (10, 50)] == [3, 5]


def test_a_checkout_trains_without_being_installed(tiny_model, tmp_path, monkeypatch):
    installed = metadata.version("grpo")
    find = metadata.distribution
    monkeypatch.setattr(metadata, "distribution", lambda name: find("not-installed" if name == "grpo" else name))
    train(tiny_model, tmp_path, max_steps=1)
    assert RunFolder(tmp_path).facts()["versions"]["grpo"] == installed


@pytest.mark.slow
def test_the_gpu_check_in_its_tiny_form(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--tiny", "--output", tmp_path / "results.json"]
    run([*command, "--stages", "grpo", "trl"] if torch.cuda.is_available() else command, ROOT)
    results = json.loads((tmp_path / "results.json").read_text())
    ours, peer = results["grpo"], results["trl"]
    assert 0 < results["model"]["bf16_errors"]["grpo"]["gradient"] < 0.05
    assert results["times_trl"]["local"] == pytest.approx(ours["tokens_per_second"] / peer["tokens_per_second"])
    assert all(
        ours["phases"][name]["seconds"] > 0 for name in ("prefill", "decode", "forward", "backward", "optimizer")
    )
    assert ours["training_mfu"] > 0
    if not torch.cuda.is_available():
        assert results["tests"] == {"skipped": "needs gpu"}
