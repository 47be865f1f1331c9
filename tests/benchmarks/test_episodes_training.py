"""The tokens that the learner computes for long episodes, and the benchmark's two sides."""

from functools import partial
from itertools import chain
from types import SimpleNamespace

import pytest
import torch

from benchmarks.episodes_training import (
    SHAPES,
    Shape,
    as_sequences,
    make_calls,
    measured,
    our_pass,
    plain_pass,
    tokens_computed,
)
from grpo import GRPOConfig, Learner
from grpo.learner.budget import TokenBudget
from grpo.learner.config import OptimConfig
from grpo.models.packing import pack, tree_tokens
from tests.tiny import make_model, make_tokenizer, relative_error

SHORT = {"prompt": 20, "message": 5}
ONE_SEQUENCE = Shape(thinking=0, written=3, **SHORT)
BRANCHED = Shape(thinking=2, written=3, **SHORT)


def make_learner():
    return Learner(make_model(max_position_embeddings=2048), GRPOConfig(precision="fp32"), tokenizer=make_tokenizer())


def distinct_tokens(shape, turns):
    """Of a group of four. Nothing reads the last token of a sequence, and a branch's kept reply is read again later."""
    if not shape.thinking:
        return shape.prompt + 4 * (turns * (shape.message + shape.written) - 1)
    kept = shape.written - shape.thinking
    return shape.prompt + 4 * (turns * (shape.message + shape.written - 1) + (turns - 1) * kept)


@pytest.mark.parametrize("shape", [ONE_SEQUENCE, BRANCHED])
def test_each_token_is_computed_once_and_ten_times_the_turns_take_ten_times_the_tokens(shape):
    learner = make_learner()
    few, many = (tokens_computed(learner, shape, turns) for turns in (10, 100))
    for tokens, turns in ((few, 10), (many, 100)):
        assert 0.99 * distinct_tokens(shape, turns) < tokens <= distinct_tokens(shape, turns)  # some agree by chance
    assert many <= 10 * few


@pytest.mark.parametrize("shape", [BRANCHED, Shape(thinking=20, written=21, **SHORT)])
def test_on_a_cpu_the_tokens_stay_linear_however_little_fits(shape, monkeypatch):
    monkeypatch.setattr("grpo.learner.budget._CPU_ACTIVATION_BYTES", 1)
    assert 1 < tokens_computed(make_learner(), shape, 100) / distinct_tokens(shape, 100) < 2


@pytest.mark.parametrize(("tokens_that_fit", "most_waste"), [(10**6, 1.01), (1000, 6)])
def test_on_a_gpu_branches_share_passes_past_the_usual_budget(tokens_that_fit, most_waste, monkeypatch):
    """The longest context has 18,190 tokens. A pass for each branch would compute 100 times the tree."""
    monkeypatch.setattr("grpo.learner.budget.working_memory", lambda *_: 100 * tokens_that_fit)
    survey = SimpleNamespace(state_bytes=0)
    policy = SimpleNamespace(fast=True, device=torch.device("cuda"), head_chunk_bytes=0, survey=survey)
    sharding = SimpleNamespace(policy=policy, gradient_bytes=0, optimizer_bytes_to_come=0)
    samples = make_calls(SHAPES["every turn a branch"], turns=300)[0]
    budget = TokenBudget(sharding, OptimConfig(), bytes_per_token=100, can_repeat=True).tokens(samples)
    sizes = [len(batch.tree.ids) for batch in pack(samples, budget)]
    assert max(sizes) <= max(tokens_that_fit, len(samples[-1].ids))
    assert sum(sizes) < most_waste * tree_tokens(samples)


@pytest.mark.parametrize("shape", [ONE_SEQUENCE, BRANCHED])
def test_both_sides_of_the_benchmark_give_the_same_gradient(shape):
    episodes = make_calls(shape, turns=4)
    calls = list(chain.from_iterable(episodes))
    plain = make_model(max_position_embeddings=2048)
    theirs = measured(plain, partial(plain_pass, plain, calls, batch_tokens=100))
    assert theirs.tokens == sum(len(call.ids) - 1 for call in calls)
    assert relative_error(our_pass(make_learner(), as_sequences(shape, episodes)).gradient, theirs.gradient) < 1e-5
