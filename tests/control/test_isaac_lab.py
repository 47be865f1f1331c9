"""The runner in the place of rsl_rl's: Isaac Lab's scripts, its configs, and the rest of rsl_rl's interface."""

import inspect
import os
import subprocess
import sys
from dataclasses import MISSING

import numpy as np
import pytest
import torch
from rsl_rl.runners import OnPolicyRunner

from grpo.control import OffPolicyRunner
from grpo.control.runner_config import read_train_cfg
from grpo.runtime.errors import UserError
from grpo.runtime.secrets import MASK, masked_diff
from tests.control import isaac_lab
from tests.control.envs import SMALL, Clock, assert_same_state, replay_rows, saved_replays
from tests.control.isaac_lab import LOGS, Wrapper, agent_cfg
from tests.control.test_runner import make
from tests.ranks.launching import run
from tests.runs import ROOT, metrics

NUMPY_1 = ROOT / ".venv/numpy1/site-packages"  # which `make numpy1` fills


def check_folders(folder):
    first = folder / LOGS / "1_first"
    resumed = folder / LOGS / "2_resumed"
    assert {path.name for path in first.glob("*.pt")} == {
        "model_5.pt",
        "model_10.pt",
        "model_12.pt",
        torch.load(first / "model_5.pt")["replay_file"],
    }
    assert [(row["iteration"], row["step"]) for row in metrics(first)] == [(10, 5120), (12, 6144)]
    assert [row["iteration"] for row in metrics(resumed)] == [15]
    assert {"Loss/critic", "Metrics/distance", "Train/mean_reward"} <= metrics(resumed)[0].keys()
    assert list(resumed.glob("tensorboard/events*"))
    (before,) = saved_replays(first)
    (after,) = saved_replays(resumed)
    assert after[: len(before)] == before and len(after) > len(before)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")  # Isaac Lab's exporters
def test_the_scripts_train_resume_and_play(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    isaac_lab.train_resume_and_play()
    check_folders(tmp_path)
    assert "train_cfg: ignoring actor, critic. " in capsys.readouterr().out


def test_the_scripts_run_with_numpy_1(tmp_path):
    assert NUMPY_1.exists(), "run `make numpy1`"
    variables = os.environ | {"PYTHONPATH": f"{NUMPY_1}{os.pathsep}{ROOT}"}
    printed = run([sys.executable, "-m", "tests.control.isaac_lab"], tmp_path, env=variables)
    assert "Passed with NumPy 1.26." in printed
    check_folders(tmp_path)


@pytest.mark.slow
def test_the_training_script_runs_under_torchrun_where_each_rank_names_its_own_folder(tmp_path):
    (tmp_path / "train.py").write_text("""
import os
from tests.control.isaac_lab import agent_cfg, train

rank = os.environ["RANK"]
train(agent_cfg(max_iterations=3), f"1_{rank}")
train(agent_cfg(max_iterations=1, resume=True, load_run="1_0"), f"2_{rank}")
""")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    run([*torchrun, "--nproc_per_node=2", "train.py"], tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)})
    logs = tmp_path / LOGS
    assert [path.name for path in logs.glob("?_1/*")] == ["params", "params"]
    assert [(row["iteration"], row["step"]) for row in metrics(logs / "2_0")] == [(4, 4 * 2 * 512)]
    before = saved_replays(logs / "1_0")
    assert before[0] != before[1]
    for earlier, later in zip(before, saved_replays(logs / "2_0"), strict=True):
        assert later[: len(earlier)] == earlier


def test_every_public_method_of_rsl_rls_runner_is_here_with_its_keywords():
    for name, method in inspect.getmembers(OnPolicyRunner, inspect.isfunction):
        if name == "__init__" or not name.startswith("_"):
            own = inspect.signature(getattr(OffPolicyRunner, name)).parameters
            assert inspect.signature(method).parameters.keys() <= own.keys(), name


@pytest.mark.parametrize(
    ("obs_groups", "expected", "is_warned"),
    [
        ({"actor": ["policy"]}, [["policy"], ["critic"]], False),
        ({"actor": ("critic", "policy"), "critic": ("policy",)}, [["critic", "policy"], ["policy"]], False),
        ({"actor": ["policy"], "policy": ["policy"], "critic": ["policy"]}, [["policy"], ["policy"]], False),
        ({"policy": ["policy"]}, [["policy"], ["policy"]], True),
        ({}, [["policy"], ["policy"]], True),
        (MISSING, [["policy"], ["policy"]], True),
    ],
)
def test_the_critics_get_their_own_group_beside_an_actor_set(obs_groups, expected, is_warned, tmp_path, capsys):
    runner = make(Wrapper(4, clip_actions=1), tmp_path, obs_groups=obs_groups)
    runner.learn(1)
    assert runner.load(tmp_path / "model_1.pt")["obs_groups"] == expected
    assert ("set obs_groups.critic" in capsys.readouterr().out) == is_warned


def test_without_a_group_of_their_own_the_critics_see_the_actors(tmp_path):
    make(Clock(), obs_groups={"actor": ["secret"]}).save(tmp_path / "model.pt")
    assert torch.load(tmp_path / "model.pt")["obs_groups"] == [["secret"], ["secret"]]


def test_a_config_may_leave_fields_missing_and_name_a_log_writer():
    writer = {"class_name": "WandbLogWriter", "project_name": "walkers"}
    config, warnings = read_train_cfg({"save_interval": {}, "num_steps_per_env": MISSING, "logger": writer})
    assert (config.save_interval, config.logger, config.wandb_project, warnings) == (500, "wandb", "walkers", [])
    with pytest.raises(UserError, match=r"NeptuneLogWriter.*'tensorboard' or 'wandb'"):
        read_train_cfg({"logger": {"class_name": "NeptuneLogWriter"}})


def test_a_clip_that_is_absent_or_only_a_safeguard_is_named(capsys):
    with pytest.raises(UserError, match="unbounded"):
        OffPolicyRunner(Wrapper(4, None), agent_cfg(clip_actions=None))
    make(Wrapper(4, 100), clip_actions=100, algorithm={"action_low": -1, "action_high": 1})
    assert "clip_actions" not in capsys.readouterr().out
    make(Wrapper(4, 100), clip_actions=100)
    assert "clip_actions = 100 bounds the actions" in capsys.readouterr().out


def test_the_state_of_a_repository_is_logged(tmp_path, capsys):
    def git(*words):
        identity = ["-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *identity, *words], cwd=script.parent, text=True)

    script = tmp_path / "robots/train.py"
    script.parent.mkdir()
    script.write_text("speed = 1\n")
    runner = make(Clock(), tmp_path / "log")
    git("init", "--quiet")
    runner.add_git_repo_to_log(str(script))
    assert "git finds no commit" in capsys.readouterr().out and not (tmp_path / "log").exists()

    git("add", ".")
    git("commit", "--quiet", "--message", "Start")
    (script.parent / ".gitattributes").write_text("*.py diff=shout")
    git("config", "diff.shout.textconv", "sed s/speed/SPEED/")
    script.write_text('speed = 2\nos.environ["WANDB_API_KEY"] = "0123456789abcdef"\n')
    runner.add_git_repo_to_log(str(script))
    logged = (tmp_path / "log/git/robots.diff").read_text()
    assert git("rev-parse", "HEAD") in logged and "-speed = 1\n+speed = 2\n" in logged
    assert f'+os.environ["WANDB_API_KEY"] = "{MASK}"' in logged


@pytest.mark.parametrize(
    "line",
    [
        'HF_TOKEN="KEY"',
        "os.environ.setdefault('WANDB_API_KEY', 'KEY')",
        'settings = {"tries": 1, "name": "a", "password": "KEY"}',
        'wandb.login(key="KEY")',
        "export WANDB_API_KEY=KEY",
        "    api_key: KEY",
        "api_key = KEY\r",
        'url = "https://me:KEY@example.com/robots"',
    ],
)
@pytest.mark.parametrize("margin", "+- ")
def test_a_key_in_a_diff_is_masked_and_the_rest_is_kept(margin, line):
    kept = '@@ -1 +1 @@\n-gamma = 0.9\n+    sort_key = "speed"\n+\n+password = input()\n'
    diff = f"{kept}{margin}{line}\n"
    issued = "hf_" + "Ab1" * 11
    before, _, after = diff.rpartition("KEY")
    assert masked_diff(f"{before}{'0a1b' * 10}{after}{margin}{issued}") == f"{before}{MASK}{after}{margin}{MASK}"


def test_a_key_with_a_type_is_masked():
    assert masked_diff('+    api_key: str | None = "hunter22"').endswith(f' = "{MASK}"')


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A file of iteration 6, and the learner's state in it."""
    folder = tmp_path_factory.mktemp("trained")
    runner = make(Clock(), folder)
    runner.learn(6)
    return folder / "model_6.pt", runner.alg.state_dict()


def parts_of(state):
    networks = state["networks"]
    return {
        "actor": {name: networks[name] for name in networks if name.startswith("policy.")},
        "critic": {name: networks[name] for name in networks if not name.startswith("policy.")},
        "optimizer": state["optimizers"],
        "replay": state["replay"],
    }


ALL = {"actor": True, "critic": True, "optimizer": True, "iteration": True, "rnd": True}


@pytest.mark.parametrize(
    ("arguments", "keywords", "loaded"),
    [
        ([], {"load_cfg": {"actor": True}, "strict": True, "map_location": "cuda:0"}, "actor"),
        ([{"critic": True, "actor": False}, False, "cpu"], {}, "critic"),
        ([], {"load_cfg": ALL}, "actor critic optimizer iteration replay"),
        ([], {"load_cfg": ALL | {"replay": False}}, "actor critic optimizer iteration"),
        ([], {"load_cfg": ALL | {"iteration": False}}, "actor critic optimizer"),
        ([None], {}, "actor critic optimizer iteration replay"),
        ([False], {}, "actor critic iteration replay"),
    ],
)
def test_only_the_parts_asked_for_are_loaded(arguments, keywords, loaded, trained, tmp_path):
    path, state = trained
    runner = make(Clock(), tmp_path)
    own = parts_of(runner.alg.state_dict())
    runner.load(path, *arguments, **keywords)
    expected = {part: saved if part in loaded else own[part] for part, saved in parts_of(state).items()}
    assert_same_state(parts_of(runner.alg.state_dict()), expected)
    assert runner.current_learning_iteration == (6 if "iteration" in loaded else 0)


def test_a_loaded_actor_acts_at_once_and_updates_wait_for_transitions(trained):
    runner = make(Clock())
    runner.load(trained[0], load_cfg={"actor": True})
    assert not runner.alg.is_warming_up
    runner.learn(SMALL["learning_starts"] // 2 - 1)
    assert not runner.alg.actor_optimizer.state
    runner.learn(1)
    assert runner.alg.actor_optimizer.state


def test_an_actor_loads_beside_other_critics(trained, tmp_path, capsys):
    path, state = trained
    runner = make(Clock(), obs_groups={"actor": ["policy"], "critic": ["secret"]})
    runner.load(path, load_cfg={"actor": True})
    assert_same_state(parts_of(runner.alg.state_dict())["actor"], parts_of(state)["actor"])

    runner = make(Clock(), tmp_path, algorithm={"critic_hidden_dims": [7]})
    with pytest.raises(UserError, match="must be those of the saved run"):
        runner.load(path)
    runner.load(path, strict=False)
    assert "Not loaded: critic, optimizer" in capsys.readouterr().out
    assert_same_state(parts_of(runner.alg.state_dict())["actor"], parts_of(state)["actor"])
    assert replay_rows(runner.alg.state_dict()) == replay_rows(state)
    runner.learn(1)


def test_a_misspelt_part_is_refused(trained):
    with pytest.raises(UserError, match="Did you mean optimizer"):
        make(Clock()).load(trained[0], load_cfg={"optimiser": True})


def test_infos_come_back_and_cannot_spoil_a_file(tmp_path):
    runner = make(Clock())
    runner.save(tmp_path / "model.pt", infos={"level": 3})
    with pytest.raises(UserError, match="infos may hold only"):
        runner.save(tmp_path / "model.pt", infos={"levels": np.arange(3)})
    assert runner.load(tmp_path / "model.pt")["infos"] == {"level": 3}
