"""The vision tower: all of a multimodal model that is not its text model or its head, the projector included."""

from typing import Any

from torch import nn

from grpo.models.architectures import head_modules


def tower_modules(model: Any) -> dict[str, nn.Module]:
    """The tower's outermost modules, by their names in a transformers model. A text model has none.

    An audio encoder is among them, since nothing here feeds it.
    """
    if model.config.get_text_config() is model.config:
        return {}
    text_parts = {model.get_decoder(), model.get_input_embeddings(), *head_modules(model).values()}

    def outside_text(parent: nn.Module, prefix: str) -> dict[str, nn.Module]:
        found = {}
        for name, child in parent.named_children():
            if text_parts.isdisjoint(child.modules()):
                found[prefix + name] = child
            elif child not in text_parts:
                found |= outside_text(child, f"{prefix}{name}.")
        return found

    return {} if model in text_parts else outside_text(model, "")


def tower_weights(model: Any) -> list[nn.Parameter]:
    """The tower's parameters, an adapter's among them. `model` may be a PEFT model."""
    language_model = model.get_base_model() if hasattr(model, "get_base_model") else model
    return [weight for module in tower_modules(language_model).values() for weight in module.parameters()]
