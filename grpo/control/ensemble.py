"""ReLU networks with a backward pass written out.

At these sizes autograd's bookkeeping is a large part of an update. The tests hold every gradient to autograd's.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

Tape = list[Tensor]  # each layer's input


class Ensemble(nn.Module):
    """`count` networks of one shape, run as one batched product a layer: [rows, in] -> [count, rows, out]."""

    def __init__(self, count: int, dims: Sequence[int]) -> None:
        super().__init__()
        for index, (inputs, outputs) in enumerate(pairwise(dims)):
            for name, shape in (("weight", (count, outputs, inputs)), ("bias", (count, 1, outputs))):
                start = torch.empty(shape).uniform_(-1, 1) / inputs**0.5  # as in `nn.Linear`
                self.register_parameter(f"{name}{index}", nn.Parameter(start, requires_grad=False))

    @property
    def weights(self) -> list[Any]:
        """Each layer's weight, then its bias."""
        return list(self._parameters.values())

    def forward(self, inputs: Tensor, tape: Tape | None = None) -> Tensor:
        """Records on `tape`, if there is one, what a backward pass needs."""
        layers = self._layers()
        hidden = inputs.expand(len(layers[0][0]), -1, -1)
        for index, (weight, bias) in enumerate(layers):
            if index:
                hidden = hidden.relu_()
            if tape is not None:
                tape.append(hidden)
            if weight.shape[1] == 1:  # BLAS is several times slower at one column than at one row
                hidden = torch.baddbmm(bias, weight, hidden.transpose(1, 2)).transpose(1, 2)
            else:
                hidden = torch.baddbmm(bias, hidden, weight.transpose(1, 2))  # torch's old ONNX exporter lacks `mT`
        return hidden

    def forward_batch(self, inputs: Tensor) -> tuple[Tensor, Tape]:
        """The output, and what `backward` needs."""
        tape = Tape()
        return self(inputs, tape), tape

    def backward(self, tape: Tape, gradient: Tensor) -> None:
        """From the gradient at the output, sets each weight's `grad`."""
        for index, (weight, bias) in reversed(list(enumerate(self._layers()))):
            torch.bmm(gradient.mT, tape[index], out=gradient_of(weight))
            torch.sum(gradient, 1, keepdim=True, out=gradient_of(bias))
            if index:
                gradient = _back_through(weight, gradient, tape[index])

    def input_gradient(self, tape: Tape, gradient: Tensor, features: int) -> Tensor:
        """The gradient at the input's last `features`, [rows, features]. The weights' is not computed."""
        (first, _), *layers = self._layers()
        for (weight, _), inputs in zip(layers[::-1], tape[::-1], strict=False):
            gradient = _back_through(weight, gradient, inputs)
        return torch.bmm(gradient, first[..., -features:].mT.contiguous().mT).sum(0)

    def _layers(self) -> list[tuple[Tensor, Tensor]]:
        weights = self.weights
        return list(zip(weights[::2], weights[1::2], strict=True))


def gradient_of(weight: Tensor) -> Tensor:
    """The weight's `grad`, to write into. It is made once, so that it stays in place."""
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad


def _back_through(weight: Tensor, gradient: Tensor, inputs: Tensor) -> Tensor:
    """Takes a gradient back through a layer's product, and through the ReLU before it."""
    gradient = gradient * weight if weight.shape[1] == 1 else torch.bmm(gradient, weight)
    return torch.ops.aten.threshold_backward.grad_input(gradient, inputs, 0, grad_input=gradient)
