"""Made-up keys are put in the settings, and looked for in every byte that the commands write or print."""

import json
import re
import shutil
import subprocess
import sys

import gymnasium
import pytest
import yaml

from grpo.cli import main
from grpo.compat.config import GRPOConfig
from grpo.rollout.engines.vllm.hosts import Managed
from grpo.runtime import secrets
from grpo.runtime.config import merge
from grpo.runtime.secrets import MASK
from tests.control.envs import Toy
from tests.control.test_command import sac
from tests.evaluation.commands import results, write_rows
from tests.promises.store import STORED
from tests.rewards.test_hosted_judge import provider
from tests.rewards.test_judge import completion
from tests.runs import ROWS, SMALL, wait_for

PLANTED = re.compile(rb"Planted\d+x")
REWARD = """
calls = 0

def graded(completions, api_key, answer_key, **_):
    global calls
    calls += 1
    assert api_key.startswith("Planted") and answer_key == "answer"
    if calls == 1:
        raise RuntimeError(f"The service refused {api_key}")
    return [len(str(completion)) for completion in completions]
"""
FAILING_ENV = """
import gymnasium
from gymnasium.envs.classic_control import PendulumEnv

class Keyed(PendulumEnv):
    def __init__(self, password):
        super().__init__()
        self.password = password

    def step(self, action):
        raise PermissionError(f"refused {self.password}")

gymnasium.register("Keyed-v0", Keyed, max_episode_steps=3)
"""


def key(number):
    return f"Planted{number:09d}x"


@pytest.fixture(autouse=True)
def no_known_keys(monkeypatch):
    monkeypatch.setattr(secrets, "_known", set())


def files_with_keys(folder):
    return [path for path in folder.rglob("*") if path.is_file() and PLANTED.search(path.read_bytes())]


def printed_without_keys(capfd):
    printed = "".join(capfd.readouterr())
    assert not PLANTED.search(printed.encode())
    return printed


@pytest.mark.slow
def test_a_run_its_resume_its_evaluations_and_their_report(tiny_model, tmp_path, monkeypatch, capfd):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "reward.py").write_text(REWARD)
    data = {"path": write_rows(tmp_path / "rows.jsonl", ROWS), "eval_size": 2}

    def echo(request):
        return 200, completion(json.dumps({"reason": f"{seen[-1]['path']} {request['api_key']}", "score": 5}))

    def command(words, first_key):
        rewards = [
            {"function": "reward.py:graded", "options": {"api_key": key(first_key), "answer_key": "answer"}},
            {
                "judge": judge
                | {"url": f"{judge['url']}/{key(first_key + 1)}/v1", "extra_body": {"api_key": key(first_key + 2)}}
            },
        ]
        argv = [*words.split(), "--rewards", json.dumps(rewards)]
        monkeypatch.setattr(sys, "argv", ["grpo", *argv])
        assert main(argv) == 0
        assert (seen[-1]["path"].split("/")[1], seen[-1]["api_key"]) == (key(first_key + 1), key(first_key + 2))

    own = {"model": tiny_model, "data": data, "output_dir": "out/run", "report_to": ["wandb", "tensorboard"]}
    own["rollout"] = {"vllm": {"extra_args": ["--api-key", key(1), f"--hf-token={key(2)}"]}}
    (tmp_path / "own.yaml").write_text(yaml.safe_dump(merge(SMALL, own)))
    with provider(echo) as (judge, seen):
        command("train --config own.yaml", 10)
        assert f"The service refused {MASK}" in printed_without_keys(capfd)
        command("train --config own.yaml --resume true --max_steps 3", 20)
        for first_key in (30, 40):  # the second time, it goes on with the same evaluation
            command("eval --config own.yaml --output_dir out/eval", first_key)
        trusted = "--trusted grpo.rewards:length --scoring.workers 0"
        command(f"eval-reward --rollouts out/run {trusted} --output_dir out/eval-reward", 50)
        requests = len(seen)
        for words in ("train --resume true", "eval --output_dir out/refused"):
            assert main([*words.split(), "--config", "out/run/config.yaml"]) == 2
        assert main(["eval-reward", "--config", "out/eval-reward/config.yaml"]) == 2
        assert len(seen) == requests
    assert main(["export", "--model", "out/run/checkpoints/step-3", "--output_dir", "out/exported"]) == 0
    assert main(["report", "out/run", "out/eval", "out/eval-reward", "--output", "out/report.html"]) == 0
    wandb.teardown()
    assert files_with_keys(tmp_path / "out") == []
    assert printed_without_keys(capfd).count("rewards.0.options.api_key, rewards.1.judge.url") == 3
    changes = json.loads((tmp_path / "out/run/run.json").read_text())["changes"]
    assert [change["setting"] for change in changes] == ["max_steps"]


@pytest.mark.slow
def test_sac_resumes_with_a_rotated_key_and_not_with_a_mask(tmp_path, monkeypatch, capfd):
    given = []

    def make(password):
        given.append(password)
        return Toy()

    spec = gymnasium.envs.registration.EnvSpec("Keyed-v0", make, max_episode_steps=3)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    for steps in (2, 4):
        flags = f'--env Keyed-v0 --env_kwargs {{"password":"{key(steps)}"}} --total_steps {steps} --resume true'
        assert sac(tmp_path, flags) == 0
    assert main(["sac", "--config", str(tmp_path / "config.yaml")]) == 2
    assert sac(tmp_path / "other", f'--env Toy-v0 --env_kwargs {{"no_such_password":"{key(5)}"}}') == 2
    assert set(given) == {key(2), key(4)}
    assert files_with_keys(tmp_path) == []
    assert f"env_kwargs.password: {MASK} stands for a key" in printed_without_keys(capfd)


@pytest.mark.slow
def test_an_uncaught_error_shows_no_key(tmp_path):
    (tmp_path / "keyed.py").write_text(FAILING_ENV)
    command = [
        sys.executable,
        "-m",
        "grpo",
        "sac",
        "--env",
        "keyed:Keyed-v0",
        "--env_kwargs",
        f"{{password: {key(1)}}}",
    ]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True)
    assert f"PermissionError: refused {MASK}".encode() in ended.stderr
    assert not PLANTED.search(ended.stdout + ended.stderr)


def test_an_evaluation_whose_key_an_earlier_release_saved_goes_on_without_it(tmp_path, capfd):
    (code := tmp_path / "mine.py").write_text("def mine(completions, **_): return list(map(len, completions))")
    data = {"path": write_rows(tmp_path / "rows.jsonl", [{"prompt": "?", "chosen": "aa", "rejected": "b"}])}
    rewards = [{"function": f"{code}:mine", "options": {"api_key": key(1)}}]
    results("eval-reward", tmp_path / "out", data=data, rewards=rewards)
    record = tmp_path / "out/evaluation.json"
    record.write_text(record.read_text().replace(MASK, key(2)))
    assert files_with_keys(tmp_path / "out") == [record]
    results("eval-reward", tmp_path / "out", data=data, rewards=rewards)
    assert "Keeping the 1 examples" in printed_without_keys(capfd)
    assert files_with_keys(tmp_path / "out") == []


def test_a_report_hides_the_keys_that_an_earlier_release_saved(tmp_path):
    shutil.unpack_archive(STORED / "1004eb5.tar.xz", tmp_path, filter="data")
    for name in ("full", "eval"):
        config = yaml.safe_load((tmp_path / name / "config.yaml").read_text())
        config["rewards"][0]["options"] = {"api_key": key(1)}
        config["rollout"]["vllm"]["extra_args"] = ["--api-key", key(2)]
        (tmp_path / name / "config.yaml").write_text(yaml.safe_dump(config))
    facts = json.loads((tmp_path / "full/run.json").read_text())
    facts["changes"] = [{"step": 1, "setting": "rollout.vllm.extra_args", "from": [], "to": ["--api-key", key(2)]}]
    (tmp_path / "full/run.json").write_text(json.dumps(facts))
    page = tmp_path / "report.html"
    assert main(["report", str(tmp_path / "full"), str(tmp_path / "eval"), "--output", str(page)]) == 0
    assert "--api-key" in page.read_text() and not PLANTED.search(page.read_bytes())


def test_a_servers_log_holds_no_key_even_if_it_lists_its_arguments(tmp_path):
    words = ["--api-key", key(1), "--loader-config", json.dumps({"secret_key": key(2)})]
    GRPOConfig(rollout={"vllm": {"extra_args": words}})
    host = Managed("server", ["/bin/echo", *words], {}, tmp_path / "log")
    host.start()
    wait_for(lambda: host.exit_status() is not None)
    host.stop()
    assert (tmp_path / "log").read_text().count("--loader-config") == 2
    assert files_with_keys(tmp_path) == []
