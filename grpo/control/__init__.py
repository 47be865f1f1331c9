"""Soft actor-critic for continuous control, and a runner with rsl_rl's interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from grpo.control.runner import OffPolicyRunner
    from grpo.control.sac import SAC

__all__ = ["SAC", "OffPolicyRunner"]

_HOMES = {"SAC": "grpo.control.sac", "OffPolicyRunner": "grpo.control.runner"}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `grpo sac --help` never imports torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
