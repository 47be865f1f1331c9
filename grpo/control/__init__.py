"""Soft actor-critic for continuous control, and a runner with rsl_rl's interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from grpo.control.runner import OffPolicyRunner
    from grpo.control.sac import SAC
    from grpo.control.torch_envs import Dock, Reach

__all__ = ["SAC", "Dock", "OffPolicyRunner", "Reach"]

_HOMES = {
    "SAC": "grpo.control.sac",
    "OffPolicyRunner": "grpo.control.runner",
    "Dock": "grpo.control.torch_envs",
    "Reach": "grpo.control.torch_envs",
}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `grpo sac --help` never imports torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
