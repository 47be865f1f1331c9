"""A run's promises, on a state that is one number."""

import json
import math
import shutil
import signal
from contextlib import contextmanager

import pytest

from grpo.runtime.config import Section
from grpo.runtime.disk import DiskUse
from grpo.runtime.errors import RunError, UserError
from grpo.runtime.interrupts import Interrupted
from grpo.runtime.run import Run, checkpoint_to_resume
from grpo.runtime.run_folder import RunFolder

NO_DISK = DiskUse(checkpoints=0, checkpoint_bytes=0)


class Settings(Section):
    rate: float = 1.0
    report_to: tuple[str, ...] = ()
    run_name: str | None = None


class Counter:
    """A `TrainingState` whose weight is the sum of the rates of its steps."""

    checkpoints_to_keep = 1

    def __init__(self, config):
        self.config = config
        self.step = 0
        self.weight = 0.0
        self.has_all_ranks = True

    def is_reachable(self):
        return self.has_all_ranks

    def is_finite(self):
        return math.isfinite(self.weight)

    def state_dict(self):
        return {"config": self.config.model_dump(mode="json"), "weight": self.weight}


def train(path, steps, faults=None, asked=None, disk_use=NO_DISK, **settings):
    """Evaluates at every step and saves at every second. `faults` maps a phase and step to a function of the state."""
    folder = RunFolder(path)
    state = Counter(Settings(**settings))

    def reach(phase):
        if fault := (faults or {}).get((phase, state.step)):
            fault(state)

    with Run(state, folder, on_save=lambda: reach("save")) as run:
        trained_with = {}
        if checkpoint := checkpoint_to_resume(folder, resume=True, asked=asked):
            state.step = checkpoint.step
            state.weight = checkpoint.state["weight"]
            trained_with = checkpoint.state["config"]
            run.resume_from(checkpoint)
        run.start(state.config, {"device": "cpu"}, disk_use, trained_with=trained_with)
        with run.training():
            if not run.has_logged("eval"):
                run.amend_log({"eval": state.weight})
            while state.step < steps:
                with run.interruptible():
                    reach("collect")
                with run.updating():
                    state.weight += state.config.rate
                    reach("update")
                    state.step += 1
                row = {"step": state.step, "loss": -state.step}
                with run.logging(row), run.interruptible():
                    reach("evaluate")
                    row["eval"] = state.weight
                if state.step % 2 == 0:
                    run.save()
        reach("finish")
        folder.final.mkdir(exist_ok=True)


def terminate(_state):
    signal.raise_signal(signal.SIGTERM)


def crash(_state):
    raise ZeroDivisionError


def diverge(state):
    state.weight = math.nan


def lose_a_rank(state):
    state.has_all_ranks = False
    raise ZeroDivisionError


def saved(path):
    checkpoints = RunFolder(path).checkpoints
    return {step: checkpoints.load(step)["weight"] for step in checkpoints.steps()}


@pytest.mark.parametrize(
    ("phase", "step", "fault", "error", "kept"),
    [
        ("collect", 0, terminate, Interrupted, {}),
        ("collect", 3, terminate, Interrupted, {3: 3}),
        ("collect", 3, crash, ZeroDivisionError, {3: 3}),
        ("collect", 3, lose_a_rank, ZeroDivisionError, {2: 2}),
        ("update", 2, terminate, Interrupted, {3: 3}),
        ("update", 3, crash, ZeroDivisionError, {2: 2}),
        ("evaluate", 3, terminate, Interrupted, {3: 3}),
        ("evaluate", 3, crash, ZeroDivisionError, {3: 3}),
        ("save", 4, terminate, Interrupted, {4: 4}),
        ("update", 3, diverge, RunError, {2: 2}),  # at a scheduled save
        ("update", 4, diverge, RunError, {4: 4}),  # at the last save
    ],
)
def test_a_stopped_run_keeps_its_last_whole_step_and_goes_on_as_an_unbroken_one(
    tmp_path, phase, step, fault, error, kept
):
    with pytest.raises(error):
        train(tmp_path, 5, {(phase, step): fault})
    assert saved(tmp_path) == kept
    assert not (tmp_path / "final").exists()

    train(tmp_path, 5)
    assert saved(tmp_path) == {5: 5}
    rows = [{"step": step, "loss": -step, "eval": step} for step in range(1, 6)]
    assert RunFolder(tmp_path).read_metrics() == [{"step": 0, "eval": 0}, *rows]


@pytest.mark.parametrize("phase", ["save", "finish"])
def test_a_signal_after_the_last_step_lets_the_run_finish_and_then_reaches_the_caller(tmp_path, phase):
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(Interrupted, match="SIGTERM"):
        train(tmp_path, 3, {(phase, 3): terminate})
    assert saved(tmp_path) == {3: 3}
    assert (tmp_path / "final").exists()
    assert signal.getsignal(signal.SIGTERM) == before


def test_an_update_that_begins_inside_an_interruptible_block_is_finished(tmp_path):
    state = Counter(Settings())
    with pytest.raises(Interrupted), Run(state, RunFolder(tmp_path)) as run, run.training():
        with run.interruptible():
            run.begin_update()
            terminate(state)
            state.weight = 7
        with run.updating():
            state.step = 1
    assert saved(tmp_path) == {1: 7}


def test_the_save_comes_before_the_end_of_what_surrounds_the_loop(tmp_path):
    @contextmanager
    def servers():
        try:
            yield
        finally:
            assert saved(tmp_path) == {1: 0}

    state = Counter(Settings())
    state.step = 1
    with pytest.raises(ZeroDivisionError), Run(state, RunFolder(tmp_path)) as run, servers(), run.training():
        crash(state)


def test_a_resume_keeps_the_run_id_and_records_changes_and_a_branch_gets_its_own(tmp_path):
    def facts(name):
        return json.loads((tmp_path / name / "run.json").read_text())

    train(tmp_path / "first", 2)
    run_id = facts("first")["run_id"]
    train(tmp_path / "branch", 3, asked=tmp_path / "first/checkpoints/step-2")
    train(tmp_path / "first", 3, rate=10)
    assert facts("first")["run_id"] == run_id != facts("branch")["run_id"]
    assert facts("first")["changes"] == [{"step": 2, "setting": "rate", "from": 1, "to": 10}]
    assert saved(tmp_path / "first") == {3: 12}
    assert saved(tmp_path / "branch") == {3: 3}
    assert [row["step"] for row in RunFolder(tmp_path / "branch").read_metrics()] == [2, 3]


def test_a_run_that_would_not_fit_the_disk_changes_nothing(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, 5, {("update", 3): crash})
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    too_much = DiskUse(checkpoints=2, checkpoint_bytes=shutil.disk_usage(tmp_path).total)
    with pytest.raises(UserError, match="This run needs"):
        train(tmp_path, 5, disk_use=too_much)
    assert {path: path.read_bytes() for path in tmp_path.glob("*.*")} == before


def test_the_folder_is_locked_until_the_run_has_finished(tmp_path):
    def start_another(_state):
        with pytest.raises(UserError, match="Another process"):
            train(tmp_path, 1)

    train(tmp_path, 1, {("collect", 0): start_another, ("finish", 1): start_another})
    train(tmp_path, 2)
    assert saved(tmp_path) == {2: 2}


def test_a_run_with_no_folder_does_not_claim_to_save(capsys):
    state = Counter(Settings())
    state.step = 1
    with pytest.raises(ZeroDivisionError), Run(state, None) as run, run.training():
        run.log({"step": 1})
        crash(state)
    assert capsys.readouterr().out == ""
