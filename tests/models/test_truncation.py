"""Log-probs that are taken after top-k and top-p, against transformers' own warpers and a real vLLM server."""

import copy

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, TopKLogitsWarper, TopPLogitsWarper

from grpo.models.truncation import Truncation
from tests import tiny
from tests.algorithms.test_grpo import as_groups, make_grpo
from tests.runs import metrics, rollouts, train
from tests.servers import TEMPERATURE

CUTS = [Truncation(0, 0.8), Truncation(5, 1), Truncation(20, 0.8)]


def truncated(logprobs, cut):
    if cut.top_k:
        logprobs = TopKLogitsWarper(cut.top_k)(None, logprobs)
    return TopPLogitsWarper(cut.top_p)(None, logprobs).log_softmax(-1)


@pytest.mark.parametrize("cut", [*CUTS, Truncation(0, 1e-6), Truncation(10_000, 0.99)], ids=str)
def test_the_kept_share_is_what_the_warpers_divide_by(cut):
    """From rows that keep one token to rows that keep thousands."""
    torch.manual_seed(0)
    logprobs = (torch.randn(12, 5000, dtype=torch.float64) * torch.logspace(-1, 1, 12)[:, None]).log_softmax(-1)
    expected = logprobs.amax(1) - truncated(logprobs, cut).amax(1)
    torch.testing.assert_close(cut.log_kept(logprobs.exp(), logprobs.argmax(1)), expected)


def test_a_sampled_token_past_the_cut_counts_as_kept():
    probabilities = torch.tensor([[0.5, 0.3, 0.15, 0.05]] * 2)
    for cut in (Truncation(0, 0.7), Truncation(2, 1)):
        assert cut.log_kept(probabilities, torch.tensor([1, 3])).exp().tolist() == pytest.approx([0.8, 0.85])


def groups_sampled_under(model, cut):
    """Returns them twice: with log-probs from before the cut, and from after it. The last group is flat."""
    versions = [], []
    prompt = tiny.random_ids(np.random.default_rng(0), 6)
    torch.manual_seed(0)
    for number, reward in enumerate([0, 1, 2, 0, 1, 1]):
        ids, before, after = [], [], []
        for _ in range(3 + number):
            whole = tiny.plain_distributions(model, prompt, [*ids, 0], TEMPERATURE)[-1:].detach()
            narrow = truncated(whole, cut)
            ids.append(narrow.exp().multinomial(1).item())
            before.append(whole[0, ids[-1]].item())
            after.append(narrow[0, ids[-1]].item())
        for trajectories, logprobs in zip(versions, (before, after), strict=True):
            trajectories.append(tiny.make_trajectory(prompt, ids, logprobs=logprobs, reward=reward))
    return [as_groups([trajectories[start : start + 2] for start in (0, 2, 4)]) for trajectories in versions]


@pytest.mark.parametrize(("kind", "updates"), [("llama", 1), ("llama", 2), ("bloom", 1)])
def test_a_step_is_the_same_whichever_log_probs_the_sampler_gives(kind, updates):
    """Bloom takes the plain path."""
    model = tiny.make_model(kind)
    cut = Truncation(20, 0.8)
    rollout = {"temperature": TEMPERATURE, "top_k": cut.top_k, "top_p": cut.top_p}
    optim = {"learning_rate": 1e-3, "adam_epsilon": 1.0, "num_mini_batches": updates, "num_iterations": updates}
    steps = []
    for groups, is_truncated in zip(groups_sampled_under(model, cut), (False, True), strict=True):
        grpo = make_grpo(copy.deepcopy(model), rollout=rollout, is_truncated=is_truncated, **optim)
        steps.append(grpo.learn(groups, 0))
    assert steps[1] == pytest.approx(steps[0], rel=1e-4, abs=1e-5)
    assert steps[1]["sampling/logprob_gap"] < 1e-5


@pytest.mark.parametrize("cut", CUTS, ids=str)
def test_through_vllm_the_gap_is_nil_and_the_gradient_unweighted(served_model, server, cut, tmp_path):
    rollout = {"temperature": TEMPERATURE, "top_k": cut.top_k, "top_p": cut.top_p, "vllm": {"urls": [server]}}
    train(served_model, tmp_path, max_steps=1, rollout=rollout)
    model = AutoModelForCausalLM.from_pretrained(served_model)
    rows = rollouts(tmp_path)
    tokens = sum(len(row["completion_ids"]) for row in rows)
    for row in rows:
        logprobs = tiny.plain_logprobs(model, row["prompt_ids"], row["completion_ids"], TEMPERATURE)
        (-row["advantage"] * logprobs.sum() / tokens).backward()
    (step,) = metrics(tmp_path)
    assert step["sampling/logprob_gap"] < 1e-4
    assert step["grad_norm"] == pytest.approx(tiny.take_gradient(model).norm().item(), rel=1e-3)
