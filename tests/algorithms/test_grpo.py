"""GRPO on the learner, against the papers' objectives in plain transformers."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from grpo import GRPOConfig, Learner
from grpo.algorithms.advantages import AdvantageEstimator
from grpo.algorithms.config import LossConfig
from grpo.algorithms.custom_loss import custom_loss
from grpo.algorithms.grpo import GRPO
from grpo.algorithms.mini_batch import mini_batch
from grpo.learner.sharding.replicated import Replicated
from grpo.records import Group
from grpo.runtime.errors import RunError
from tests import tiny
from tests.tiny import make_model, make_trajectory, plain_logprobs, random_ids, relative_error

REWARDS = [[1, 0, 0], [0.35, 0.35, 0.35], [2, None, -1], [0, 3, 1]]
LENGTHS = [[1, 60, 3], [9, 2, 30], [17, 40, 1], [5, 5, 22]]


def as_groups(trajectories):
    """A group of each list, with the default advantages."""
    groups = [Group(number, number, 0, tuple(own)) for number, own in enumerate(trajectories)]
    return AdvantageEstimator(LossConfig(), {})(groups)


def make_groups(model, rewards=REWARDS):
    generator = np.random.default_rng(0)
    lead = random_ids(generator, 10)
    groups = []
    for number, (scores, lengths) in enumerate(zip(rewards, LENGTHS, strict=True)):
        prompt = np.concatenate([lead, random_ids(generator, 3 + number)])
        groups.append([])
        for reward, length in zip(scores, lengths, strict=True):
            ids = random_ids(generator, length)
            logprobs = plain_logprobs(model, prompt, ids).detach().cpu()
            groups[-1].append(make_trajectory(prompt, ids, logprobs=logprobs, reward=reward))
    return as_groups(groups)


def changed(groups, change):
    """The groups, with `change` applied to each trajectory."""
    return [replace(group, trajectories=tuple(map(change, group.trajectories))) for group in groups]


def with_advantages_times(groups, factor):
    return changed(groups, lambda one: replace(one, advantage=one.advantage and factor * one.advantage))


def make_grpo(model, loss=None, precision="fp32", rollout=None, is_truncated=False, **optim):
    config = GRPOConfig(
        loss=loss,
        precision=precision,
        optim={"learning_rate": 1e-3, **optim},
        rollout={"max_completion_length": 64, **(rollout or {})},
    )
    learner = Learner(model, config, tokenizer=tiny.make_tokenizer(), max_length=200)
    return GRPO(learner, config.loss, custom_loss(config.loss), is_truncated)


def gradient_of_step(grpo, groups):
    """Also returns the step's metrics."""
    found = []
    metrics = grpo.learn(groups, 0, before_update=lambda: found.append(tiny.take_gradient(grpo.learner.model)))
    return found[0], metrics


def plain_loss(model, groups, kind="dapo", reference=None, beta=0.0):
    """The papers' objectives, one unpadded response at a time. The sampler's log-probs are the old ones."""
    pairs = [(one.sequences[0], one.advantage) for group in groups for one in group.trajectories]
    terms = []
    for response, advantage in (pair for pair in pairs if pair[1] is not None):
        logprobs = plain_logprobs(model, response.prompt_ids, response.ids)
        log_ratio = logprobs - torch.from_numpy(response.logprobs).to(logprobs.device)
        ratio = (log_ratio.mean().expand_as(log_ratio) if kind == "gspo" else log_ratio).exp()
        term = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        if kind == "cispo":
            term = -ratio.detach().clamp(0.8, 1.2) * advantage * logprobs
        if beta:
            gap = plain_logprobs(reference, response.prompt_ids, response.ids).detach() - logprobs
            term = term + beta * (gap.exp() - gap - 1)
        terms.append(term)
    if kind in ("grpo", "gspo"):
        return torch.stack([term.mean() for term in terms]).mean()
    return torch.cat(terms).sum() / (64 * len(terms) if kind == "dr_grpo" else sum(map(len, terms)))


@pytest.mark.parametrize("kind", ["grpo", "dapo", "dr_grpo", "gspo", "cispo"])
@pytest.mark.parametrize("architecture", ["mistral", "mamba"])
def test_the_gradient_depends_on_the_batch_alone(kind, architecture, monkeypatch):
    model = make_model(architecture)
    groups, grpo = make_groups(model), make_grpo(model, {"type": kind}, learning_rate=0)
    loss = plain_loss(model, groups, kind)
    loss.backward()
    expected = tiny.take_gradient(model)
    for budget, skip_flat in ((1, True), (40, False), (90, True), (10_000, True)):
        grpo.learner.config.optim.tokens_per_micro_batch = budget
        monkeypatch.setattr("grpo.algorithms.mini_batch._is_zero_without_advantage", lambda _, skip=skip_flat: skip)
        gradient, figures = gradient_of_step(grpo, groups)
        assert relative_error(gradient, expected) < 1e-5
        assert figures["loss"] == pytest.approx(loss.item(), abs=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_passes_with_and_without_a_gradient_give_the_same_bits(precision):
    """Or the first step's KL would be noise. The model is wide enough for oneDNN, and has biases."""
    model = make_model("qwen2", hidden_size=128, intermediate_size=128)
    groups = make_groups(model)
    assert make_grpo(model, {"beta": 0.1}, precision).learn(groups, 0)["kl"] == 0


def test_flat_groups_get_no_pass_but_stay_in_the_normaliser():
    batch = mini_batch(make_groups(make_model()), LossConfig(), 64)
    assert sorted(len(response.ids) for response in batch.left_out) == [2, 9, 30]
    assert (batch.totals.responses, batch.totals.tokens) == (11, sum(map(sum, LENGTHS)) - 40)


@pytest.mark.parametrize(
    ("loss", "iterations", "mini_batches"),
    [
        ({}, 1, 1),
        ({}, 3, 1),
        ({"type": "gspo"}, 1, 2),
        ({"type": "grpo", "beta": 0.5}, 2, 2),
        ({"type": "cispo"}, 2, 1),
    ],
)
def test_steps_equal_a_plain_training_loop(loss, iterations, mini_batches):
    """The second step has only flat groups, where momentum and the KL term must still move the weights."""
    # A large epsilon keeps Adam from magnifying rounding.
    adam = {"learning_rate": 0.3, "adam_epsilon": 1.0, "weight_decay": 0.01, "max_grad_norm": 0.5}
    model = make_model()
    grpo = make_grpo(model, loss, num_iterations=iterations, num_mini_batches=mini_batches, **adam)
    plain, start = copy.deepcopy(model), copy.deepcopy(model)
    decays = [{"params": [weight], "weight_decay": 0.01 * (weight.ndim > 1)} for weight in plain.parameters()]
    optimizer = torch.optim.AdamW(decays, lr=0.3, eps=1.0)
    for version, rewards in enumerate([REWARDS, [[1, 1, 1]] * 4, REWARDS]):
        groups, norms = make_groups(plain, rewards), []
        for index in [*range(mini_batches)] * iterations:
            plain_loss(plain, groups[index::mini_batches], loss.get("type"), start, loss.get("beta")).backward()
            norms.append(torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5).item())
            optimizer.step()
            optimizer.zero_grad()
        figures = grpo.learn(groups, version)
        assert figures["grad_norm"] == pytest.approx(np.mean(norms), rel=1e-3)
        ours, theirs, origin = (torch.nn.utils.parameters_to_vector(one.parameters()) for one in (model, plain, start))
        assert relative_error(ours - origin, theirs - origin) < 1e-3
    if iterations > 1:
        assert figures["clip_ratio/region_mean"] > 0


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ("constant", [0, 0.5, 1, 1, 1]),
        ("linear", [0, 0.5, 1, 73 / 98, 0.5]),
        ("cosine", [0, 0.5, 1, (1 + math.cos(math.pi * 25 / 98)) / 2, 0.5]),
    ],
)
def test_schedules_warm_up(schedule, factors):
    model = make_model()
    groups, grpo = make_groups(model), make_grpo(model, lr_scheduler_type=schedule, warmup_steps=2)
    rates = []
    for version in (0, 1, 2, 27, 51):
        before = model.lm_head.weight.clone()
        rates.append(grpo.learn(groups, version)["learning_rate"])
        assert model.lm_head.weight.equal(before) == (version == 0)
    assert rates == pytest.approx([1e-3 * factor for factor in factors])


def test_an_entropy_bonus_trains_flat_groups_towards_more_entropy():
    model = make_model()
    groups, grpo = make_groups(model, [[1, 1, 1]] * 4), make_grpo(model, {"entropy_coef": 0.1})
    first, second = (grpo.learn(groups, version) for version in (0, 1))
    assert first["loss"] == pytest.approx(-0.1 * first["entropy"])
    assert second["entropy"] > first["entropy"]


@pytest.mark.parametrize("fault", ["sampler", "gradient"])
def test_a_nan_never_reaches_the_weights(fault):
    model = make_model()
    groups, grpo, before = make_groups(model), make_grpo(model), copy.deepcopy(model.state_dict())
    if fault == "sampler":
        groups[0].trajectories[1].sequences[0].logprobs[7] = math.nan
    else:
        model.model.norm.weight.register_hook(lambda gradient: gradient * math.inf)
    assert grpo.learn(groups, 0)["skipped_updates"] == 1
    assert all(weight.equal(before[name]) for name, weight in model.state_dict().items())
    assert not grpo.learner.sharding.optimizer.state
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize(("kind", "share"), [("dapo", 1), ("grpo", 10 / 11), ("dr_grpo", 10 / 11)])
def test_a_masked_response_counts_as_one_of_no_tokens(kind, share):
    model = make_model()
    groups = changed(
        make_groups(model), lambda one: one if one.sampled_tokens == 60 else replace(one, finish_reason="stop")
    )
    without = changed(groups, lambda one: replace(one, advantage=None) if one.sampled_tokens == 60 else one)
    (share * plain_loss(model, without, kind)).backward()
    expected = tiny.take_gradient(model)
    grpo = make_grpo(model, {"type": kind, "mask_truncated_completions": True})
    assert relative_error(gradient_of_step(grpo, groups)[0], expected) < 1e-5


def test_a_step_with_every_response_masked_has_a_zero_gradient():
    model = make_model()
    grpo = make_grpo(model, {"mask_truncated_completions": True, "beta": 0.1})
    figures = grpo.learn(make_groups(model), 0)
    assert (figures["loss"], figures["grad_norm"], figures["skipped_updates"]) == (0, 0, 0)


def run_out_of_memory(grpo, error, most_tokens, from_pass=0):
    """Fails large passes after their backward pass, which leaves a gradient behind. Returns the failures' sizes."""
    sizes, failures, backward = [], [], grpo.learner.sharding.backward
    grpo.learner.sharding.policy.register_forward_pre_hook(
        lambda _, arguments: sizes.append(len(arguments[0].tree.ids))
    )

    def failing(loss, scale):
        backward(loss, scale)
        if sizes[-1] > most_tokens and len(sizes) > from_pass:
            failures.append(sizes[-1])
            raise error

    grpo.learner.sharding.backward = failing
    return failures


def cpu_allocation_error():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**58, dtype=torch.uint8)
    return caught.value


# Passes 1 to 3 give the reference's and the old log-probs, and 4 is the first update's.
@pytest.mark.parametrize(("error", "from_pass"), [(torch.OutOfMemoryError(), 0), (cpu_allocation_error(), 5)])
def test_running_out_of_memory_changes_only_the_budget(error, from_pass):
    optim = {"learning_rate": 0.3, "adam_epsilon": 1.0, "num_iterations": 2, "num_mini_batches": 2}
    start = make_model()
    models = [copy.deepcopy(start), copy.deepcopy(start)]
    short, roomy = (make_grpo(one, {"beta": 0.5}, tokens_per_micro_batch=1000, **optim) for one in models)
    failures, groups = run_out_of_memory(short, error, 75, from_pass), make_groups(start)
    for version in (0, 1):
        assert short.learn(groups, version) == pytest.approx(roomy.learn(groups, version), rel=1e-3, abs=1e-5)
        assert len(failures) == 1
    ours, theirs, origin = (torch.nn.utils.parameters_to_vector(one.parameters()).cpu() for one in (*models, start))
    assert relative_error(ours - origin, theirs - origin) < 1e-4


@pytest.mark.parametrize(
    ("error", "is_replicated", "raised", "message"),
    [
        (torch.OutOfMemoryError(), True, RunError, "with one response in it.*activation_checkpointing"),
        (torch.OutOfMemoryError(), False, RunError, r"Resume with optim.tokens_per_micro_batch \d+"),
        (RuntimeError("another fault"), True, RuntimeError, "^another fault$"),
    ],
)
def test_a_pass_that_cannot_be_repeated_stops_the_run(error, is_replicated, raised, message, monkeypatch):
    monkeypatch.setattr(Replicated, "is_replicated", is_replicated)
    monkeypatch.setattr("grpo.learner.passes.memory_of", lambda _: None)  # as when trials did not foresee it
    model = make_model()
    grpo = make_grpo(model)
    run_out_of_memory(grpo, error, 50)
    with pytest.raises(raised, match=message):
        grpo.learn(make_groups(model), 0)
    assert not grpo.learner.sharding.optimizer.state
    assert all(weight.grad is None for weight in model.parameters())
