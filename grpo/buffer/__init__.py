"""Holds experience between the workers that make it and the learner."""

from grpo.buffer.detached import DetachedReplayBuffer
from grpo.buffer.responses import GroupAwareReplayBuffer, GroupBufferEntry

__all__ = ["DetachedReplayBuffer", "GroupAwareReplayBuffer", "GroupBufferEntry"]
