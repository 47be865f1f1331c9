"""Made-up episodes of several token sequences."""

import numpy as np

from grpo.records import Group, TokenSequence, Trajectory


def sequence(prompt_ids, ids, loss_mask=None, version=0, **fields):
    ids = np.array(ids, np.int32)
    return TokenSequence(
        prompt_ids=np.array(prompt_ids, np.int32),
        ids=ids,
        logprobs=(-1 - ids % 8 / 4).astype(np.float32),
        versions=np.full(len(ids), version, np.int32),
        loss_mask=np.ones(len(ids), bool) if loss_mask is None else np.array(loss_mask, bool),
        **fields,
    )


def episode(*sequences, prompt="Go.", finish_reason="stop", **fields):
    return Trajectory(prompt, sequences, finish_reason, **{"messages": [], "reward": 1.0} | fields)


def group_of(*episodes, group_id=0):
    return Group(group_id, prompt_id=group_id, policy_version=0, trajectories=episodes)


def forgetful_turns(turns, seed=0):
    """A sequence for each turn. Each writes 5 ids, of which later turns see the last 2, and gets 4 in reply."""
    random = np.random.default_rng(seed)
    history = list(range(10, 30))
    sequences = []
    for _ in range(turns):
        written = [3, *random.integers(10, 250, 4)]
        sequences.append(sequence(history, written))
        history = [*history, *written[-2:], *random.integers(10, 250, 4)]
    return sequences
