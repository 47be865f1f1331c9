"""Stored evaluations and checkpoints must go on recognising the built-in rewards, however their code is edited."""

from grpo.evaluation.digests import digests_of_rewards
from grpo.rewards.config import RewardConfig
from grpo.rewards.functions import resolve_rewards


def test_built_in_rewards_have_the_digests_that_stored_folders_hold():
    configs = [RewardConfig(function=f"grpo.rewards:{name}") for name in ("length", "math_answer")]
    assert digests_of_rewards(resolve_rewards(configs)) == {
        "the code of length": "546c9e4c17afb966",
        "the code of math_answer": "2652ecc96645b123",
        "the code behind length": "2c90b0b1c2d97f34",
        "the code behind math_answer": "2c90b0b1c2d97f34",
    }
