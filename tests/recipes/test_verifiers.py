"""The verifiers recipe, with the real package. It needs other versions of openai and mcp, and so its own process."""

import json
import os
import sys
from collections import Counter
from itertools import compress
from pathlib import Path

import pytest

from grpo.cli import main
from tests.ranks.launching import run
from tests.rollout.agents.scripted import save_scripted
from tests.rollout.agents.test_tools import FORMS, tool_tokenizer
from tests.runs import ROOT, metrics, read_lines, rollouts
from tests.tiny import make_tokenizer

PACKAGES = ROOT / ".venv/verifiers/site-packages"  # which `make verifiers` fills
TASKSETS = Path(__file__).with_name("tasksets")
ONE_STEP = "--max_steps 1 --data.eval_size 0 --scoring.workers 0 --rollout.max_completion_length 256"


@pytest.fixture
def python(tmp_path):
    """Runs Python in a user's folder, with verifiers and the task sets installed."""
    assert main(["recipes", str(tmp_path)]) == 0
    path = os.pathsep.join(map(str, [PACKAGES, TASKSETS, ROOT]))
    variables = os.environ | {"PYTHONPATH": path, "HOME": str(tmp_path)}  # verifiers works in ~/.cache
    return lambda *words, **options: run([sys.executable, *words], tmp_path, env=variables, **options)


def train(python, model, flags):
    words = f"-m grpo train --config recipes/verifiers.yaml {ONE_STEP} {flags}".split()
    return python(*words, "--model", model)


def test_a_game_is_one_sequence_with_its_own_reward_and_a_failure_has_none(python, tmp_path):
    python("recipes/verifiers_tasks.py", "adding", "{faulty: true}", "--size", "5")
    tokenizer = make_tokenizer()
    model = save_scripted(tmp_path / "model", tokenizer, {":": ["2"]})
    flags = "--episodes.max_turns 3 --rollout.group_size 7 --rollout.prompts_per_step 5 --episodes.pool_size 2"
    printed = train(python, model, flags)

    logged = rollouts(tmp_path / "runs/verifiers")
    own = read_lines(tmp_path / "log.jsonl")
    assert Counter(one["fault"] for one in own) == {None: 20, "game": 5, "reward": 5, "slow reward": 5}
    assert {one["reward"] for one in own if one["fault"]} == {0, 2}  # which must not pass for scores
    assert sum(row["reward"] is None for row in logged) == 15
    assert any(cause in printed for cause in ("the game broke", "the reward broke", "scoring_timeout"))

    scored = [row for row in logged if row["reward"] is not None]
    # A hit earns 2 and a turn costs 1/8. Three turns of 2 fall short of 7, and that game is scored as it stands.
    rewards = {3: -0.25, 4: 1.75, 5: -0.375, 6: 1.625, 7: -0.375}
    assert {one["target"]: one["reward"] for one in own if not one["fault"]} == rewards
    found = [(row["prompt"] + row["extras"]["messages"], row["reward"]) for row in scored]
    expected = [(one["messages"], one["reward"]) for one in own if not one["fault"]]
    assert sorted(found, key=repr) == sorted(expected, key=repr)

    assert metrics(tmp_path / "runs/verifiers")[-1]["episodes/branches"] == 1
    for row in scored:
        replies = [message["content"] for message in row["extras"]["messages"] if message["role"] == "user"]
        between = [f"<end>user:{reply}<end>assistant:" for reply in replies]
        assert tokenizer.decode(row["completion_ids"]) == "2</s>".join(["", *between, ""])
        trained = compress(row["completion_ids"], row["loss_mask"])
        assert tokenizer.decode(list(trained)) == "2</s>" * (len(replies) + 1)


def test_a_tasks_tools_are_served_and_its_maths_is_checked(python, tmp_path):
    python("recipes/verifiers_tasks.py", "doubling")
    calls = [{"name": "sums_triple", "arguments": {}}, {"name": "sums_double", "arguments": {"number": 21}}]
    said = "".join(f"<call>\n{json.dumps(call)}\n</call>" for call in calls)
    tokenizer = tool_tokenizer(FORMS["between tags"])
    tokenizer.add_tokens([said])
    model = save_scripted(tmp_path / "model", tokenizer, {":": [said]})
    flags = "--episodes.max_turns 3 --rollout.group_size 2 --rollout.prompts_per_step 1 --episodes.pool_size 1"
    train(python, model, flags)

    logged = rollouts(tmp_path / "runs/verifiers")
    assert [row["reward"] for row in logged] == [2, 2]  # the results of the last turn are never sent
    results = [message["content"] for message in logged[0]["extras"]["messages"] if message["role"] == "tool"]
    assert results == ["error: unknown tool 'sums_triple'", "42"] * 2
    assert metrics(tmp_path / "runs/verifiers")[-1]["episodes/branches"] == 1


@pytest.mark.parametrize(("taskset", "cause"), [("absent", "'absent' not found"), ("duel", "the roles first, second")])
def test_a_task_set_that_cannot_train_is_refused(python, taskset, cause):
    printed = python("recipes/verifiers_tasks.py", taskset, succeeds=False)
    assert cause in printed
    assert "Traceback" not in printed
