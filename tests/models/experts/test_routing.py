"""The replay of the sampler's routing, against each family's rule written out here, and the experts' load."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from grpo.learner.results import NotFinite
from grpo.runtime.errors import UserError
from tests import tiny
from tests.models.experts.mixtures import (
    assert_learns_as,
    each_family,
    make_learner,
    make_mixture,
    make_samples,
    plain_scores,
    with_lora,
)


def routers(model):
    return [module for module in model.modules() if type(module).__name__.endswith("Router")]


def gate_weights(router, scores, choices):
    """`scores` are a router's logits, or for Gemma 4 its probabilities."""
    chosen = scores.gather(1, choices)
    if hasattr(router, "per_expert_scale"):
        return chosen / chosen.sum(1, keepdim=True) * router.per_expert_scale[choices]
    if hasattr(router, "routed_scaling_factor"):
        return chosen.sigmoid() / chosen.sigmoid().sum(1, keepdim=True) * router.routed_scaling_factor
    return chosen.softmax(1)


class Reference:
    """Scores a sample under its routing, and notes the choices at the tokens that predict a trained one."""

    def __init__(self):
        self.used = []  # [layers, tokens, choices] for each sample
        self.differs = []  # for each replayed token and layer

    def __call__(self, model, sample):
        is_scored = sample.loss_mask[1:]
        used = []

        def reroute(router, _, outputs):
            scores, _, own = outputs
            given = torch.from_numpy(sample.routing[:, len(used)]).long()
            choices = torch.where(given < 0, own, given)
            used.append(choices[is_scored].numpy())
            for token in np.flatnonzero(is_scored & (given[:, 0] >= 0).numpy()):
                self.differs.append(set(own[token].tolist()) != set(given[token].tolist()))
            return scores, gate_weights(router, scores, choices), choices

        hooks = [router.register_forward_hook(reroute) for router in routers(model)]
        logprobs = plain_scores(model, sample)
        for hook in hooks:
            hook.remove()
        self.used.append(np.stack(used))
        return logprobs


def routed_samples(layer_count, expert_count=4):
    """With random routing, which is unknown for some tokens. The first two agree on their prompt."""
    generator = np.random.default_rng(1)
    samples = []
    for sample in make_samples():
        routing = generator.random((len(sample.ids) - 1, layer_count, expert_count)).argsort()[..., :2].astype(np.int16)
        routing[[1, -2]] = -1
        samples.append(replace(sample, routing=routing))
    samples[1].routing[:11] = samples[0].routing[:11]
    return samples


@each_family("deepseek_v3", "gemma4_text")
def test_replay_gives_the_gradient_of_the_samplers_experts_and_logs_their_load(kind):
    model = make_mixture(kind)
    expert_count = 8 if kind == "deepseek_v3" else 4
    samples = routed_samples(len(routers(model)), expert_count)
    reference = Reference()
    learner = make_learner(model, activation_checkpointing=True)
    metrics = assert_learns_as(learner, samples, model, reference).metrics

    used = np.concatenate(reference.used, axis=1)
    counts = np.array([np.bincount(layer.flatten(), minlength=expert_count) for layer in used])
    even_share = 15 * 2 / expert_count
    assert metrics["experts/max_load"] == pytest.approx(counts.max(1).mean() / even_share)
    assert metrics["experts/idle"] == np.mean(counts == 0)
    assert 0 < metrics["experts/routing_mismatch"] == pytest.approx(np.mean(reference.differs))


@pytest.mark.parametrize("budget", [1, 1000])
def test_a_shared_token_takes_the_first_known_routing_however_samples_are_packed(budget):
    model = with_lora(make_mixture("qwen3_moe"))
    first, second, _ = routed_samples(2)
    second.routing[:11] = (first.routing[:11] + 1) % 4
    second.routing[1] = [0, 1]  # where the first has none
    third = tiny.make_sample(first.ids[:11], [7, 8])
    agreed = first.routing[:11].copy()
    agreed[1] = [0, 1]

    def score(model, sample):
        own = np.full((1, 2, 2), -1) if sample.routing is None else sample.routing[11:]
        return Reference()(model, replace(sample, routing=np.concatenate([agreed, own])))

    assert_learns_as(make_learner(model, tokens_per_micro_batch=budget), [third, first, second], model, score)
    assert (first.routing[1] == -1).all()


def test_a_gradient_that_is_made_again_replays_too_and_the_reference_does_not():
    model = make_mixture("qwen3_moe")
    samples = routed_samples(2)
    learner = make_learner(model, learning_rate=0.1)
    learner.keep_reference()
    for sample, logprobs in zip(samples, learner.logprobs(samples, reference=True), strict=True):
        torch.testing.assert_close(logprobs, plain_scores(model, sample), atol=1e-4, rtol=0)

    learner.forward_backward(samples, lambda logprobs: -logprobs)
    with pytest.raises(NotFinite):
        learner.forward_backward(samples, lambda logprobs: logprobs * torch.nan)
    sum(-Reference()(model, sample).sum() for sample in samples).backward()
    assert learner.optim_step()["grad_norm"] == pytest.approx(tiny.take_gradient(model).norm().item(), rel=1e-4)


GROUP_LIMITED = {"topk_method": "group_limited_greedy", "num_experts_per_tok": 2, **tiny.RECENT["deepseek_v3"]}


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("deepseek_v2", GROUP_LIMITED, "gives no weight to experts"),
        ("phimoe", {"num_local_experts": 4}, "does not choose experts by a top-k"),
        ("jamba", {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1}, "takes the plain path"),
        ("llama", {}, "has no experts"),
    ],
)
def test_routing_that_cannot_be_replayed_is_left_out_with_a_warning(kind, settings, cause, capsys):
    model = tiny.make_model(kind, **settings)
    result = assert_learns_as(make_learner(model), routed_samples(len(routers(model)) or 1), model)
    assert cause in " ".join("".join(capsys.readouterr()).split())
    assert "experts/routing_mismatch" not in result.metrics
    assert ("experts/max_load" in result.metrics) == (kind != "llama")


def test_routing_of_another_model_is_refused():
    learner = make_learner(make_mixture("qwen3_moe"))
    with pytest.raises(UserError, match="3 layers of 2 experts for each token, and the model has 2 of 2"):
        learner.logprobs(routed_samples(3))
    with pytest.raises(UserError, match="names an expert that the model does not have"):
        learner.logprobs(routed_samples(2, expert_count=5))
    samples = routed_samples(2)
    samples[2].routing[0, 1, 1] = -1
    with pytest.raises(UserError, match="Sample 2: a token's routing must be all -1 or have no -1"):
        learner.logprobs(samples)
