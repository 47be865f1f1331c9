"""Which kernels the fast path runs on."""

from dataclasses import asdict, dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from grpo.models.attention.flex import FlexAttention
from grpo.models.attention.interface import Attend
from grpo.models.attention.tiles import TiledAttention
from grpo.models.compiler import Compiler, compiled, eager
from grpo.models.packing import TokenTree


@dataclass(frozen=True)
class Kernels:
    """The fast kernels that are on. Each starts off, and is turned on once it has passed its check at start-up.

    With none, the model's own layers and plain matrix products serve.
    """

    fused_layers: bool = False  # norms, gates and rotations, for the families in `fused`
    compiled_layers: bool = False  # those gates and rotations, and the scores of the head, as one kernel each
    flex_attention: bool = False
    cpu_flash_attention: bool = False
    fp32_accumulation: bool = False  # a GPU adds products of half precision straight into the fp32 gradient
    recurrent_packages: bool = False  # fla, causal_conv1d and mamba_ssm, for hybrids
    # For decoding:
    joined_projections: bool = False
    flash_decoding: bool = False
    cuda_graphs: bool = False

    @property
    def names(self) -> list[str]:
        return [name for name, is_on in asdict(self).items() if is_on]

    @property
    def compiler(self) -> Compiler:
        return compiled if self.compiled_layers else eager

    def tree_attention(self, tree: TokenTree, queries: NDArray[np.int64], device: torch.device) -> Attend:
        """The attention for one pass over a tree. `queries` are the tokens that have a query, in order."""
        if self.flex_attention:
            return FlexAttention(tree, queries, device)
        return TiledAttention(tree, queries, device, self.cpu_flash_attention)
