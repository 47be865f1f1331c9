"""Makes room in a model for tokens that it did not come with."""

from typing import Any

import torch
from torch import nn


def embedding_layers(model: Any) -> dict[str, Any]:
    """The input embeddings and then the head, by name. A classifier has only the first."""
    names = {module: name for name, module in model.named_modules()}
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    return {names[layer]: layer for layer in layers if layer is not None}


def is_tied(model: Any) -> bool:
    head = model.get_output_embeddings()
    return head is not None and head.weight is model.get_input_embeddings().weight


@torch.no_grad()
def resize(model: Any, rows: int) -> None:
    """Gives the embeddings and the head this many rows.

    A new row is the mean of the old ones, on every rank and in every run, and so gets their mean logit.
    """
    old = model.config.get_text_config().vocab_size
    if rows == old:
        return
    was_trained = [layer.weight.requires_grad for layer in embedding_layers(model).values()]
    model.resize_token_embeddings(rows, mean_resizing=False)
    for layer, is_trained in zip(embedding_layers(model).values(), was_trained, strict=True):
        for weight in layer.requires_grad_(is_trained).parameters():
            weight[old:] = weight[:old].mean(0, dtype=torch.float32)


def untie(model: Any) -> None:
    """Every layer that shares a weight with an earlier one gets a copy, inside an adapter's wrappers too."""
    seen = set()
    for layer in model.modules():
        if isinstance(layer, nn.Embedding | nn.Linear):
            if id(layer.weight) in seen:
                layer.weight = nn.Parameter(layer.weight.detach().clone(), layer.weight.requires_grad)
            seen.add(id(layer.weight))
