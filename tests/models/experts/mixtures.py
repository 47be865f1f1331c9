"""A tiny model of each family of mixtures of experts."""

import torch

from grpo.models.adapters import add_new, lora_config
from grpo.models.config import LoraConfig
from tests.tiny import make_model, shake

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
