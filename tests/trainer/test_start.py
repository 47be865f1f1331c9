"""What a run finds out and says before its first step, and the permissions of what it writes."""

import os
import shutil
import stat

import pytest
import torch

from grpo.runtime.disk import checkpoints_added
from grpo.runtime.run_folder import RunFolder
from tests.runs import make_trainer, train


def free_space(monkeypatch, size):
    usage = shutil.disk_usage("/")._replace(free=size)
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage)


def test_checkpoints_that_will_not_fit_are_refused_before_the_first_step(tiny_model, tmp_path, monkeypatch):
    trainer = make_trainer(tiny_model, tmp_path, max_steps=3, save_steps=1)
    weights = sum(weight.numel() for weight in trainer.model.parameters())
    free_space(monkeypatch, weights * (3 * 12 + 4) - 1)
    with pytest.raises(ValueError, match=r"for final/ and 3 checkpoints .* Set a lower save_total_limit"):
        trainer.train()
    assert trainer.state.global_step == 0

    trainer.args.save_total_limit = 1
    trainer.train()
    trainer.args.max_steps = 5
    free_space(monkeypatch, weights * (12 + 4))  # the checkpoint that is there makes room in its turn
    assert trainer.train().global_step == 5


@pytest.mark.parametrize(
    ("saves", "limit", "held", "added"), [(9, None, 4, 9), (9, 2, 0, 3), (2, 5, 0, 2), (9, 2, 2, 1), (9, 2, 7, 1)]
)
def test_the_fullest_moment_counts_what_is_pruned(saves, limit, held, added):
    assert checkpoints_added(saves, limit, held) == added


@pytest.mark.parametrize(
    ("launched", "asked", "dtype"),
    [("fp16", "auto", torch.float16), ("bf16", "auto", torch.bfloat16), ("bf16", "fp32", torch.float32)],
)
def test_auto_precision_follows_the_launcher_and_another_says_so(
    tiny_model, tmp_path, monkeypatch, capsys, launched, asked, dtype
):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", launched)
    monkeypatch.setattr("grpo.learner.launch.best_precision", lambda _: "fp32")
    trainer = make_trainer(tiny_model, tmp_path, precision=asked)
    assert trainer.model.model.layers[0].mlp.up_proj.weight.dtype == dtype
    assert ("mixed_precision = bf16 has no effect: precision is fp32" in capsys.readouterr().out) == (asked == "fp32")


def test_settings_that_cannot_apply_are_named_and_the_threads_shown(tiny_model, tmp_path, capsys):
    make_trainer(tiny_model, tmp_path)
    printed = capsys.readouterr().out
    assert "no effect" not in printed
    assert torch.cuda.is_available() or f"cpu with {torch.get_num_threads()} thread" in printed

    make_trainer(tiny_model, tmp_path, rollout={"engine": "local", "max_staleness": 2, "vllm": {"servers": 2}})
    printed = capsys.readouterr().out
    assert "rollout.max_staleness = 2 has no effect" in printed
    assert "rollout.vllm have no effect" in printed


@pytest.mark.parametrize(("umask", "mode", "rank"), [(0o022, 0o644, 0), (0o007, 0o660, 2), (0o077, 0o600, 0)])
def test_every_file_follows_the_umask(tiny_model, tmp_path, umask, mode, rank):
    before = os.umask(umask)
    try:
        train(tiny_model, tmp_path / "run", max_steps=1, lora={"rank": rank}).save_model(tmp_path / "saved")
    finally:
        os.umask(before)
    assert RunFolder(tmp_path / "run").checkpoints.steps() == [1]
    files = [path for path in tmp_path.rglob("*") if path.is_file() and path.name != ".lock"]
    assert sum(path.suffix == ".safetensors" for path in files) == 4
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {mode}
