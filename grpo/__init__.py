"""GRPO post-training for Hugging Face language models."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from grpo.compat.config import GRPOConfig
    from grpo.compat.trainer import GRPOTrainer
    from grpo.learner.learner import Learner
    from grpo.learner.results import NotFinite
    from grpo.records import Sample

__all__ = ["GRPOConfig", "GRPOTrainer", "Learner", "NotFinite", "Sample"]

# Torch reads this at its first allocation. Huge pages save a CPU run a tenth of its time in page faults.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

_HOMES = {
    "GRPOConfig": "grpo.compat.config",
    "GRPOTrainer": "grpo.compat.trainer",
    "Learner": "grpo.learner.learner",
    "NotFinite": "grpo.learner.results",
    "Sample": "grpo.records",
}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `grpo --help` and reward workers never import torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'grpo' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
