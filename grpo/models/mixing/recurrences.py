"""The kinds of `Recurrence`: a short convolution, the gated delta rule, and Mamba-2's state space model.

Each runs on transformers' own functions, which it is given.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Kernel = Callable[..., Any]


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
        tokens = torch.cat([state, inputs[0]], 1)
        sequences = torch.arange(len(tokens), device=tokens.device)[:, None]
        last = lengths[:, None] + torch.arange(self.reach, device=tokens.device)
        return self._convolved(tokens), tokens[sequences, last]

    def step(self, inputs: Sequence[Tensor], state: Tensor) -> Tensor:
        tokens = torch.cat([state, inputs[0][:, None]], 1)
        state.copy_(tokens[:, 1:])
        return self._convolved(tokens)[:, 0]

    def _convolved(self, tokens: Tensor) -> Tensor:
        """The outputs of the tokens that follow the state, in [batch, reach + L, channels]."""
        outputs = self.convolve(tokens.mT, self.weight, self.bias, activation=self.activation, dilation=self.dilation)
        return outputs.mT[:, self.reach :]


@dataclass(frozen=True, eq=False)
class GatedDelta:
    """The gated delta rule of Qwen3.5, or Kimi's, whose gate has an entry for each channel of a key.

    Its inputs are the query, key, value, log of the decay, and beta. Its state is [heads, key width, value width].
    """

    chunked: Kernel
    recurrent: Kernel
    normalizes: bool  # the query and the key

    def empty_state(self, inputs: Sequence[Tensor]) -> Tensor:
        _, key, value, *_ = inputs
        return value.new_zeros(value.shape[1], key.shape[2], value.shape[2], dtype=torch.float32)

    def scan(self, inputs: Sequence[Tensor], state: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Padding neither decays the state nor writes to it."""
        return self._run(self.chunked, inputs, state)

    def step(self, inputs: Sequence[Tensor], state: Tensor) -> Tensor:
        outputs, new_state = self._run(self.recurrent, [part[:, None] for part in inputs], state)
        state.copy_(new_state)
        return outputs[:, 0]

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
    recurrent: Kernel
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
        A = self.A[:, None, None].expand(state.shape[1:])
        D = self.D[:, None].expand(x.shape[1:])
        no_bias = dt.new_zeros(x.shape[1], 1).expand(x.shape[1:])  # mamba_ssm's kernel reads its strides
        return self.recurrent(state, x, dt[..., None].expand(x.shape), A, B, C, D, dt_bias=no_bias)
