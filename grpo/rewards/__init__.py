"""Rewards: functions, reward models and judges that score responses.

The names here are the built-in functions, which are called as TRL calls a reward function, and as yours are.
"""

from grpo.rewards.basic import episode_return, format_check, length, length_penalty, tag_count
from grpo.rewards.maths import math_answer, math_solution

__all__ = ["episode_return", "format_check", "length", "length_penalty", "math_answer", "math_solution", "tag_count"]
