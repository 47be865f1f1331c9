"""The Rust OpenRA simulator (github.com/yxc20089/OpenRA-Rust). It is GPL, built by the user, and no dependency."""

from collections.abc import Sequence
from typing import Any

from grpo.runtime.errors import UserError


class RustEnvHandle:
    """Gives `OpenRAEnv`, whose seed is fixed when it is made, a `reset` that takes one."""

    def __init__(self, scenario_path: str, seed: int) -> None:
        try:
            import openra_train
        except ImportError:
            raise _NotBuilt(
                "openra_train is not installed. Clone github.com/yxc20089/OpenRA-Rust, and in its openra-train folder "
                "run: maturin develop --release. For another environment, give the pool an env_factory."
            ) from None
        self.scenario_path = scenario_path
        self.seed = seed
        self.Command = openra_train.Command
        self._make = openra_train.OpenRAEnv
        self._env = self._make(str(scenario_path), seed)

    def reset(self, seed: int | None = None) -> Any:
        if seed is not None and seed != self.seed:
            self._env = self._make(str(self.scenario_path), seed)
            self.seed = seed
        return self._env.reset()

    def step(self, commands: Sequence[Any]) -> tuple[Any, float, bool, dict[str, Any]]:
        return self._env.step(list(commands))

    def close(self) -> None:
        self._env = None  # it has no close of its own, and is freed with its last reference


class _NotBuilt(UserError, ImportError):
    pass
