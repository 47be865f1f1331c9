"""An update whose good calls are mixed with all that can go wrong. Every rank runs it."""

import math

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from grpo import GRPOConfig, Learner, NotFinite, Sample
from grpo.runtime.checkpoint import read_checkpoint, write_checkpoint
from tests import tiny
from tests.learner.examples import ADAM, saved_vectors


def make_samples(seed, count=5):
    """With a common prompt, lengths that differ, and a gap in each mask."""
    generator = np.random.default_rng(seed)
    prompt = tiny.random_ids(generator, 9)
    samples = []
    for index in range(count):
        ids = [*prompt.tolist(), *tiny.random_ids(generator, 4 + 5 * index).tolist()]
        mask = [place >= 9 and place != 10 for place in range(len(ids))]
        samples.append(Sample(ids, mask, {"weight": generator.normal(size=len(ids)), "index": index}))
    return samples


def weighted(logprobs, weight):
    return -weight * logprobs


def centred(logprobs, entropy):
    """It reduces over its sample, and so would show a dependence on the packing."""
    return (logprobs - logprobs.mean()) ** 2 - 0.3 * entropy


def plain_scores(model, sample):
    distributions = tiny.plain_distributions(model, sample.ids[:1], sample.ids[1:])
    mask = torch.tensor(sample.loss_mask[1:])
    logprobs = distributions[range(len(mask)), sample.ids[1:]]
    return logprobs[mask], -(distributions.exp() * distributions).sum(-1)[mask]


def plain_gradient(model):
    """Of `weighted` on the samples of seed 0, and `centred` on those of seed 1."""
    for sample in make_samples(0):
        weight = torch.tensor(sample.arrays["weight"][sample.loss_mask])
        weighted(plain_scores(model, sample)[0], weight).sum().backward()
    for sample in make_samples(1):
        centred(*plain_scores(model, sample)).sum().backward()
    return tiny.take_gradient(model)


def write_checkpoint_with_no_moments(learner, folder):
    """As one process saves before its first update. ZeRO would save zeros."""
    learner.save(folder.with_name("as saved"))
    if learner.rank == 0:
        state = read_checkpoint(folder.with_name("as saved"))
        state["learner"]["optimizer"] = {name: {} for name in state["learner"]["optimizer"]}
        write_checkpoint(folder, state)


def train_through_mishaps(model, folder):
    config = GRPOConfig(precision="fp32", optim={**ADAM, "tokens_per_micro_batch": 30})
    learner = Learner(model, config, max_length=100)
    learner.keep_reference()
    write_checkpoint_with_no_moments(learner, folder / "untrained")
    learner.forward_backward(make_samples(2), weighted)
    learner.optim_step()
    learner.load(folder / "untrained")
    learner.forward_backward(make_samples(2), weighted)
    learner.zero_grad()

    learner.forward_backward(make_samples(0), weighted)
    with pytest.raises(RuntimeError, match=r"(?s)The loss <lambda> raised.*ZeroDivisionError"):
        learner.forward_backward(make_samples(3), lambda logprobs, index: logprobs * (1 / (4 - index[0].item())))
    with pytest.raises(NotFinite, match="on sample 3"):
        learner.forward_backward(
            make_samples(3), lambda logprobs, index: logprobs * torch.where(index == 3, math.nan, 1)
        )
    with pytest.raises(ValueError, match="Sample 5: "):
        learner.forward_backward([*make_samples(3), Sample([1, 2], [0])], weighted)
    if torch.distributed.is_initialized():
        with pytest.raises(ValueError, match="different samples"):
            learner.forward_backward(make_samples(learner.rank), weighted)
        with pytest.raises(ValueError, match="cannot be sent to the other ranks"):
            learner.forward_backward(make_samples(3), lambda logprobs: learner.steps * logprobs)
    learner.forward_backward(make_samples(1)[:1], centred)  # which leaves a rank with nothing
    before = learner.logprobs(make_samples(4), reference=True)
    learner.forward_backward(make_samples(1)[1:], centred)
    norm = learner.optim_step()["grad_norm"]
    gradient = 10 * saved_vectors(learner, folder / "mishaps")[1]

    after = learner.logprobs(make_samples(4))
    learner.forward_backward(make_samples(2), weighted)
    learner.optim_step()
    learner.load(folder / "mishaps")
    assert learner.steps == 1
    torch.testing.assert_close(learner.logprobs(make_samples(4)), after, rtol=0, atol=0)
    torch.testing.assert_close(learner.logprobs(make_samples(4), reference=True), before, rtol=0, atol=0)
    return {"gradient": gradient, "norm": norm, "logprobs": before}


def assert_only_the_good_calls_counted(model_folder, outcome):
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    expected = plain_gradient(model)
    assert tiny.relative_error(outcome["gradient"], expected) < 1e-5
    assert outcome["norm"] == pytest.approx(expected.norm().item(), rel=1e-4)
    logprobs = [plain_scores(model, sample)[0].detach() for sample in make_samples(4)]
    torch.testing.assert_close(outcome["logprobs"], logprobs, rtol=0, atol=1e-4)
