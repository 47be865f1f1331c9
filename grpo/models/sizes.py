"""How many bytes the parts of a model will take on a GPU, read from a copy of it that has no weights."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import peft
import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from grpo.models.footprint import activation_bytes_per_token
from grpo.models.hardware import DTYPES, Precision
from grpo.models.policy import Policy
from grpo.models.quantization import is_bitsandbytes, kind_of
from grpo.models.source import ModelSource
from grpo.models.vision.tower import tower_weights

_WITHOUT_KEYS = ("linear_attention", "mamba", "conv", "mlp", "moe")  # values of a config's `layer_types`


@dataclass(frozen=True)
class ModelSizes:
    """The sizes of a model with any adapter. The policy's are as it is loaded, so perhaps quantised."""

    itemsize: int  # of the run's precision
    vocabulary: int
    parameters: int  # of the base, with every expert's
    trained: int  # parameters
    largest_trained: int  # parameters in one tensor
    largest_piece: int  # parameters of the base in one layer, or in one tensor outside the layers
    policy_bytes: int
    layer_bytes: tuple[int, ...]  # of the policy's
    kept_bytes_per_token: int  # by a training pass, for its backward pass
    passing_bytes_per_token: int  # at once, in a pass that keeps nothing
    cache_bytes_per_token: int  # keys and values
    state_bytes: int  # of one sequence, in a hybrid's recurrent layers


def read_sizes(source: ModelSource, adapter: Any, precision: Precision, checkpointing: bool = False) -> ModelSizes:
    """`adapter` is the PEFT config of what is trained, if any. `checkpointing` is of activations."""
    itemsize = DTYPES[precision].itemsize
    base = replace(source, model=source.base).outline()  # never the loaded one, which would get the adapter
    layers = outermost_layers(base)
    parameters = _count(base)
    largest_piece = max([*map(_count, layers), *(weight.numel() for weight in base.parameters())])
    quantized = _quantized_weights(base, source.quantization)
    policy = Policy(_as_trained(base, source, adapter), precision)
    policy.kernels = replace(policy.kernels, fused_layers=policy.has_fused_layers)
    config = policy.sizes
    policy.experts.top_k = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 0
    trained = [weight.numel() for weight in policy.parameters() if weight.requires_grad]

    def bytes_of(module: nn.Module) -> int:
        return round(sum(weight.numel() * quantized.get(weight, itemsize) for weight in module.parameters()))

    return ModelSizes(
        itemsize=itemsize,
        vocabulary=source.rows,
        parameters=parameters,
        trained=sum(trained),
        largest_trained=max(trained, default=0),
        largest_piece=largest_piece,
        policy_bytes=bytes_of(policy),
        layer_bytes=tuple(map(bytes_of, layers)),
        kept_bytes_per_token=activation_bytes_per_token(policy, checkpointing, in_arena=False),
        passing_bytes_per_token=(4 * config.hidden_size + 3 * _widest_mlp(policy)) * itemsize,
        cache_bytes_per_token=_cache_bytes_per_token(policy),
        state_bytes=sum(_state_bytes(layer, itemsize) for layer in policy.mixing_layers.recurrent),
    )


def outermost_layers(model: nn.Module) -> list[nn.Module]:
    """The layers of its decoder and of any tower: those that transformers marks for activation checkpointing."""
    if isinstance(model, GradientCheckpointingLayer):
        return [model]
    return list(dict.fromkeys(layer for child in model.children() for layer in outermost_layers(child)))


def _count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _as_trained(base: Any, source: ModelSource, adapter: Any) -> Any:
    """The outline under the adapter, with the weights frozen that the run will freeze."""
    model = base
    if adapter:
        adapter = copy.deepcopy(adapter)  # PEFT writes into it
        adapter.inference_mode = False
        adapter.init_lora_weights = False  # other starts read the weights
        adapter.trainable_token_indices = None  # so do these few rows
        with torch.device("meta"):
            model = peft.get_peft_model(base, adapter)
    elif not isinstance(source.model, str):
        frozen = {name for name, weight in source.model.named_parameters() if not weight.requires_grad}
        for name, weight in model.named_parameters():
            weight.requires_grad = name not in frozen
    for weight in [] if source.train_vision else tower_weights(model):
        weight.requires_grad = False
    return model


def _quantized_weights(base: Any, settings: dict[str, Any]) -> dict[Tensor, float]:
    """The bytes of one number in each weight that bitsandbytes quantises, with its part of the scales."""
    if not is_bitsandbytes(settings):
        return {}
    scale = 1 if settings.get("bnb_4bit_use_double_quant") else 4  # bytes for each 64 numbers of 4 bits
    size = 1.0 if kind_of(settings) == "int8" else 0.5 + scale / 64
    skipped = settings.get("llm_int8_skip_modules") or []
    return {
        module.weight: size
        for path, module in base.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
        and module is not base.get_output_embeddings()
        and not any(name in path for name in skipped)
    }


def _widest_mlp(policy: Policy) -> int:
    """The most hidden units that a token goes through in a layer."""
    dense = getattr(policy.sizes, "intermediate_size", None)
    routed = [policy.experts.top_k * layer.width for layer in policy.experts.layers]
    return max([dense if isinstance(dense, int) else 4 * policy.sizes.hidden_size, *routed])


def _cache_bytes_per_token(policy: Policy) -> int:
    """A layer with a sliding window counts in full."""
    config = policy.sizes
    layers = config.num_hidden_layers
    with_keys = layers - sum(kind in _WITHOUT_KEYS for kind in getattr(config, "layer_types", None) or [])
    if getattr(config, "kv_lora_rank", None):  # latent attention, which a server caches compressed
        return with_keys * (config.kv_lora_rank + config.qk_rope_head_dim) * policy.compute_dtype.itemsize
    return policy.cache_bytes_per_token * with_keys // layers


def _state_bytes(layer: Any, itemsize: int) -> int:
    """The last inputs of a recurrent layer's convolutions, and the fp32 state of its gated delta rule or its scan."""
    convolutions = [module for module in layer.modules() if isinstance(module, nn.Conv1d)]
    inputs = sum(one.in_channels * (one.kernel_size[0] - 1) * one.dilation[0] for one in convolutions)
    if hasattr(layer, "head_k_dim"):
        state = layer.num_v_heads * layer.head_k_dim * layer.head_v_dim
    else:
        state = getattr(layer, "intermediate_size", 0) * getattr(layer, "ssm_state_size", 0)
    return inputs * itemsize + 4 * state
