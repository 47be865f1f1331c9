"""Scores responses. The built-in functions follow TRL's calling convention, as yours do."""

from grpo.rewards.episodes import episode_return
from grpo.rewards.maths import math_answer, math_solution
from grpo.rewards.text import format_check, length, length_penalty, tag_count

__all__ = ["episode_return", "format_check", "length", "length_penalty", "math_answer", "math_solution", "tag_count"]
