"""Finds the routed experts and the routers among a model's modules."""

from torch import nn

_MATRICES = ("gate_up_proj", "up_proj", "down_proj")
_BESIDE_EXPERTS = ("gate", "router", "shared_expert_gate")


def is_fused_experts(module: nn.Module) -> bool:
    """Whether it holds all of a layer's experts, with each projection's matrices stacked in one parameter."""
    return "down_proj" in module._parameters


def expert_matrices(model: nn.Module) -> dict[str, nn.Parameter]:
    """The fused experts' stacks of matrices, by name."""
    return {
        f"{path}.{name}": weight
        for path, module in model.named_modules()
        if is_fused_experts(module)
        for name, weight in module.named_parameters(recurse=False)
        if name in _MATRICES
    }


def fused_expert_weights(model: nn.Module) -> int:
    """How many weights the experts hold outside linear layers, in transformers' common layout or a model's own."""
    holders = [module for module in model.modules() if is_fused_experts(module) or "Expert" in type(module).__name__]
    return sum(weight.numel() for holder in holders for weight in holder.parameters(recurse=False))


def routers(model: nn.Module) -> list[nn.Module]:
    """The modules that choose or weight experts, the gates of shared experts among them."""
    found = []
    for parent in model.modules():
        children = dict(parent.named_children())
        for name, child in children.items():
            is_beside_experts = "experts" in children and name in _BESIDE_EXPERTS
            if is_beside_experts or name == "router_gate" or type(child).__name__.endswith(("Router", "Gating")):
                found.append(child)
    return found
