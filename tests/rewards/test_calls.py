"""What a reward function is called with."""

from functools import partial

import pytest

from grpo.rewards import length, tag_count
from grpo.rewards.functions import resolve_rewards
from grpo.runtime.errors import UserError
from tests.rewards.scoring import score_group


def scores(*args, **options):
    return [response.reward for response in score_group(*args, **options)]


def scaled(factor, completions, bonus=0, **_):
    return [factor * len(text) + bonus for text in completions]


def test_a_column_does_not_replace_what_a_partial_has_fixed():
    columns = {"factor": 100, "bonus": 100}
    assert scores([partial(scaled, factor=2, bonus=1)], ["a", "bb"], columns) == [3, 5]
    assert scores([partial(scaled, 2, bonus=1)], ["a", "bb"], columns) == [3, 5]


def test_a_column_does_not_replace_a_built_in_rewards_option():
    assert scores([tag_count], ["<think></think>"], {"tags": ["algebra"]}) == [0.5]


@pytest.mark.parametrize("names", [("r", "r_3", "r"), ("r", "r", "r_2"), ("r_3", "r_3_3", "r_3"), ("r", "r", "r")])
def test_rewards_with_like_names_all_count(names):
    functions = [lambda: [1], lambda: [10], lambda: [100]]
    for function, name in zip(functions, names, strict=True):
        function.__name__ = name
    (response,) = score_group(functions, ["a"])
    assert response.reward == 111
    assert list(response.scores.values()) == [1, 10, 100]


def test_rewards_that_log_the_same_column_both_keep_it():
    def first(log_extra):
        log_extra("why", ["short"])
        return [1]

    def second(log_extra):
        log_extra("why", ["rude"])
        return [1]

    assert score_group([first, second], ["a"])[0].extras == {"why": "short", "second/why": "rude"}


@pytest.mark.parametrize("column", ["prompts", "completions", "completion_ids", "trainer_state", "log_metric"])
def test_a_column_that_a_keyword_would_hide_is_refused(column):
    own, built_in, indifferent = resolve_rewards([lambda **_: [1], length, lambda answer: [1]])
    with pytest.raises(UserError, match=f"rows.csv has a column '{column}'.*Rename"):
        own.check(["prompt", "answer", column], "rows.csv")
    own.check(["answer", column], "rows.csv", prompt_column=column)
    built_in.check(["prompt", "answer", column], "rows.csv")
    indifferent.check(["prompt", "answer", column], "rows.csv")


def test_a_column_that_an_environments_reward_would_hide_is_refused():
    (reward,) = resolve_rewards([lambda env_reward: env_reward])
    reward.check(["prompt", "env_reward"], "rows.csv")
    with pytest.raises(UserError, match="has a column 'env_reward'"):
        reward.check(["prompt", "env_reward", "env_reward"], "rows.csv")
