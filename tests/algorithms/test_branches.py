"""GRPO on episodes of several sequences, against plain transformers on one call at a time."""

import copy
import math
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from tests import tiny
from tests.algorithms.test_grpo import as_groups, changed, gradient_of_step, make_grpo
from tests.branching import episode, sequence
from tests.tiny import make_model, make_sequence, plain_distributions, random_ids, relative_error

REWARDS = [[1, 0, 0.2], [0.5, 0.5, 0.5], [2, None, -1], [0, 3, 1]]
TURNS = [[1, 5, 3], [2, 4, 1], [4, 2, 3], [3, 3, 5]]
CUSTOM_LOSS = """
def loss(ratio, advantages, entropy, mean_length):
    return -ratio**2 * advantages * mean_length / 20 - 0.1 * entropy
"""
LOSSES = [
    {"type": "grpo"},
    {"type": "dapo"},
    {"type": "dr_grpo"},
    {"type": "gspo"},
    {"type": "cispo"},
    {"type": "dapo", "importance_sampling_level": "sequence"},
    {"type": "custom"},
    {"type": "custom", "importance_sampling_level": "sequence"},
    {"type": "grpo", "beta": 0.5, "use_bias_correction_kl": True},
    {"type": "gspo", "beta": 0.5, "entropy_coef": 0.1},
    {"type": "grpo", "mask_truncated_completions": True},
    {"type": "dapo", "mask_truncated_completions": True},
]


def as_sampled(model, prompt_ids, ids, loss_mask):
    logprobs = tiny.plain_logprobs(model, prompt_ids, ids).detach().numpy() * loss_mask
    return make_sequence(prompt_ids, ids, loss_mask, logprobs)


def make_groups(model):
    """Episodes of one sequence, whose turns differ in length. Those of five turns were cut off."""
    generator = np.random.default_rng(0)
    groups = []
    for rewards, counts in zip(REWARDS, TURNS, strict=True):
        prompt_ids = random_ids(generator, 9)
        groups.append([])
        for reward, turns in zip(rewards, counts, strict=True):
            lengths = generator.integers(1, 9, size=2 * turns - 1)
            loss_mask = np.repeat(np.arange(len(lengths)) % 2 == 0, lengths)
            whole = as_sampled(model, prompt_ids, random_ids(generator, len(loss_mask)), loss_mask)
            groups[-1].append(episode(whole, reward=reward, finish_reason="length" if turns == 5 else "stop"))
    return as_groups(groups)


def cut(trajectory, turns_per_branch):
    """The same calls, as branches that each have all of their context in their prompt."""
    (whole,) = trajectory.sequences
    starts = np.flatnonzero(np.diff(whole.loss_mask.astype(int), prepend=0) == 1)[::turns_per_branch]
    branches = [
        make_sequence(
            [*whole.prompt_ids, *whole.ids[:start]],
            whole.ids[start:stop],
            whole.loss_mask[start:stop],
            whole.logprobs[start:stop],
        )
        for start, stop in pairwise([*starts, len(whole.ids)])
    ]
    return replace(trajectory, sequences=tuple(branches))


def plain_terms(model, reference, branch, advantage, mean_length, settings):
    """The loss and the entropy of each token that the policy wrote in one sequence."""
    written = torch.from_numpy(branch.loss_mask)
    distributions = plain_distributions(model, branch.prompt_ids, branch.ids).cpu()[written]
    logprobs = distributions[range(len(distributions)), branch.ids[branch.loss_mask].tolist()]
    entropy = -(distributions.exp() * distributions).sum(-1)
    log_ratio = logprobs - torch.from_numpy(branch.logprobs)[written]
    is_per_sequence = settings["type"] == "gspo" or "importance_sampling_level" in settings
    ratio = (log_ratio.mean().expand_as(log_ratio) if is_per_sequence else log_ratio).exp()
    terms = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    if settings["type"] == "cispo":
        terms = -ratio.detach().clamp(0.8, 1.2) * advantage * logprobs
    if settings["type"] == "custom":
        terms = -(ratio**2) * advantage * mean_length / 20 - 0.1 * entropy
    gap = tiny.plain_logprobs(reference, branch.prompt_ids, branch.ids).detach()[written] - logprobs
    kl = (gap.exp() - gap - 1) * (log_ratio.exp() if settings.get("use_bias_correction_kl") else 1)
    return terms + settings.get("beta", 0) * kl, entropy


def plain_loss(model, reference, groups, settings):
    scored = [one for group in groups for one in group.trajectories if one.reward is not None]
    kept = [one for one in scored if one.finish_reason == "stop" or "mask_truncated_completions" not in settings]
    tokens = sum(int(branch.loss_mask.sum()) for one in kept for branch in one.sequences)
    loss = 0
    for one in kept:
        parts = [plain_terms(model, reference, b, one.advantage, tokens / len(scored), settings) for b in one.sequences]
        terms, entropy = map(torch.cat, zip(*parts, strict=True))
        by_episode = len(terms) * len(scored)
        divisor = {"grpo": by_episode, "gspo": by_episode, "dr_grpo": 64 * len(scored)}.get(settings["type"], tokens)
        loss = loss + terms.sum() / divisor - settings.get("entropy_coef", 0) * entropy.sum() / tokens
    return loss


def grpo_with(model, settings, folder, **optim):
    if settings["type"] == "custom":
        (folder / "own.py").write_text(CUSTOM_LOSS)
        settings = settings | {"type": f"{folder}/own.py:loss"}
    return make_grpo(model, settings, **optim)


@pytest.mark.parametrize("settings", LOSSES, ids=str)
def test_the_gradient_and_the_metrics_do_not_depend_on_the_cut(settings, tmp_path):
    model = make_model()
    reference = copy.deepcopy(model)
    grpo = grpo_with(model, settings, tmp_path, learning_rate=0)
    tiny.shake(model, 0.02)  # away from the reference
    groups = make_groups(model)
    loss = plain_loss(model, reference, groups, settings)
    loss.backward()
    expected = tiny.take_gradient(model)
    _, uncut = gradient_of_step(grpo, groups)
    for turns_per_branch, budget in ((1, 1), (1, 10_000), (2, 60)):
        grpo.learner.config.optim.tokens_per_micro_batch = budget
        gradient, metrics = gradient_of_step(grpo, changed(groups, lambda one, n=turns_per_branch: cut(one, n)))
        assert relative_error(gradient, expected) < 1e-5
        assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
        assert metrics == pytest.approx(uncut, abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "is_per_branch"), [({"type": "grpo", "beta": 0.5}, False), ({"type": "gspo"}, True)], ids=str
)
def test_several_updates_equal_a_plain_training_loop(settings, is_per_branch, tmp_path):
    """After the first update the ratios are not 1, and a ratio of sequences is each branch's own."""
    model = make_model()
    plain = copy.deepcopy(model)
    start = copy.deepcopy(model)
    adam = {"learning_rate": 0.3, "adam_epsilon": 1.0, "max_grad_norm": 0}
    grpo = grpo_with(model, settings, tmp_path, num_iterations=2, num_mini_batches=2, tokens_per_micro_batch=40, **adam)
    whole = make_groups(model)
    branched = changed(whole, lambda one: cut(one, 2))
    optimizer = torch.optim.AdamW(plain.parameters(), lr=0.3, eps=1.0, weight_decay=0)
    for index in (0, 1, 0, 1):
        plain_loss(plain, start, (branched if is_per_branch else whole)[index::2], settings).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert grpo.learn(branched, 0)["clip_ratio/region_mean"] > 0
    ours, theirs, origin = (
        torch.nn.utils.parameters_to_vector(one.parameters()).cpu() for one in (model, plain, start)
    )
    assert relative_error(ours - origin, theirs - origin) < 1e-3


@pytest.mark.parametrize("architecture", ["mistral", "qwen3_5_text", "qwen3_moe", "mamba"])
def test_branches_that_leave_their_parents_midway_are_trained_in_their_own_context(architecture):
    model = make_model(architecture)
    generator = np.random.default_rng(1)

    def forking(reward):
        first = as_sampled(model, np.arange(12), random_ids(generator, 9), np.arange(9) % 6 < 3)
        contexts = ([*first.prompt_ids, *first.ids[:2], 7], [5, 6], first.prompt_ids)  # an edit, a sub-agent, a retry
        later = [as_sampled(model, context, random_ids(generator, 4), np.ones(4, bool)) for context in contexts]
        return episode(first, *later, reward=reward)

    groups = as_groups([[forking(0), forking(1), forking(3)]])
    plain_loss(model, model, groups, {"type": "gspo"}).backward()
    expected = tiny.take_gradient(model)
    assert relative_error(gradient_of_step(make_grpo(model, {"type": "gspo"}), groups)[0], expected) < 1e-4


@pytest.mark.parametrize("rewards", [(0, 1, 3), (1, 1, 1)])
def test_an_episode_without_a_call_counts_as_a_response_of_no_tokens(rewards):
    model = make_model()
    written = [as_sampled(model, [1, 2], ids, np.ones(2, bool)) for ids in ([3, 4], [5, 6])]
    sequences = [sequence([], []), *written]
    (group,) = as_groups([[episode(one, reward=reward) for one, reward in zip(sequences, rewards, strict=True)]])
    metrics = make_grpo(model, {"type": "grpo"}).learn([group], 0)
    assert metrics["loss"] == pytest.approx(-sum(group.advantages[1:]) / 3, abs=1e-5)
    assert math.isfinite(metrics["grad_norm"])
