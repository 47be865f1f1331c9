"""Notes NaN and infinity in an environment's answers on the device, so that the host need not ask at every step."""

from collections.abc import Mapping

import torch
from torch import Tensor

from grpo.runtime.errors import UserError


class NanWatch:
    """Remembers where values were not finite, until `check` raises it.

    `is_clean` is a flag on the device. While it is off, nothing of a step may be used: a simulator that blows up gives
    huge finite values too.
    """

    def __init__(self, device: torch.device) -> None:
        self.is_clean = torch.ones((), dtype=torch.bool, device=device)
        self._faults: dict[str, Tensor] = {}  # for each name, [environments, features]
        self._parts: dict[str, Mapping[str, int]] = {}

    def note(self, name: str, values: Tensor, parts: Mapping[str, int]) -> None:
        """Looks at values, [environments, features].

        `parts` has, for each run of features in order, what to say of a fault there, and the run's width.
        """
        is_faulty = (values * 0).bool()  # NaN is true. This takes fewer kernels than `isfinite`.
        self.is_clean = self.is_clean & ~is_faulty.any()
        self._faults[name] = is_faulty | self._faults.get(name, is_faulty)
        self._parts[name] = parts

    def check(self) -> None:
        """Raises the first fault since the last call, if there was one. This waits for the device."""
        if self.is_clean:
            return
        faults = self._faults
        self._faults = {}
        self.is_clean = torch.ones_like(self.is_clean)
        for name, is_faulty in faults.items():
            parts = self._parts[name]
            for message, of_part in zip(parts, is_faulty.split(list(parts.values()), 1), strict=True):
                if of_part.any():
                    raise UserError(f"{message} in {_where(of_part.any(1))}.")


def _where(faulty: Tensor) -> str:
    """Names the environments that a mask marks, for a message."""
    first, *others = faulty.nonzero().flatten().tolist()
    return f"environment {first}" + (f" and {len(others)} more" if others else "")
