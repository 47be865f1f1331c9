"""A checkpoint is written while training goes on, in one process, on a disk that is slow or fails."""

import errno
import json
import signal
import threading

import psutil
import pytest
import torch
from safetensors.torch import load_file
from transformers import TrainerCallback

from grpo.runtime import parts
from grpo.runtime.errors import DiskFull, UserError
from grpo.runtime.run_folder import RunFolder
from tests.runs import assert_same_run, make_trainer, metrics, train, wait_for

EVERY_STEP = {"max_steps": 3, "save_steps": 1}


class SlowDisk(TrainerCallback):
    """Holds the write of step 1's parts until step 2 has changed the weights, and then calls `then`."""

    def __init__(self, monkeypatch, folder, then=lambda: None):
        self.whole_at_step_2 = None
        self._checkpoints = RunFolder(folder).checkpoints
        self._released = threading.Event()
        write = parts.write_tensors

        def held(path, *rest):
            if path.parent.name == ".step-1.partial":
                assert self._released.wait(60), "training waited for the write"
                then()
            write(path, *rest)

        monkeypatch.setattr(parts, "write_tensors", held)

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 2:
            self.whole_at_step_2 = self._checkpoints.steps()
            self._released.set()


def learner_state(folder, step):
    state = RunFolder(folder).checkpoints.load(step)["learner"]
    return dict(state["weights"]), {name: dict(moments) for name, moments in state["optimizer"].items()}


def assert_same_checkpoint(folder, other, step):
    torch.testing.assert_close(learner_state(folder, step), learner_state(other, step), rtol=0, atol=0)
    first, second = (RunFolder(path).checkpoints.load(step)["scheduler"] for path in (folder, other))
    assert json.dumps(first, default=str) == json.dumps(second, default=str)


class SaveFirst(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_save = state.global_step == 1


def no_room():
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_training_goes_on_and_the_checkpoint_is_of_the_step_that_began_it(tiny_model, tmp_path, monkeypatch, precision):
    train(tiny_model, tmp_path / "stopped", max_steps=1, precision=precision)
    disk = SlowDisk(monkeypatch, tmp_path / "run")
    settings = {"precision": precision, "save_total_limit": None, **EVERY_STEP}
    train(tiny_model, tmp_path / "run", arguments={"callbacks": [disk]}, **settings)
    assert disk.whole_at_step_2 == []
    assert_same_checkpoint(tmp_path / "run", tmp_path / "stopped", 1)


def test_where_a_copy_would_not_fit_training_waits_and_says_so_once(tiny_model, tmp_path, monkeypatch, capsys):
    train(tiny_model, tmp_path / "stopped", max_steps=1)
    monkeypatch.setattr(parts, "available_host_bytes", lambda: 1000)
    monkeypatch.setattr(parts, "empty_on_host", lambda *_: pytest.fail("a copy was staged"))
    write = parts.write_tensors
    steps_logged = []
    monkeypatch.setattr(
        parts,
        "write_tensors",
        lambda *all_: (
            threading.Event().wait(0.3) or write(*all_) or steps_logged.append(len(metrics(tmp_path / "run")))
        ),
    )
    train(tiny_model, tmp_path / "run", save_total_limit=None, **EVERY_STEP)
    assert steps_logged == [1, 2, 3]
    assert capsys.readouterr().out.count("Training waits while a checkpoint is written") == 1
    assert_same_checkpoint(tmp_path / "run", tmp_path / "stopped", 1)


def test_a_write_that_fails_stops_the_run_which_saves_if_it_then_can(tiny_model, tmp_path, monkeypatch):
    disk = SlowDisk(monkeypatch, tmp_path / "cut", then=no_room)
    trainer = make_trainer(tiny_model, tmp_path / "cut", arguments={"callbacks": [disk]}, **EVERY_STEP)
    with pytest.raises(DiskFull, match=r"No room to write .*checkpoints/step-1"):
        trainer.train()
    assert [path.name for path in (tmp_path / "cut/checkpoints").iterdir()] == ["step-2"]
    trainer.train()
    train(tiny_model, tmp_path / "whole", max_steps=3)
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


def test_the_last_step_is_saved_though_an_earlier_write_fails_after_it(tiny_model, tmp_path, monkeypatch):
    is_over = threading.Event()

    class Notes(TrainerCallback):
        def on_log(self, args, state, control, **_):
            if state.global_step == 2:
                is_over.set()

    disk = SlowDisk(monkeypatch, tmp_path, then=lambda: is_over.wait(60) and no_room())
    with pytest.raises(DiskFull):
        train(tiny_model, tmp_path, arguments={"callbacks": [disk, SaveFirst(), Notes()]}, max_steps=2)
    assert RunFolder(tmp_path).checkpoints.steps() == [2]


def test_a_run_lets_go_of_the_checkpoint_that_it_resumed_from(tiny_model, tmp_path):
    """A file that is mapped keeps its room on the disk once it is pruned, and on NFS its folder cannot be deleted."""
    mapped = []

    class Notes(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            mapped.append([one.path for one in psutil.Process().memory_maps() if str(tmp_path) in one.path])

    train(tiny_model, tmp_path, max_steps=1)
    train(tiny_model, tmp_path, arguments={"callbacks": [Notes()]}, resume=True, max_steps=2)
    assert mapped == [[]]


def test_an_old_checkpoint_outlives_every_save_that_fails(tiny_model, tmp_path, monkeypatch):
    train(tiny_model, tmp_path, max_steps=1)
    monkeypatch.setattr(parts, "write_tensors", lambda *_: no_room())
    with pytest.raises(DiskFull):
        train(tiny_model, tmp_path, resume=True, max_steps=9, save_steps=2, save_total_limit=1)
    assert metrics(tmp_path)[-1]["step"] <= 4
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-1"]


@pytest.mark.parametrize("fails", [False, True])
def test_a_signal_waits_for_the_write_and_its_failure_is_said(tiny_model, tmp_path, monkeypatch, capsys, fails):
    printed = []

    def until_the_run_waits():
        wait_for(lambda: printed.append(capsys.readouterr().out) or "Stopping: finishing" in "".join(printed))
        if fails:
            no_room()

    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2:
                signal.raise_signal(signal.SIGTERM)

    callbacks = [SlowDisk(monkeypatch, tmp_path, then=until_the_run_waits), SaveFirst(), Stop()]
    with pytest.raises(KeyboardInterrupt):
        train(tiny_model, tmp_path, arguments={"callbacks": callbacks}, max_steps=9, save_total_limit=None)
    assert RunFolder(tmp_path).checkpoints.steps() == ([2] if fails else [1, 2])
    assert ("The last save failed. DiskFull" in capsys.readouterr().out) == fails


def test_a_callback_finds_the_checkpoint_of_its_step_whole(tiny_model, tmp_path):
    found = []

    class Reads(TrainerCallback):
        def on_save(self, args, state, control, **_):
            found.append((state.global_step, RunFolder(tmp_path).checkpoints.newest_whole().step))

    train(tiny_model, tmp_path, arguments={"callbacks": [Reads()]}, **EVERY_STEP)
    assert found == [(1, 1), (2, 2), (3, 3)]


@pytest.mark.parametrize("damage", ["flipped", "deleted", "unlisted"])
def test_damage_to_a_ranks_part_is_seen(tiny_model, tmp_path, damage):
    train(tiny_model, tmp_path, max_steps=1)
    folder = tmp_path / "checkpoints/step-1"
    part = folder / "part-0-0.safetensors"
    if damage == "flipped":
        content = part.read_bytes()
        part.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    elif damage == "deleted":
        part.unlink()
    else:
        (folder / "checksums.json").unlink()
        document = json.loads((folder / "state.json").read_text())
        next(iter(document["parts"].values()))["shape"][0] += 1
        (folder / "state.json").write_text(json.dumps(document))
    with pytest.raises(UserError, match="step-1 is damaged"):
        RunFolder(tmp_path).checkpoints.load(1)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("optimizer", ["adamw", "adamw_8bit"])
def test_on_cuda_a_background_save_holds_its_own_step_and_resumes(tiny_model, tmp_path, monkeypatch, optimizer):
    assert_background_save_resumes(tiny_model, tmp_path, monkeypatch, optimizer, "cuda")


@pytest.mark.skipif(torch.cuda.is_available(), reason="the test above covers a machine with a GPU")
def test_a_background_save_of_8_bit_adam_resumes(tiny_model, tmp_path, monkeypatch):
    assert_background_save_resumes(tiny_model, tmp_path, monkeypatch, "adamw_8bit", "cpu")


def assert_background_save_resumes(model, folder, monkeypatch, optimizer, device):
    """Against what the optimizer held in memory, since a GPU's sums vary from run to run."""
    held = {}

    class Notes(TrainerCallback):
        def __init__(self, key):
            self.key = key

        def on_step_begin(self, args, state, control, optimizer, **_):
            if state.global_step == 1:
                masters = [master for group in optimizer.param_groups for master in group["params"]]
                assert {master.device.type for master in masters} == {device}
                held[self.key] = [
                    {key: torch.as_tensor(value).detach().to("cpu", copy=True) for key, value in values.items()}
                    for values in ({"master": master, **optimizer.state[master]} for master in masters)
                ]

    settings = {"precision": "bf16", "optim": {"optimizer": optimizer}, "rollout": {"engine": "local"}, **EVERY_STEP}
    disk = SlowDisk(monkeypatch, folder / "run")
    train(model, folder / "run", arguments={"callbacks": [disk, Notes("saved")]}, save_total_limit=None, **settings)
    assert disk.whole_at_step_2 == []
    resumed = make_trainer(model, folder / "resumed", arguments={"callbacks": [Notes("resumed")]}, **settings)
    resumed.train(folder / "run/checkpoints/step-1")
    torch.testing.assert_close(held["resumed"], held["saved"], rtol=0, atol=0)
    final = load_file(folder / "resumed/final/model.safetensors")
    torch.testing.assert_close(final, dict(resumed.model.named_parameters()), rtol=0, atol=0, check_device=False)
