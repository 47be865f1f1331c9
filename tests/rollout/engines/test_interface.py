"""Joining and cutting generations keeps their routing in step with their tokens."""

import numpy as np

from grpo.rollout.engines.interface import NOTHING, Generation


def generation(tokens, experts=None):
    """With one layer, which gives each token one expert."""
    routing = None if experts is None else np.array(experts, np.int16).reshape(-1, 1, 1)
    zeros = np.zeros(tokens, np.int32)
    return Generation(zeros, zeros.astype(np.float32), zeros, "abort", routing)


def experts_of(result):
    assert result.routing.dtype == np.int16
    return result.routing.flatten().tolist()


def test_each_token_keeps_the_experts_that_it_was_first_read_with():
    """After a prompt of 3 tokens: a turn of 2, a tool's reply of 2, and a turn of 1."""
    turn = NOTHING.followed_by(generation(2, [1, 2, 3, 4])).followed_by(NOTHING)
    replied = turn.followed_by(generation(2))
    assert experts_of(replied) == [1, 2, 3, 4, -1, -1]
    assert experts_of(replied.followed_by(generation(1, [9, 9, -1, 9, 5, 6, 7]))) == [1, 2, 3, 4, 5, 6, 7]
    assert generation(2).followed_by(generation(1)).routing is None


def test_a_cut_drops_the_routing_of_the_tokens_that_it_drops():
    whole = generation(3, [1, 2, 3, 4, 5])
    assert experts_of(whole.cut(1, "stop")) == [1, 2, 3]
    assert experts_of(whole.cut(8, "stop")) == [1, 2, 3, 4, 5]
