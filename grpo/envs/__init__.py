"""Environments and tools, and a pool for environments that are costly to make or limited in number."""

from grpo.envs.arithmetic import calculator
from grpo.envs.games import Doors
from grpo.envs.openra import RustEnvHandle
from grpo.envs.pool import EnvPool

__all__ = ["Doors", "EnvPool", "RustEnvHandle", "calculator"]
