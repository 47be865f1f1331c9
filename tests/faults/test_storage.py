"""Faults of the disk, in one process: no room, and files that are no longer as they were written."""

import errno
import resource
import shutil
from contextlib import contextmanager

import pytest
import torch
from transformers import TrainerCallback

from grpo.cli import main
from grpo.control import OffPolicyRunner
from grpo.runtime import checkpoint
from grpo.runtime.checkpoint import Checkpoints
from grpo.runtime.errors import DiskFull, UserError
from grpo.runtime.files import needing_room
from grpo.runtime.run_folder import RunFolder
from tests.control.envs import SMALL, Clock
from tests.evaluation.commands import command, error, write_rows
from tests.faults.processes import limit_files
from tests.runs import assert_same_run, make_trainer, metrics, read_lines, train

FILES = ["tensors.safetensors", "state.json", "checksums.json"]


@contextmanager
def limit_lifted_after():
    """A test that prints meanwhile takes `capsys`, since pytest's own capture is a file."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    try:
        yield
    finally:
        limit_files(before)


@pytest.fixture
def checkpoints(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    for step in (1, 2):
        checkpoints.save(step, {"w": torch.full([2], step), "drawn": step})
    return checkpoints


@pytest.mark.parametrize("name", FILES)
def test_no_flipped_bit_and_no_cut_in_a_checkpoint_goes_unseen(checkpoints, name):
    path = checkpoints.path(2) / name
    whole = path.read_bytes()
    for place, byte in enumerate(whole):
        for damaged in (whole[:place], whole[:place] + bytes([byte ^ 1 << place % 8]) + whole[place + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(UserError, match="step-2 is damaged"):
                checkpoints.load(2)


@pytest.mark.parametrize("name", FILES[:2])
def test_a_damaged_checkpoint_never_counts_among_those_to_keep(checkpoints, name, capsys):
    for _ in range(2):
        (checkpoints.path(2) / name).unlink()
        found = checkpoints.newest_whole()
        assert (found.step, found.state["w"].tolist()) == (1, [1, 1])
        assert name in capsys.readouterr().out
        checkpoints.go_on_from(1)
        checkpoints.save(2, {"w": torch.zeros(2)}, keep=2)
    names = sorted(path.name for path in checkpoints.root.iterdir())
    assert names == ["damaged-step-2", "damaged-step-2-1", "step-1", "step-2"]


def test_with_no_whole_checkpoint_nothing_is_moved_or_started_again(checkpoints):
    for step in (1, 2):
        (checkpoints.path(step) / "state.json").write_text("")
    with pytest.raises(UserError, match=r"step-2 is damaged.*step-1 is damaged.*No checkpoint is whole"):
        checkpoints.newest_whole()
    assert checkpoints.steps() == [1, 2]


def test_a_checkpoint_from_a_later_grpo_is_not_taken_for_a_damaged_one(checkpoints, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(checkpoint, "FORMAT_VERSION", 99)
        checkpoints.save(3, {})
    with pytest.raises(UserError, match="Upgrade grpo"):
        checkpoints.newest_whole()


def test_writing_a_checkpoint_replaces_a_checkpoint_and_nothing_else(tmp_path):
    for number in (1, 2):
        checkpoint.write_checkpoint(tmp_path, {"w": torch.tensor(number)})
    (tmp_path / "notes.txt").write_text("mine")
    for path in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(UserError, match="something other than a checkpoint"):
            checkpoint.write_checkpoint(path, {})
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert checkpoint.read_checkpoint(tmp_path) == {"w": 2}


def test_a_resume_reads_its_checkpoint_once_unless_a_newer_has_come(tiny_model, tmp_path, monkeypatch):
    train(tiny_model, tmp_path, max_steps=1)
    read, real = [], checkpoint.read_checkpoint
    monkeypatch.setattr(checkpoint, "read_checkpoint", lambda path, *rest: read.append(path.name) or real(path, *rest))
    waiting = make_trainer(tiny_model, tmp_path, resume=True, max_steps=3)
    train(tiny_model, tmp_path, resume=True, max_steps=2)
    waiting.train()
    assert read == ["step-1", "step-1", "step-2"]


def test_a_damaged_line_of_a_log_is_named_and_the_rest_kept(tmp_path, capsys):
    (tmp_path / "metrics.jsonl").write_bytes(b'{"step": 1}\n\0\0\0\0p": 2}\n{"step": 3}\n')
    assert RunFolder(tmp_path).rewind(3) == [{"step": 1}, {"step": 3}]
    assert "metrics.jsonl, line 2 is damaged" in capsys.readouterr().out


def test_a_device_with_no_space_is_named_and_is_still_an_os_error(tmp_path):
    with pytest.raises(OSError, match="No room to write there: No space left") as raised, needing_room("there"):
        torch.save(torch.ones(10_000), open("/dev/full", "wb", buffering=0))  # noqa: PTH123, SIM115
    assert raised.value.errno == errno.ENOSPC
    with pytest.raises(FileNotFoundError), needing_room(tmp_path):
        (tmp_path / "absent/file").write_text("")


def test_no_checkpoint_gets_ahead_of_the_logs(tmp_path):
    folder = RunFolder(tmp_path)
    folder.append_metrics({"step": 1})
    with limit_lifted_after():
        limit_files(1000)
        with pytest.raises(DiskFull):
            folder.append_metrics({"step": 2, "long": "x" * 1000})
        with pytest.raises(DiskFull):
            folder.checkpoints.save(2, {})  # which would fit
    assert metrics(tmp_path) == [{"step": 1}]
    folder.checkpoints.save(2, {})
    assert [row["step"] for row in metrics(tmp_path)] == [1, 2]


def test_in_python_a_trainer_goes_on_from_memory_once_there_is_room(tiny_model, tmp_path, capsys):
    class Fill(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 1:
                limit_files(100)

    trainer = make_trainer(tiny_model, tmp_path / "cut", arguments={"callbacks": [Fill()]}, max_steps=3)
    with limit_lifted_after(), pytest.raises(DiskFull, match="No room"):
        trainer.train()
    assert (trainer.state.global_step, RunFolder(tmp_path / "cut").checkpoints.steps()) == (2, [])
    trainer.train()
    train(tiny_model, tmp_path / "whole", max_steps=3)
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


def make_runner(folder):
    settings = {"algorithm": SMALL, "logger": None, "log_interval": 1, "save_total_limit": 1}
    return OffPolicyRunner(Clock(), settings, folder)


@pytest.mark.parametrize(("size", "name"), [(10, "metrics.jsonl"), (5000, "model_2.pt")])
def test_the_runner_keeps_its_last_file_on_a_full_disk_and_goes_on(tmp_path, size, name, capsys):
    runner = make_runner(tmp_path)
    runner.learn(1)
    with limit_lifted_after(), pytest.raises(DiskFull, match=name):
        limit_files(size)
        runner.learn(1)
    assert make_runner(None).load(tmp_path / "model_1.pt")["iter"] == 1
    shutil.copy(tmp_path / "model_1.pt", tmp_path / ".model_9.pt.partial")  # as a kill leaves it
    runner.learn(1)
    assert [row["iteration"] for row in metrics(tmp_path)] == [1, 2, 3]
    assert [path.name for path in tmp_path.glob("*model*")] == ["model_3.pt"]


def test_the_runner_refuses_a_file_with_a_flipped_bit(tmp_path):
    runner = make_runner(None)
    runner.save(path := tmp_path / "model.pt")
    weight = max(runner.alg.state_dict()["networks"].values(), key=lambda one: one.abs().sum())
    content = bytearray(path.read_bytes())
    content[content.index(weight.numpy().tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(UserError, match="is damaged"):
        runner.load(path)


def test_an_evaluation_goes_on_after_a_full_disk_and_has_one_writer(tmp_path, capsys):
    rows = [{"prompt": "?" * 500, "chosen": f"{number + 1}", "rejected": "0"} for number in range(20)]
    settings = {"data": {"path": write_rows(tmp_path / "p.jsonl", rows)}}
    settings["rewards"] = ["tests.evaluation.functions:stated"]
    words = command("eval-reward", folder := tmp_path / "out", **settings)
    with limit_lifted_after():
        limit_files(5000)
        assert main(words) == 1
    assert "No room to write" in capsys.readouterr().err
    with RunFolder(folder).locked():
        assert "Another process" in error(capsys, "eval-reward", folder, **settings)
    assert main(words) == 0
    assert "Keeping the" in capsys.readouterr().out
    assert [row["scores"][0] for row in read_lines(folder / "scores.jsonl")] == list(range(1, 21))


def test_a_checkpoint_from_before_the_first_release_is_refused(checkpoints, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(checkpoint, "FORMAT_VERSION", 1)
        checkpoints.save(3, {})
    with pytest.raises(UserError, match="step-3 has format 1"):
        checkpoints.newest_whole()
