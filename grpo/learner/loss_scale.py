"""Dynamic loss scaling, which keeps small gradients from vanishing in fp16."""

from dataclasses import dataclass

_LOWEST = 1.0
_HIGHEST = 2.0**24
_BACKOFF = 4
_GROWTH_INTERVAL = 200


@dataclass(frozen=True)
class LossScale:
    """The loss is multiplied by `value`, a power of two, and the fp32 gradient is divided by it."""

    value: float = 2.0**16
    good_updates: int = 0  # since it last changed

    @property
    def can_fall(self) -> bool:
        return self.value > _LOWEST

    def after_overflow(self) -> "LossScale":
        return LossScale(max(self.value / _BACKOFF, _LOWEST))

    def after_update(self) -> "LossScale":
        if self.good_updates + 1 < _GROWTH_INTERVAL:
            return LossScale(self.value, self.good_updates + 1)
        return LossScale(min(2 * self.value, _HIGHEST))
