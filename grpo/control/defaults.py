"""The options that follow the number of environments on a rank, unless they are set.

More environments give more new transitions in an iteration, so they get more updates and larger batches. The updates
grow less than in proportion, and stop growing: a fast simulator's transitions cost far less than updates do. To make
up for that, each target reaches further ahead.
"""

from typing import NamedTuple

from grpo.control.config import SACConfig

_WARM_UP_ITERATIONS = 10
_RANDOM_EPISODES = 5
_MOST_RANDOM_STEPS = 5000
_BUFFER_ITERATIONS = 1000
_MOST_BUFFER_BYTES = 4 * 10**9  # that more environments may raise it to


class Schedule(NamedTuple):
    """SAC's options of these names, each with its value."""

    batch_size: int
    gradient_steps: int
    n_steps: int
    learning_starts: int
    random_steps: int
    buffer_size: int


def schedule(config: SACConfig, num_envs: int, transition_bytes: int) -> Schedule:
    wanted_size = min(_BUFFER_ITERATIONS * num_envs, _MOST_BUFFER_BYTES // transition_bytes)
    return Schedule(
        batch_size=config.batch_size or min(max(num_envs // 2, 128), 2048),
        gradient_steps=config.gradient_steps or min(round(num_envs**0.5), 16),
        n_steps=config.n_steps or (3 if num_envs >= 64 else 1),
        learning_starts=_learning_starts(config, num_envs),
        random_steps=random_steps(config, num_envs, time_limit=0),
        buffer_size=config.buffer_size or max(1_000_000, wanted_size),
    )


def random_steps(config: SACConfig, num_envs: int, time_limit: int) -> int:
    """How many transitions get uniform actions.

    A policy that takes over too early falls over, and then learns mostly how to move on its back.
    """
    if config.random_steps is not None:
        return config.random_steps
    return max(_learning_starts(config, num_envs), min(_RANDOM_EPISODES * time_limit, _MOST_RANDOM_STEPS))


def _learning_starts(config: SACConfig, num_envs: int) -> int:
    if config.learning_starts is not None:
        return config.learning_starts
    return max(1000, _WARM_UP_ITERATIONS * num_envs)
