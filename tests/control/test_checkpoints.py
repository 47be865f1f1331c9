"""A run keeps one or two copies of its replay buffer on disk, however many checkpoints it keeps."""

import shutil
import signal
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from grpo.control import Reach, model_files
from grpo.runtime import files
from grpo.runtime.checkpoint import Checkpoints
from grpo.runtime.errors import RunError, UserError
from tests.control.envs import SMALL, Clock, Faulty, assert_same_state, replay_rows, saved_replays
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

    (replay_file,) = tmp_path.glob("replay_buffer_*.pt")
    replay_file.write_text("Playing does not read this.")
    player = make(Clock(3))
    for iteration, expected in zip((10, 20, 30, 40), actions, strict=True):
        player.load(tmp_path / f"model_{iteration}.pt")
        assert_same_state(player.get_inference_policy()(obs), expected)
        assert rows_held(player) == []
    with pytest.raises(UserError, match=r"Cannot read .*replay_buffer_.*delete that file"):
        player.learn(1)


@pytest.mark.parametrize("folder", [None, "run", "other"])
def test_an_older_file_goes_on_with_the_last_saved_buffer(folder, tmp_path, capsys):
    first = make(Clock(), tmp_path / "run", save_interval=6)
    first.learn(9)
    resumed = make(Clock(), folder and tmp_path / folder)
    resumed.load(tmp_path / "run/model_6.pt")
    resumed.learn(1)
    assert "model_6.pt goes on with its run's last saved replay buffer, of iteration 9" in capsys.readouterr().out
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
    assert "There is no replay_buffer_" in capsys.readouterr().out
    assert len(rows_held(resumed)) == 5 * 2
    assert SMALL["learning_starts"] == 4 * 2
    assert ["Loss/critic" in row for row in metrics(tmp_path / "resumed")] == [False, False, False, True, True]


def test_a_trained_runner_starts_empty_too_when_a_file_has_no_buffer(tmp_path, capsys):
    make(Clock(), tmp_path / "run").learn(3)
    shutil.copy(tmp_path / "run/model_3.pt", tmp_path)
    runner = make(Clock(), tmp_path / "other", log_interval=1)
    runner.learn(6)
    runner.load(tmp_path / "model_3.pt")
    runner.learn(1)
    assert "the replay buffer starts empty" in capsys.readouterr().out
    assert len(rows_held(runner)) == 2 and "Loss/critic" not in metrics(tmp_path / "other")[-1]


@pytest.mark.parametrize("folder", [None, "other"])
def test_a_buffer_of_other_joints_is_skipped_if_the_load_is_not_strict(folder, tmp_path):
    make(Clock(), tmp_path / "run").learn(6)
    runner = make(Reach(2), folder and tmp_path / folder)
    runner.load(tmp_path / "run/model_6.pt", strict=False)
    runner.learn(1)
    assert len(rows_held(runner)) == 2 and runner.alg.is_warming_up


def test_another_load_cancels_the_reading_of_a_buffer(tmp_path):
    make(Clock(), tmp_path, save_interval=3).learn(6)
    runner = make(Clock())
    runner.load(tmp_path / "model_6.pt")
    runner.load(tmp_path / "model_3.pt", load_cfg={"actor": True, "iteration": True, "replay": False})
    runner.learn(1)
    assert len(rows_held(runner)) == 2


@pytest.mark.parametrize(
    "load",
    [
        None,
        {"load_cfg": {"actor": True, "critic": True}},
        {"load_cfg": {"iteration": True, "replay": False}},
        {"load_cfg": {"replay": True}},
        {"strict": False},
    ],
)
def test_another_run_in_the_folder_leaves_a_model_file_its_buffer(load, tmp_path):
    first = make(Clock(), tmp_path)
    first.learn(6)
    second = make(Clock(), tmp_path)
    if load:
        second.load(tmp_path / "model_6.pt", **load)
    second.learn(1)
    assert replay_rows(make(Clock(), tmp_path).load(tmp_path / "model_6.pt")["algorithm"]) == rows_held(first)


def test_a_runner_that_goes_on_from_elsewhere_leaves_its_own_files_their_buffer(tmp_path):
    make(Clock(), tmp_path / "other").learn(9)
    runner = make(Clock(), tmp_path)
    runner.learn(3)
    own = rows_held(runner)
    runner.load(tmp_path / "other/model_9.pt")
    runner.learn(1)
    assert replay_rows(runner.load(tmp_path / "model_3.pt")["algorithm"]) == own


def test_a_buffer_goes_with_the_last_of_its_model_files_and_a_resume_adds_none(tmp_path):
    def buffers():
        return set(tmp_path.glob("replay_buffer_*.pt"))

    others = {tmp_path / "notes.pt", tmp_path / "replay_buffer_mine.pt"}
    for path in others:
        path.write_text("The user's own.")
    make(Clock(), tmp_path).learn(3)
    (first,) = buffers() - others
    shutil.copy(tmp_path / "model_3.pt", tmp_path / "best.pt")
    for _ in range(2):
        make(Clock(), tmp_path).learn(3)
        assert len(buffers() - others) == 2 and first.exists()

    (tmp_path / "best.pt").unlink()
    resumed = make(Clock(), tmp_path)
    resumed.load(tmp_path / "model_3.pt")
    resumed.learn(1)
    assert len(buffers() - others) == 1 and not first.exists()
    assert all(path.exists() for path in others)


def test_a_file_cannot_name_a_buffer_outside_its_folder(tmp_path):
    make(Clock(), tmp_path).learn(1)
    path = tmp_path / "model_1.pt"
    torch.save(torch.load(path) | {"replay_file": "../other.pt"}, path)
    with pytest.raises(UserError, match="not the name of a replay file"):
        make(Clock(), tmp_path).load(path)


@pytest.fixture
def buffer_writes(monkeypatch):
    """The iterations at which a buffer is written, if it counts as large, a write takes 1 s and a step 5 s."""
    iterations = []
    clock = SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now
    write = model_files.write_model_file

    def timed_write(path, state):
        write(path, state)
        if "replays" in state:
            iterations.append(state["iter"])
            clock.now += 1

    def timed_step(env, actions, step=Clock.step):
        clock.now += 5
        return step(env, actions)

    monkeypatch.setattr(model_files, "_SMALL_REPLAY_BYTES", 0)
    monkeypatch.setattr(model_files, "time", clock)
    monkeypatch.setattr(model_files, "write_model_file", timed_write)
    monkeypatch.setattr(Clock, "step", timed_step)
    return iterations


def test_a_large_buffer_takes_a_twentieth_of_the_time_and_is_written_at_the_end(buffer_writes, tmp_path):
    runner = make(Clock(), tmp_path, save_interval=1)
    with patch.object(runner.alg._replay, "state_dict", wraps=runner.alg._replay.state_dict) as copy_to_host:
        runner.learn(11)
    assert copy_to_host.call_count == 4
    assert buffer_writes == [1, 5, 9, 11]  # four steps are the first to fill the 19 s after a write
    assert len(list(tmp_path.glob("model_*.pt"))) == 11
    assert len(saved_replays(tmp_path)[0]) == 11 * 2


def test_a_signal_just_after_a_save_without_the_buffer_writes_it(buffer_writes, tmp_path):
    runner = make(Faulty(4, lambda *_: signal.raise_signal(signal.SIGTERM)), tmp_path, save_interval=1)
    with pytest.raises(KeyboardInterrupt):
        runner.learn(9)
    assert buffer_writes == [1, 3]


def test_a_save_without_the_buffer_refuses_weights_that_are_not_finite(buffer_writes, tmp_path, monkeypatch):
    runner = make(Clock(), tmp_path, save_interval=1)
    monkeypatch.setattr(runner.alg, "has_finite_weights", lambda: runner.current_learning_iteration < 2)
    with pytest.raises(RunError, match="not finite"):
        runner.learn(3)
    assert [path.name for path in tmp_path.glob("model_*.pt")] == ["model_1.pt"]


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


@pytest.mark.parametrize(("failing", "rows"), [("replay_buffer_", 3 * 2), ("model_6.pt", 6 * 2)])
def test_a_save_that_is_cut_short_leaves_the_last_file_a_buffer(failing, rows, tmp_path, monkeypatch):
    def flush_to_disk(path):
        if failing in path.name:
            raise OSError("The disk is gone.")

    runner = make(Clock(), tmp_path, save_total_limit=1)
    runner.learn(3)
    with monkeypatch.context() as patched, pytest.raises(OSError, match="is gone"):
        patched.setattr(files, "flush_to_disk", flush_to_disk)
        runner.learn(3)
    (replay_file,) = tmp_path.glob("replay_buffer_*.pt")
    leftover = tmp_path / f".{failing if failing.endswith('.pt') else replay_file.name}.partial"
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


def test_of_the_commands_checkpoints_the_newest_two_have_the_buffer_and_any_goes_on(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("grpo.control.export.export_onnx", lambda _, path: path.parent.mkdir())
    flags = "--env Toy-v0 --save_steps 3 --save_total_limit null --logging_steps 1 --resume"
    assert sac(tmp_path, f"{flags} --total_steps 6") == 0
    whole = saved(tmp_path, 6)
    assert sac(tmp_path, f"{flags} --total_steps 12") == 0
    assert Checkpoints(tmp_path / "checkpoints").steps() == [3, 6, 9, 12]
    assert saved(tmp_path, 3)["replay"] is None and saved(tmp_path, 6)["replay"] is None
    assert_same_state(saved(tmp_path, 6) | {"replay": whole["replay"]}, whole)
    assert replay_rows(saved(tmp_path, 9))[:-3] == replay_rows(whole)
    assert replay_rows(saved(tmp_path, 12))[:-6] == replay_rows(whole)

    for step in (9, 12):
        (tmp_path / f"checkpoints/step-{step}/state.json").write_text("damaged")
    assert sac(tmp_path, f"{flags} --total_steps 11") == 0
    assert "That checkpoint has no replay buffer" in capsys.readouterr().out
    assert ["Loss/critic" in row for row in metrics(tmp_path)[-5:]] == [False, False, False, True, True]


def test_a_checkpoint_that_holds_a_users_file_is_left_as_it_is(tmp_path, monkeypatch):
    monkeypatch.setattr("grpo.control.export.export_onnx", lambda _, path: path.parent.mkdir())
    assert sac(tmp_path, "--env Toy-v0 --total_steps 2") == 0
    notes = tmp_path / "checkpoints/step-2/notes.txt"
    notes.write_text("The best so far.")
    assert sac(tmp_path, "--env Toy-v0 --total_steps 4 --save_steps 1 --save_total_limit null --resume") == 0
    assert notes.exists() and len(replay_rows(saved(tmp_path, 2))) == 2
