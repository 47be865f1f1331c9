"""The kinds of `Recurrence`: the last few inputs, a convolution of those, the gated delta rule, and Mamba-2's scan.

Each scans with transformers' own function, which it is given. A decoding step takes a package's kernel if there is one.
Otherwise it is written here, in place: transformers' PyTorch forms copy the whole state several times for each token.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.activations import ACT2FN

Kernel = Callable[..., Any]


def _after_state(inputs: Tensor, state: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """For a state that is the last few inputs: it and the [batch, L, channels] inputs joined, and the last state."""
    tokens = torch.cat([state, inputs], 1)
    sequences = torch.arange(len(tokens), device=tokens.device)[:, None]
    last = lengths[:, None] + torch.arange(state.shape[1], device=tokens.device)
    return tokens, tokens[sequences, last]


@dataclass(frozen=True, eq=False)
class Window:
    """Gives each token the last `size` inputs, as [size, channels], with zeros before a sequence's first."""

    size: int

    def empty_state(self, inputs: Sequence[Tensor]) -> Tensor:
        return inputs[0].new_zeros(self.size - 1, inputs[0].shape[1])

    def scan(self, inputs: Sequence[Tensor], state: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        tokens, last_state = _after_state(inputs[0], state, lengths)
        return tokens.unfold(1, self.size, 1).mT, last_state

    def step(self, inputs: Sequence[Tensor], state: Tensor) -> Tensor:
        tokens = torch.cat([state, inputs[0][:, None]], 1)
        state.copy_(tokens[:, 1:])
        return tokens


@dataclass(frozen=True, eq=False)
class Convolution:
    """A causal convolution of each channel alone. Its one input is [channels], and its state is the last few inputs."""

    convolve: Kernel
    weight: Tensor  # [channels, width]
    bias: Tensor | None
    activation: str | None
    dilation: int

    @property
    def reach(self) -> int:
        """How many earlier tokens an output depends on."""
        return (self.weight.shape[1] - 1) * self.dilation

    def empty_state(self, inputs: Sequence[Tensor]) -> Tensor:
        return inputs[0].new_zeros(self.reach, len(self.weight))

    def scan(self, inputs: Sequence[Tensor], state: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        tokens, last_state = _after_state(inputs[0], state, lengths)
        outputs = self.convolve(tokens.mT, self.weight, self.bias, activation=self.activation, dilation=self.dilation)
        return outputs.mT[:, self.reach :], last_state

    def step(self, inputs: Sequence[Tensor], state: Tensor) -> Tensor:
        tokens = Window(self.reach + 1).step(inputs, state)
        outputs = (tokens[:, :: self.dilation] * self.weight.T.float()).sum(1)
        if self.bias is not None:
            outputs += self.bias
        outputs = outputs.to(tokens.dtype)
        return ACT2FN[self.activation](outputs) if self.activation else outputs


@dataclass(frozen=True, eq=False)
class GatedDelta:
    """The gated delta rule of Qwen3.5, or Kimi's, whose gate has an entry for each channel of a key.

    Its inputs are the query, key, value, log of the decay, and beta. Its state is [heads, key width, value width].
    """

    chunked: Kernel
    recurrent: Kernel | None
    normalizes: bool  # the query and the key

    def empty_state(self, inputs: Sequence[Tensor]) -> Tensor:
        _, key, value, *_ = inputs
        return value.new_zeros(value.shape[1], key.shape[2], value.shape[2], dtype=torch.float32)

    def scan(self, inputs: Sequence[Tensor], state: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Padding neither decays the state nor writes to it."""
        return self._run(self.chunked, inputs, state)

    def step(self, inputs: Sequence[Tensor], state: Tensor) -> Tensor:
        if self.recurrent:
            outputs, new_state = self._run(self.recurrent, [part[:, None] for part in inputs], state)
            state.copy_(new_state)
            return outputs[:, 0]
        query, key, value, log_decay, beta = (part.float() for part in inputs)
        readers = torch.stack([query, key], 2).repeat_interleave(value.shape[1] // key.shape[1], 1)
        if self.normalizes:
            readers *= (readers.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        query, key = readers.unbind(2)
        state *= log_decay.exp().view(*state.shape[:2], -1, 1)
        by_query, by_key = (readers @ state).unbind(2)
        delta = (value - by_key) * beta[..., None]
        state.addcmul_(key[..., None], delta[:, :, None])
        outputs = by_query + (query * key).sum(-1, keepdim=True) * delta  # what the query reads from the new state
        return (outputs * query.shape[-1] ** -0.5).to(inputs[0].dtype)

    def _run(self, kernel: Kernel, inputs: Sequence[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value, log_decay, beta = inputs
        return kernel(
            query,
            key,
            value,
            g=log_decay,
            beta=beta,
            initial_state=state,
            output_final_state=True,
            use_qk_l2norm_in_kernel=self.normalizes,
        )


@dataclass(frozen=True, eq=False)
class StateSpace:
    """Mamba-2's scan, under its paper's names. Its inputs are x, the time step, B and C.

    Its state is [heads, head width, state size].
    """

    chunked: Kernel
    recurrent: Kernel | None
    A: Tensor  # [heads]
    D: Tensor  # [heads]
    chunk_size: int

    def empty_state(self, inputs: Sequence[Tensor]) -> Tensor:
        x, _, B, _ = inputs
        return x.new_zeros(*x.shape[1:], B.shape[2], dtype=torch.float32)

    def scan(self, inputs: Sequence[Tensor], state: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Padding has a time step of zero, which leaves the state as it was."""
        x, dt, B, C = inputs
        return self.chunked(
            x, dt, self.A, B, C, chunk_size=self.chunk_size, D=self.D, initial_states=state, return_final_states=True
        )

    def step(self, inputs: Sequence[Tensor], state: Tensor) -> Tensor:
        x, dt, B, C = inputs
        if self.recurrent:
            A = self.A[:, None, None].expand(state.shape[1:])
            D = self.D[:, None].expand(x.shape[1:])
            no_bias = dt.new_zeros(x.shape[1], 1).expand(x.shape[1:])  # mamba_ssm's kernel reads its strides
            return self.recurrent(state, x, dt[..., None].expand(x.shape), A, B, C, D, dt_bias=no_bias)
        B, C = (part.float().repeat_interleave(x.shape[1] // part.shape[1], 1) for part in (B, C))
        state *= (dt * self.A).exp()[..., None, None]
        state.addcmul_((dt[..., None] * x)[..., None], B[:, :, None])
        return ((state @ C[..., None])[..., 0] + self.D.float()[:, None] * x).to(x.dtype)
