"""A run keeps one copy of its replay buffer on disk, however many checkpoints it keeps."""

import shutil

import pytest
import torch

from grpo.control import model_files
from grpo.runtime import files
from grpo.runtime.checkpoint import Checkpoints
from grpo.runtime.errors import UserError
from tests.control.envs import SMALL, Clock, assert_same_state, replay_rows
from tests.control.test_command import sac, saved
from tests.control.test_runner import make
from tests.runs import metrics

NO_UPDATES = {"learning_starts": 10**6}


def size_of(paths):
    return sum(path.stat().st_size for path in paths if path.is_file())


def rows_held(runner):
    return replay_rows(runner.alg.state_dict())


def test_the_folder_holds_the_buffer_once_and_every_file_gives_its_own_policy(tmp_path):
    runner = make(Clock(1000), tmp_path, NO_UPDATES)
    obs = torch.tensor([[0.0], [1], [2]])
    actions = []
    for _ in range(4):
        runner.learn(10)
        actions.append(runner.get_inference_policy()(obs))
    buffer_bytes = 40 * 1000 * 5 * 4  # five numbers a transition
    assert buffer_bytes < size_of(tmp_path.iterdir()) < 1.2 * buffer_bytes

    (tmp_path / "replay_buffer.pt").write_text("Playing does not read this.")
    player = make(Clock(3))
    for iteration, expected in zip((10, 20, 30, 40), actions, strict=True):
        player.load(tmp_path / f"model_{iteration}.pt")
        assert_same_state(player.get_inference_policy()(obs), expected)
    with pytest.raises(UserError, match=r"Cannot read .*replay_buffer.pt.*delete that file"):
        player.learn(1)


@pytest.mark.parametrize("folder", [None, "run", "other"])
def test_an_older_file_goes_on_with_the_newest_buffer(folder, tmp_path, capsys):
    first = make(Clock(), tmp_path / "run", save_interval=6)
    first.learn(9)
    resumed = make(Clock(), folder and tmp_path / folder)
    resumed.load(tmp_path / "run/model_6.pt")
    resumed.learn(1)
    assert "model_6.pt goes on with its run's newest replay buffer, of iteration 9" in capsys.readouterr().out
    assert resumed.current_learning_iteration == 7
    assert rows_held(resumed)[:-2] == rows_held(first)


@pytest.mark.parametrize("beside_it", ["nothing", "another run's buffer"])
def test_a_file_without_its_buffer_refills_one_before_it_updates(beside_it, tmp_path, capsys):
    make(Clock(), tmp_path / "run").learn(9)
    if beside_it != "nothing":
        make(Clock(), tmp_path).learn(5)
    shutil.copy(tmp_path / "run/model_9.pt", tmp_path)
    resumed = make(Clock(), tmp_path / "resumed", log_interval=1)
    resumed.load(tmp_path / "model_9.pt")
    resumed.learn(5)
    assert "There is no replay_buffer.pt of its run" in capsys.readouterr().out
    assert len(rows_held(resumed)) == 5 * 2
    assert SMALL["learning_starts"] == 4 * 2
    assert ["Loss/critic" in row for row in metrics(tmp_path / "resumed")] == [False, False, False, True, True]


def test_a_file_that_save_wrote_needs_no_other(tmp_path):
    first = make(Clock(), tmp_path / "run")
    first.learn(6)
    copier = make(Clock())
    copier.load(tmp_path / "run/model_6.pt")
    copier.save(tmp_path / "whole.pt")
    shutil.rmtree(tmp_path / "run")
    resumed = make(Clock())
    resumed.load(tmp_path / "whole.pt")
    assert_same_state(resumed.alg.state_dict(), first.alg.state_dict())


@pytest.mark.parametrize(("failing", "rows"), [("replay_buffer.pt", 3 * 2), ("model_6.pt", 6 * 2)])
def test_a_save_that_is_cut_short_leaves_the_last_file_a_buffer(failing, rows, tmp_path, monkeypatch):
    def flush_to_disk(path):
        if failing in path.name:
            raise OSError("The disk is gone.")

    runner = make(Clock(), tmp_path, save_total_limit=1)
    runner.learn(3)
    with monkeypatch.context() as patched, pytest.raises(OSError, match="is gone"):
        patched.setattr(files, "flush_to_disk", flush_to_disk)
        runner.learn(3)
    leftover = tmp_path / f".{failing}.partial"
    leftover.write_text("A kill leaves this.")

    resumed = make(Clock(), tmp_path)
    (newest,) = tmp_path.glob("model_*.pt")
    assert resumed.load(newest)["iter"] == 3
    assert rows_held(resumed) == rows_held(runner)[:rows]
    resumed.learn(1)
    assert not leftover.exists()


def test_a_buffer_of_a_later_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(model_files, "REPLAY_FORMAT_VERSION", 99)
        make(Clock(), tmp_path).learn(1)
    with pytest.raises(UserError, match="Upgrade grpo"):
        make(Clock(), tmp_path).load(tmp_path / "model_1.pt")


@pytest.mark.parametrize(("done", "save_interval"), [(0, 10), (0, 0), (40, 10), (40, 0)])
def test_the_room_asked_for_is_the_most_that_the_files_then_add(done, save_interval, tmp_path, monkeypatch):
    def runner_in(name):
        runner = make(Clock(2000), tmp_path / name, NO_UPDATES, save_interval=save_interval)
        if done:
            runner.learn(done)
        return runner

    measured, refused, allowed = map(runner_in, ["measured", "refused", "allowed"])
    sizes = [size_of(tmp_path.glob("measured/*.pt"))]
    monkeypatch.setattr(files, "flush_to_disk", lambda _: sizes.append(size_of(tmp_path.glob("measured/*.pt*"))))
    measured.learn(40)
    added = max(sizes) - sizes[0]
    usage = shutil.disk_usage(tmp_path)

    monkeypatch.setattr("shutil.disk_usage", lambda _: usage._replace(free=int(0.9 * added)))
    with pytest.raises(UserError, match=r"for the replay buffer and .*buffer_size .* a higher save_interval"):
        refused.learn(40)
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage._replace(free=int(1.1 * added)))
    allowed.learn(40)


def test_the_command_checks_the_disk(tmp_path, monkeypatch, capsys):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage._replace(free=20_000_000))
    assert sac(tmp_path, "--env Toy-v0 --total_steps 1000000") == 2
    assert "for the replay buffer and 3 checkpoints" in capsys.readouterr().err


def test_of_the_commands_checkpoints_only_the_newest_has_the_buffer_and_any_goes_on(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("grpo.control.export.export_onnx", lambda _, path: path.parent.mkdir())
    flags = "--env Toy-v0 --save_steps 3 --save_total_limit null --logging_steps 1 --resume"
    assert sac(tmp_path, f"{flags} --total_steps 6") == 0
    whole = saved(tmp_path, 6)
    assert sac(tmp_path, f"{flags} --total_steps 9") == 0
    assert Checkpoints(tmp_path / "checkpoints").steps() == [3, 6, 9]
    assert saved(tmp_path, 3)["replay"] is None and saved(tmp_path, 6)["replay"] is None
    assert_same_state(saved(tmp_path, 6) | {"replay": whole["replay"]}, whole)
    assert replay_rows(saved(tmp_path, 9))[:-3] == replay_rows(whole)

    (tmp_path / "checkpoints/step-9/state.json").write_text("damaged")
    assert sac(tmp_path, f"{flags} --total_steps 11") == 0
    assert "That checkpoint has no replay buffer" in capsys.readouterr().out
    assert ["Loss/critic" in row for row in metrics(tmp_path)[-5:]] == [False, False, False, True, True]


def test_a_checkpoint_that_holds_a_users_file_is_left_as_it_is(tmp_path, monkeypatch):
    monkeypatch.setattr("grpo.control.export.export_onnx", lambda _, path: path.parent.mkdir())
    assert sac(tmp_path, "--env Toy-v0 --total_steps 2") == 0
    notes = tmp_path / "checkpoints/step-2/notes.txt"
    notes.write_text("The best so far.")
    assert sac(tmp_path, "--env Toy-v0 --total_steps 3 --resume") == 0
    assert notes.exists() and len(replay_rows(saved(tmp_path, 2))) == 2
