"""An estimate of the memory that a training pass keeps for its backward pass."""

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from grpo.models.experts.layer import ExpertLayer
from grpo.models.policy import Policy

_MLP_OUTPUTS = ("down_proj", "output_linear", "w2")


def activation_bytes_per_token(policy: Policy, checkpointing: bool, in_arena: bool) -> int:
    """What the backward pass keeps of each token. An arena leaves out what the fused layers can remake."""
    config = policy.sizes
    hidden = config.hidden_size
    layer_count = config.num_hidden_layers
    inner = getattr(config, "intermediate_size", None)
    inner = inner if isinstance(inner, int) else 4 * hidden
    sparse = [
        _dense_bytes(policy, _shared_width(policy, layer), in_arena) + _routed_bytes(policy, layer)
        for layer in policy.experts.layers
    ]
    layers = sparse + [_dense_bytes(policy, inner, in_arena)] * (layer_count - len(sparse))
    recurrences = [_recurrent_bytes(policy, layer) for layer in policy.mixing_layers.recurrent]
    if checkpointing:
        return 2 * (max(layers) + max(recurrences, default=0)) + 4 * hidden * layer_count
    return sum(layers) + sum(recurrences)


def _dense_bytes(policy: Policy, inner: int, in_arena: bool) -> int:
    """What a layer of norms, attention and an MLP of this width keeps."""
    hidden = policy.sizes.hidden_size
    itemsize = policy.compute_dtype.itemsize
    if policy.kernels.fused_layers:
        return (7 * hidden + 2 * inner if in_arena else 9 * hidden + 3 * inner) * itemsize
    return 8 * hidden * _norms_per_layer(policy) + (6 * hidden + 4 * inner) * itemsize


def _norms_per_layer(policy: Policy) -> int:
    """Each keeps two copies of its input in fp32. Most models have two, and Gemma 4 up to a dozen."""
    norms = sum("Norm" in type(module).__name__ for module in policy.text_model.modules())
    return max(2, norms // policy.sizes.num_hidden_layers)


def _routed_bytes(policy: Policy, layer: ExpertLayer) -> int:
    """What the router keeps, and each of a token's experts: its input, its MLP, its output and a few indices."""
    per_width = 4 if layer.experts.is_concatenated else 7  # gpt-oss's gate also clamps
    expert = (2 * layer.outputs + per_width * layer.width) * policy.compute_dtype.itemsize + 32
    return policy.experts.top_k * expert + 4 * layer.expert_count


def _shared_width(policy: Policy, layer: ExpertLayer) -> int:
    """The width of the MLPs that all tokens go through, in the decoder layer of these experts."""
    decoder_layers = (one for one in policy.model.modules() if isinstance(one, GradientCheckpointingLayer))
    around = next((one for one in decoder_layers if layer.block in one.modules()), layer.block)
    outputs = [module for path, module in around.named_modules() if path.rpartition(".")[2] in _MLP_OUTPUTS]
    return sum(getattr(module, "in_features", 0) for module in outputs)


def _recurrent_bytes(policy: Policy, layer: nn.Module) -> int:
    """What a hybrid's convolution and recurrence keep beyond attention: copies of their channels, some in fp32."""
    channels = sum(getattr(child, "out_channels", 0) for child in layer.children())
    return channels * (4 * policy.compute_dtype.itemsize + 8)
