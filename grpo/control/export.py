"""A policy as one ONNX or TorchScript file, with its normaliser and its action bounds."""

import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from grpo.control.policy import SACPolicy
from grpo.runtime.extras import require
from grpo.runtime.files import written_aside

MODULES = ("onnx", "onnxscript")


def export_onnx(policy: SACPolicy, path: Path, verbose: bool = False) -> None:
    """Writes a graph from `obs` [batch, features] to `actions` [batch, joints], in float32."""
    require("control", *MODULES)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it reports each torchvision operator that it lacks
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            policy,
            (_example(policy),),
            input_names=["obs"],
            output_names=["actions"],
            dynamic_shapes=[{0: "batch"}],
            opset_version=18,
            dynamo=True,
            verbose=verbose,
        )
    assert program
    with written_aside(path) as draft:
        draft.write_bytes(program.model_proto.SerializeToString())


def export_jit(policy: SACPolicy, path: Path) -> None:
    """Writes a TorchScript module from [batch, features] to [batch, joints]. As rsl_rl's, it has a `reset()`."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of TorchScript itself
        scripted = torch.jit.script(_Deployed(policy))
        with written_aside(path) as draft, draft.open("wb") as file:
            torch.jit.save(scripted, file)


class ActorCritic(nn.Module):
    """A policy in the shape of rsl_rl 3's, which Isaac Lab's own exporters take apart. `actor` is the whole policy."""

    is_recurrent = False

    def __init__(self, policy: SACPolicy) -> None:
        super().__init__()
        self.actor = nn.Sequential(_Scriptable(policy))

    def reset(self, dones: Tensor | None = None) -> None:
        """Does nothing, since the policy has no memory."""


class _Deployed(nn.Module):
    """What a TorchScript file holds."""

    def __init__(self, policy: SACPolicy) -> None:
        super().__init__()
        self.policy = _Scriptable(policy)

    def forward(self, obs: Tensor) -> Tensor:
        return self.policy(obs)

    @torch.jit.export
    def reset(self) -> None:
        pass


class _Scriptable(nn.Module):
    """A policy that `torch.jit.script` replaces with its trace, since its Python is more than TorchScript takes."""

    def __init__(self, policy: SACPolicy) -> None:
        super().__init__()
        self.policy = policy
        self.in_features = policy.obs_dim

    def forward(self, obs: Tensor) -> Tensor:
        return self.policy(obs)

    def __prepare_scriptable__(self) -> nn.Module:
        # The only branches are on the widths of the layers, which no input changes.
        with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
            return torch.jit.trace(self.policy, _example(self.policy))


def _example(policy: SACPolicy) -> Tensor:
    """An input to trace. A batch of 1 would be taken for fixed."""
    return policy.center.new_zeros(2, policy.obs_dim)
