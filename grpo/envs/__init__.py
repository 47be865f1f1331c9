"""Environments, and a pool for those that are costly to make or limited in number."""

from grpo.envs.openra import RustEnvHandle
from grpo.envs.pool import EnvPool

__all__ = ["EnvPool", "RustEnvHandle"]
