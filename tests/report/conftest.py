"""Real folders of each kind, made once."""

import pytest

from grpo.cli import main
from tests.evaluation.commands import results, write_rows
from tests.runs import ROWS, train

OURS = "tests.evaluation.functions"


@pytest.fixture(scope="package")
def trained(tiny_model, tmp_path_factory):
    """Four steps of two groups over seven prompts, so that the last step repeats one."""
    folder = tmp_path_factory.mktemp("runs") / "trained"
    rows = [row | {"level": number % 3} for number, row in enumerate(ROWS)]
    curriculum = {"parameters": {"level": {"min_value": 0, "max_value": 2, "integer": True}}}
    train(tiny_model, folder, rows=rows, max_steps=4, curriculum=curriculum, arguments={"eval_dataset": rows[:2]})
    return folder


@pytest.fixture(scope="package")
def evaluated(tiny_model, trained):
    settings = {"data": {"path": write_rows(trained.parent / "prompts.jsonl", ROWS)}, "rewards": [f"{OURS}:is_even"]}
    settings |= {"rollout": {"group_size": 4, "max_completion_length": 4}, "baseline": tiny_model}
    results("eval", trained.parent / "evaluated", model=str(trained / "final"), **settings)
    return trained.parent / "evaluated"


@pytest.fixture(scope="package")
def ranked(tmp_path_factory):
    """The reward is right about three pairs of four."""
    folder = tmp_path_factory.mktemp("runs") / "ranked"
    pairs = [("2", "1", "easy"), ("5", "0", "easy"), ("4", "3", "<i>hard"), ("1 <b>good", "7 <b>bad", "<i>hard")]
    rows = [{"prompt": "Q", "chosen": one, "rejected": other, "subset": subset} for one, other, subset in pairs]
    results(
        "eval-reward",
        folder,
        data={"path": write_rows(folder.parent / "pairs.jsonl", rows)},
        rewards=[f"{OURS}:stated"],
    )
    return folder


@pytest.fixture(scope="package")
def controlled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "controlled"
    flags = "--env Pendulum-v1 --total_steps 30 --logging_steps 10 --eval_episodes 1 --algorithm.learning_starts 10"
    assert main(["sac", "--output_dir", str(folder), "--algorithm.batch_size", "8", *flags.split()]) == 0
    return folder
