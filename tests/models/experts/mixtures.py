"""A tiny model of each family of mixtures of experts."""

import copy

import numpy as np
import pytest
import torch

from grpo import GRPOConfig, Learner
from grpo.models.adapters import add_new, lora_config
from grpo.models.config import LoraConfig
from tests.tiny import make_model, make_sample, make_tokenizer, random_ids, relative_error, shake, take_gradient

_EXPERTS = {"num_experts": 4, "moe_intermediate_size": 16}
FAMILIES = {
    "qwen3_moe": {},
    "qwen3_5_moe_text": {},
    "gpt_oss": {},
    "granitemoehybrid": {},
    "deepseek_v3": {},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "lfm2_moe": {
        "layer_types": ["conv", "full_attention"],
        "num_dense_layers": 1,
        "num_experts_per_tok": 2,
        **_EXPERTS,
    },
    "gemma4_text": {"enable_moe_block": True, "top_k_experts": 2, **_EXPERTS},
}


def make_mixture(kind, **overrides):
    """It runs transformers' loop over the experts, and any bias of its routers' choice is not zero."""
    model = make_model(kind, **FAMILIES.get(kind, {}) | overrides)
    model.set_experts_implementation("eager")
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            buffer.copy_(0.2 * torch.randn_like(buffer))
    return model


def with_lora(model, rank=4, **settings):
    """Under an adapter that has moved from zero."""
    adapter = lora_config(LoraConfig(rank=rank, **settings), model)
    return shake(add_new(model, adapter, new_tokens=(), revision=None), 0.1).eval()


def make_learner(model, precision="fp32", **optim):
    """On a copy of the model."""
    config = GRPOConfig(precision=precision, optim=optim, rollout={"engine": "local"})
    return Learner(copy.deepcopy(model), config, tokenizer=make_tokenizer(), max_length=100)


def make_samples():
    """Two responses to one prompt, and one to another."""
    generator = np.random.default_rng(0)
    prompt = random_ids(generator, 11)
    prompts = [prompt, prompt, random_ids(generator, 4)]
    return [make_sample(prompt, random_ids(generator, 5)) for prompt in prompts]


def plain_scores(model, sample):
    ids = torch.from_numpy(sample.ids).long()
    logits = model(input_ids=ids[None, :-1], use_cache=False).logits[0]
    return logits.float().log_softmax(-1).gather(1, ids[1:, None])[sample.loss_mask[1:], 0]


def assert_learns_as(learner, samples, model, score=plain_scores):
    """The learner's log-probs and gradient are those of `model`, on one sample at a time. Returns its result."""
    result = learner.forward_backward(samples, lambda logprobs: -logprobs)
    expected = torch.cat([score(model, sample) for sample in samples])
    (-expected.sum()).backward()
    torch.testing.assert_close(torch.cat(result.logprobs), expected.detach(), atol=1e-4, rtol=0)
    assert relative_error(take_gradient(learner.model), take_gradient(model)) < 1e-4
    learner.zero_grad()
    return result


def each_family(*quick):
    """Parametrises a test over `kind`. The families not named are left to the slow suite."""
    kinds = [pytest.param(kind, marks=() if kind in quick else pytest.mark.slow) for kind in FAMILIES]
    return pytest.mark.parametrize("kind", kinds)
