from collections.abc import Sequence
from typing import Any


def episode_return(env_reward: Sequence[float], **_: Any) -> list[float]:
    """The sum of the rewards that the environment gave."""
    return list(env_reward)
