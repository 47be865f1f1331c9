"""An estimate of the memory that a training pass keeps for its backward pass."""

from grpo.models.policy import Policy


def activation_bytes_per_token(policy: Policy, checkpointing: bool, in_arena: bool) -> int:
    """What the backward pass keeps of each token. An arena leaves out what the fused layers can remake."""
    hidden = policy.text_config.hidden_size
    layers = policy.text_config.num_hidden_layers
    inner = getattr(policy.text_config, "intermediate_size", None)
    inner = inner if isinstance(inner, int) else 4 * hidden
    itemsize = policy.compute_dtype.itemsize
    if policy.kernels.fused_layers:
        layer = (7 * hidden + 2 * inner if in_arena else 9 * hidden + 3 * inner) * itemsize
    else:
        layer = 16 * hidden + (6 * hidden + 4 * inner) * itemsize
    return 2 * layer + 4 * hidden * layers if checkpointing else layer * layers
