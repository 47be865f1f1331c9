"""Residual ReLU networks with batch normalisation and weights of fixed norm, after XQC and FlashSAC.

As in `ensemble.py`, the backward pass is written out, and the tests hold it to autograd's. Inside, activations are
[networks, features, rows]. Batch normalisation is then a group norm with one group for each feature, which one kernel
does for all the networks.
"""

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from grpo.control.ensemble import gradient_of

_MOMENTUM = 0.02  # of the running statistics
_EPSILON = 1e-5


class _Record(NamedTuple):
    """What a backward pass needs of one layer."""

    inputs: Tensor
    product: Tensor
    mean: Tensor
    inverse_std: Tensor
    activations: Tensor


class _Layer(nn.Module):
    """A product, batch normalisation and a ReLU. Where the widths allow, its input is added to the result."""

    mean: Tensor
    variance: Tensor

    def __init__(self, count: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = _orthogonal(count, outputs, inputs)
        gain_and_bias = torch.stack([torch.ones(count, outputs, 1), torch.zeros(count, outputs, 1)])
        self.affine = nn.Parameter(gain_and_bias, requires_grad=False)
        self.register_buffer("mean", torch.zeros(count, outputs, 1))
        self.register_buffer("variance", torch.ones(count, outputs, 1))
        self.is_residual = False

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """By the running statistics: the activations, and the factor by which the product was scaled."""
        gain, bias = self.affine.unbind()
        factor = (self.variance + _EPSILON).rsqrt() * gain
        return torch.bmm(self.weight, inputs).mul_(factor).add_(bias - self.mean * factor).relu_(), factor

    def forward_batch(self, inputs: Tensor) -> _Record:
        """By the statistics of these rows, which the running ones then follow."""
        product = torch.bmm(self.weight, inputs)
        features = self.mean.numel()
        rows = product.shape[2]
        gain, bias = self.affine.view(2, features).unbind()
        normalized, mean, inverse_std = torch.native_group_norm(
            product.view(1, features, rows), gain, bias, 1, features, rows, features, _EPSILON
        )
        self.mean.lerp_(mean.view_as(self.mean), _MOMENTUM)
        self.variance.lerp_(inverse_std.pow(-2).sub_(_EPSILON).view_as(self.variance), _MOMENTUM)
        return _Record(inputs, product, mean, inverse_std, normalized.view_as(product).relu_())

    def backward(self, record: _Record, gradient: Tensor) -> Tensor:
        """From the gradient at the activations, sets each `grad`, and returns the gradient at the product."""
        features = self.mean.numel()
        rows = gradient.shape[2]
        gradient = torch.ops.aten.threshold_backward(gradient, record.activations, 0)
        at_product, *at_affine = torch.ops.aten.native_group_norm_backward(
            grad_out=gradient.view(1, features, rows),
            input=record.product.view(1, features, rows),
            mean=record.mean,
            rstd=record.inverse_std,
            weight=self.affine[0].view(features),
            N=1,
            C=features,
            HxW=rows,
            group=features,
            output_mask=[True, True, True],
        )
        at_product = at_product.view_as(gradient)
        torch.cat(at_affine, out=gradient_of(self.affine).view(-1))
        torch.bmm(at_product, record.inputs.mT, out=gradient_of(self.weight))
        return at_product

    def to_inputs(self, at_product: Tensor, at_output: Tensor) -> Tensor:
        """The gradient at the inputs, given those at the product and at the layer's output."""
        if self.is_residual:
            return at_output.baddbmm_(self.weight.mT, at_product)
        return torch.bmm(self.weight.mT, at_product)


class BatchTape(NamedTuple):
    """What `NormalizedEnsemble.backward` needs."""

    records: list[_Record]
    hidden: Tensor  # the last layer's output


class NormalizedEnsemble(nn.Module):
    """`count` networks of one shape, run as one batched product a layer: [rows, in] -> [count, rows, out]."""

    def __init__(self, count: int, dims: Sequence[int]) -> None:
        super().__init__()
        self.count = count
        self._layers = [_Layer(count, inputs, outputs) for inputs, outputs in pairwise(dims[:-1])]
        self.layers = nn.ModuleList(self._layers)
        for before, layer in pairwise(self._layers):
            layer.is_residual = before.mean.shape == layer.mean.shape
        self.weight = _orthogonal(count, dims[-1], dims[-2])
        self.bias = nn.Parameter(torch.zeros(count, 1, dims[-1]), requires_grad=False)
        self.project()

    def forward(self, inputs: Tensor, tape: list[tuple[Tensor, Tensor]] | None = None) -> Tensor:
        """By the running statistics, so each row by itself. Records on `tape` what `input_gradient` needs."""
        hidden = inputs.t().expand(self.count, -1, -1)
        for layer in self._layers:
            activations, factor = layer.forward(hidden)
            hidden = activations + hidden if layer.is_residual else activations
            if tape is not None:
                tape.append((activations, factor))
        return self._head(hidden)

    def input_gradient(self, tape: list[tuple[Tensor, Tensor]], gradient: Tensor, features: int) -> Tensor:
        """The gradient at the input's last `features`, [rows, features]. The weights' is not computed."""
        gradient = torch.bmm(self.weight.mT, gradient.mT)
        first = self._layers[0]
        for layer, (activations, factor) in zip(self._layers[::-1], tape[::-1], strict=True):
            at_product = torch.ops.aten.threshold_backward(gradient, activations, 0).mul_(factor)
            if layer is not first:
                gradient = layer.to_inputs(at_product, gradient)
        return torch.bmm(at_product.mT, first.weight[..., -features:]).sum(0)

    def forward_batch(self, inputs: Tensor) -> tuple[Tensor, BatchTape]:
        """By the statistics of these rows, as in training."""
        hidden = inputs.t().expand(self.count, -1, -1)
        records = []
        for layer in self._layers:
            records.append(layer.forward_batch(hidden))
            hidden = records[-1].activations + hidden if layer.is_residual else records[-1].activations
        return self._head(hidden), BatchTape(records, hidden)

    def backward(self, tape: BatchTape, gradient: Tensor) -> None:
        """From the gradient at the output's first rows, sets each weight's `grad`. That at the other rows is zero."""
        rows = gradient.shape[1]
        torch.sum(gradient, 1, keepdim=True, out=gradient_of(self.bias))
        torch.bmm(gradient.mT, tape.hidden[..., :rows].mT, out=gradient_of(self.weight))
        gradient = nn.functional.pad(torch.bmm(self.weight.mT, gradient.mT), (0, tape.hidden.shape[2] - rows))
        for layer, record in zip(self._layers[::-1], tape.records[::-1], strict=True):
            at_product = layer.backward(record, gradient)
            if layer is not self._layers[0]:
                gradient = layer.to_inputs(at_product, gradient)

    def tensors(self) -> list[Tensor]:
        """Its weights and running statistics."""
        of_layers = [(layer.weight, layer.affine, layer.mean, layer.variance) for layer in self._layers]
        return [self.weight, self.bias, *chain.from_iterable(of_layers)]

    def project(self) -> None:
        """Restores the norms after a step: 1 for each unit's weights, and 1 a unit for a layer's gains and biases.

        Weights that grew would turn ever more slowly, and the network would stop following its moving targets.
        """
        for weight in (self.weight, *(layer.weight for layer in self._layers)):
            weight.div_(torch.linalg.vector_norm(weight, dim=2, keepdim=True))
        for layer in self._layers:
            affine = layer.affine
            affine.mul_(affine.shape[2] ** 0.5 / torch.linalg.vector_norm(affine, dim=(0, 2), keepdim=True))

    def _head(self, hidden: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, hidden.transpose(1, 2), self.weight.transpose(1, 2))


def _orthogonal(count: int, outputs: int, inputs: int) -> nn.Parameter:
    weights = [nn.init.orthogonal_(torch.empty(outputs, inputs)) for _ in range(count)]
    return nn.Parameter(torch.stack(weights), requires_grad=False)
