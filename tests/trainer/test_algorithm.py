"""Advantages, and users' own functions."""

import re
from statistics import pstdev, stdev

import numpy as np
import pytest
import torch

from grpo import GRPOConfig
from grpo.algorithms.advantages import AdvantageEstimator
from grpo.algorithms.filters import choose_filter
from grpo.records import Group
from grpo.runtime.config import validate
from grpo.runtime.errors import RunError, UserError
from tests import tiny
from tests.algorithms.test_grpo import gradient_of_step, make_groups, make_grpo, plain_loss
from tests.runs import ROOT, metrics, rollouts, train

# Each response's two scores, whose weights are 1 and 2. The totals are 1, 2, 6; then 3, 3 and missing.
SCORES = [[(1, 0), (0, 1), (2, 2)], [(3, None), (3, None), None]]


def advantages(scores=SCORES, **loss):
    batch = []
    for group in scores:
        rewards = [pair and pair[0] + 2 * (pair[1] or 0) for pair in group]
        responses = [
            # Where one function fails, the other's score is still on record.
            tiny.make_trajectory([1], [2], reward=reward, scores=dict(zip("ab", pair or (9, None), strict=True)))
            for reward, pair in zip(rewards, group, strict=True)
        ]
        batch.append(Group(0, 0, 0, tuple(responses)))
    return [group.advantages for group in AdvantageEstimator(GRPOConfig(loss=loss).loss, {"a": 1, "b": 2})(batch)]


@pytest.fixture
def written(tmp_path):
    def write(code, name="f"):
        (tmp_path / "mine.py").write_text(code)
        return f"{tmp_path}/mine.py:{name}"

    return write


def from_the_manual(name):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/algorithm.md").read_text(), re.DOTALL)
    return next(block for block in blocks if f"def {name}(" in block)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        ({}, np.array([-2, -1, 3]) / pstdev([1, 2, 6])),
        ({"scale_rewards": "batch", "reward_std": "sample"}, np.array([-2, -1, 3]) / (stdev([1, 2, 6, 3, 3]) + 1e-4)),
        ({"advantage": "leave_one_out", "scale_rewards": "none"}, [1 - 4, 2 - 3.5, 6 - 1.5]),
    ],
)
def test_built_in_advantages(loss, expected):
    assert advantages(**loss) == [pytest.approx(list(expected), rel=1e-7), [0, 0, None]]


def test_each_reward_can_be_normalised_alone():
    # Both functions have a deviation of 1 in the first group: (0, -1, 1) + 2 (-1, 0, 1).
    summed = np.array([-2, -1, 3]) / (1 + 1e-4)
    found = advantages(multi_objective_aggregation="normalize_then_sum", reward_std="sample")
    assert found == [pytest.approx(list(summed / (stdev([*summed, 0, 0]) + 1e-4)), rel=1e-9), [0, 0, None]]


def test_the_manuals_estimator(written):
    found = advantages(advantage=written(from_the_manual("above_median"), "above_median"))
    assert found == [[-1, 0, 4], [0, 0, None]]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("rewards[0]", r"must return an array of the rewards' shape, \[2, 3\]"),
        ("'good'", "must return an array"),
        ("rewards - rewards.mean()", "must return a finite advantage"),
        ("1 / 0", "raised:.*line 1.*ZeroDivisionError"),
    ],
)
def test_a_faulty_estimator_is_named(written, body, message):
    with pytest.raises(RunError, match=f"(?s)loss.advantage: .*mine.py:f {message}"):
        advantages(advantage=written(f"def f(rewards): return {body}"))


@pytest.mark.parametrize(
    ("section", "key", "code", "message"),
    [
        ("loss", "type", "def g(ratio): pass", "has no function 'f'"),
        ("loss", "type", "def f(log_probs): pass", "needs 'log_probs'. It can take, by name: ratio, logprobs"),
        ("loss", "type", "def f(ratio): return ratio.mean()", "must return a tensor with a loss for each"),
        ("loss", "type", "def f(ratio): return ratio.detach()", "must return losses that have a gradient"),
        ("loss", "type", "def f(ratio): return ratio.clip_it()", "raised:.*clip_it"),
        ("loss", "advantage", "def f(**kwargs): pass", "names no argument"),
        ("rollout", "group_filter", "async def f(rewards): pass", "is async"),
    ],
)
def test_mistakes_show_before_the_model_loads(section, key, code, message, written, tiny_model, tmp_path, no_weights):
    with pytest.raises(UserError, match=f"(?s){section}.{key}: .*mine.py.* {message}"):
        train(tiny_model, tmp_path / "run", **{section: {key: written(code)}})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": {"type": "ppo"}}, "loss.type = 'ppo': .*'dapo'.*file.py:function"),
        ({"loss": {"advantage": "a.py:f", "scale_rewards": "batch"}}, "used as it is returned"),
        ({"loss": {"advantage": "leave_one_out", "multi_objective_aggregation": "normalize_then_sum"}}, "group_mean"),
        ({"rollout": {"group_filter_reward": "acc"}}, "'acc' is none of the rewards: accuracy"),
    ],
)
def test_wrong_settings(settings, message):
    with pytest.raises(UserError, match=message):
        choose_filter(validate(GRPOConfig, settings).rollout, ["accuracy"])


@pytest.mark.parametrize("budget", [1, 10_000])
def test_a_custom_loss_can_be_grpo_with_a_kl_term(written, budget):
    code = """
def f(ratio, advantages, logprobs, ref_logprobs, mean_length):
    gap = ref_logprobs - logprobs
    return (0.5 * (gap.exp() - gap - 1) - ratio * advantages) * mean_length / len(ratio)
"""
    model, reference = tiny.make_model(), tiny.make_model()
    reference.load_state_dict(model.state_dict())
    learner = make_grpo(model, {"type": written(code)}, tokens_per_micro_batch=budget)
    with torch.no_grad():
        model.lm_head.weight.mul_(1.5)
    groups = make_groups(model)  # one is flat, and has only the KL term's gradient
    plain_loss(model, groups, "grpo", reference, 0.5).backward()
    expected = tiny.take_gradient(model)
    assert tiny.relative_error(gradient_of_step(learner, groups)[0], expected) < 1e-5


def test_a_custom_loss_gets_the_entropys_gradient(written):
    models = tiny.make_model(), tiny.make_model()
    groups = make_groups(models[0], [[1, 1, 1]] * 4)
    own = make_grpo(models[0], {"type": written("def f(entropy): return -0.1 * entropy")})
    expected = gradient_of_step(make_grpo(models[1], {"entropy_coef": 0.1}), groups)[0]
    assert tiny.relative_error(gradient_of_step(own, groups)[0], expected) < 1e-5


def test_the_manuals_loss_trains_on_the_logged_advantages(written, tiny_model, tmp_path):
    code, folder = from_the_manual("loss"), tmp_path / "run"
    assert len(code.splitlines()) < 20
    train(tiny_model, folder, max_steps=1, loss={"type": written(code, "loss"), "scale_rewards": "batch"})
    rows, model = rollouts(folder), tiny.make_model(tie_word_embeddings=True)
    rewards = np.array([row["reward"] for row in rows]).reshape(2, 4)
    expected = (rewards - rewards.mean(1, keepdims=True)) / rewards.std()
    assert [row["advantage"] for row in rows] == pytest.approx(list(expected.flat), rel=1e-5)
    # At r = 1 the gate's slope is 1, which leaves the plain policy gradient.
    terms = [row["advantage"] * tiny.plain_logprobs(model, row["prompt_ids"], row["completion_ids"]) for row in rows]
    torch.cat(terms).mean().backward()
    assert metrics(folder)[0]["grad_norm"] == pytest.approx(tiny.take_gradient(model).norm().item(), rel=1e-4)
