"""Shrinks a model type's default config to a tiny one that keeps each of its kinds of layer."""

import dataclasses
import re
from typing import Any

from transformers import CONFIG_MAPPING

from grpo.coverage.overrides import OVERRIDES
from grpo.coverage.sizes import CONTEXT, HEAD, HEADS, HIDDEN, VOCABULARY, WINDOW

_LAYER_COUNT = r"num_hidden_layers|n_layers?|num_layers|(num_)?(de|en)coder_layers|depth"
_FEWEST_LAYERS = 2

# The most that a number may be, by its setting's name. The first pattern that matches decides.
_CEILINGS: dict[str, float] = {
    r".*vocab(_size)?(_base|_per_layer_input)?": VOCABULARY,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|max_target_positions|context_length": CONTEXT,
    # How far attention reaches, and how many tokens sparse attention keeps.
    r"sliding_window(_size)?|(attention_|keep_)?window_size|local_attention(_window_len)?|attention_chunk_size": WINDOW,
    r"index_topk|indexer_budget|rel_extent|floor_scale|log_scaling_n_floor": WINDOW,
    r"(mamba_)?chunk_size": 16,
    # Widths.
    r"(out_)?hidden_size(_global)?|d_model|n_embd|emb_dim|embed_dim|(input_|output_)?embedding_size": HIDDEN,
    r"word_embed_proj_dim|(shape|pronunciation)_embed_dim": HIDDEN,
    r"adapter_(in_dim|out_dim|input_size)|projector_(in|out)put_dim|vision_output_dim|output_channels": HIDDEN,
    r".*(expert|moe|shared).*(intermediate|hidden)_size": 32,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_inner|dff|d_ff|dim_ff|feed_forward_size|mlp_dim": 96,
    r"qk_rope_head_dim|rotary_dim|.*d_state|.*state_size": 8,
    r".*head_dim|d_head|dim_head|kv_channels|attention_head_size": HEAD,
    r".*_rank|hc_lowrank|hidden_size_per_layer_input|router_hidden_size": 24,
    # Heads.
    r"linear_num_key_heads|n_mamba_heads|n_groups": 2,
    r"index(er)?_(n|num)_heads": 24,  # with few, many tokens score 0, and which of those are kept is chance
    r"mamba_(n|num)_heads": 8,
    r".*_heads|n_head": HEADS,
    # Experts.
    r"num_experts_per_tok(en)?|moe_(k|topk|top_k)|n_group|num_expert_group": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"(moe_)?num_experts|num_local_experts|n_routed_experts|zero_expert_num": 8,
    # The rest.
    r"hc_sinkhorn_iters": 3,
    r".*soft_?cap(ping)?": 5.0,
}

# Defaults leave these at 1, and released models do not. Some released values would flatten a tiny model's logits.
_MULTIPLIER = r".*_multiplier|logits_scaling|logit_scale"
# What every tiny config has, if it has the setting. A type that also serves as an encoder is causal only when told.
_FIXED = {
    "is_decoder": True,
    "causal": True,
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def tiny_config(model_type: str) -> Any:
    config_class = CONFIG_MAPPING[model_type]
    return config_class(**_tiny_settings(config_class()))


def _tiny_settings(default: Any) -> dict[str, Any]:
    """The arguments that make a tiny config of the same class. What the class derives from others is left to it."""
    declared = {field.name: field.default for field in dataclasses.fields(default)}
    values = {name: value for name, value in vars(default).items() if name in declared}
    settings: dict[str, Any] = {name: value for name, value in _FIXED.items() if name in declared}
    for name, value in declared.items():
        if isinstance(value, int | float) and not isinstance(value, bool) and name not in settings:
            settings[name] = _tiny_number(name, value, declared)
    for name in default.sub_configs:
        part = values.get(name)
        if part is not None:
            settings[name] = type(part)(**_tiny_settings(part))
    return settings | _tiny_layers(values) | OVERRIDES.get(default.model_type, {})


def _tiny_number(name: str, value: float, declared: dict[str, Any]) -> float:
    if name.endswith("num_key_value_heads"):
        is_grouped = value != declared.get("num_attention_heads")
        return min(value, HEADS // 2 if is_grouped else HEADS)
    if re.fullmatch(_MULTIPLIER, name) and isinstance(value, float):
        return 0.75
    for pattern, ceiling in _CEILINGS.items():
        if re.fullmatch(pattern, name):
            return min(value, ceiling)
    return value


def _tiny_layers(values: dict[str, Any]) -> dict[str, Any]:
    """The number of layers, and each list that has an entry for every layer, cut to the first layer of each kind."""
    counts = {name: value for name, value in values.items() if re.fullmatch(_LAYER_COUNT, name) and value}
    if not counts:
        return {}
    count = max(counts.values())
    lists = {name: value for name, value in values.items() if _describes_layers(value, count)}
    kinds = list(zip(*lists.values(), strict=True))
    kept = {kinds.index(kind) for kind in kinds}
    if len(kept) < _FEWEST_LAYERS:
        kept = set(range(min(count, _FEWEST_LAYERS)))
    settings: dict[str, Any] = dict.fromkeys(counts, len(kept))
    for name, entries in lists.items():
        settings[name] = [_tiny_entry(name, entries[layer]) for layer in sorted(kept)]
    return settings


def _describes_layers(value: Any, count: int) -> bool:
    """Whether it lists what each layer is. A list of layers' numbers may be as long, but few of those repeat."""
    return isinstance(value, list) and len(value) == count and len(set(map(str, value))) <= count // 2


def _tiny_entry(name: str, entry: Any) -> Any:
    return _tiny_number(name.removesuffix("_per_layer"), entry, {}) if isinstance(entry, int) else entry
