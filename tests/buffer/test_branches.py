"""Episodes of several sequences in a checkpoint."""

from dataclasses import asdict, replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo.buffer.branches import forks
from grpo.buffer.groups import group_from_state, group_to_state
from grpo.records import Image
from grpo.runtime.checkpoint import read_checkpoint, write_checkpoint
from tests.branching import episode, forgetful_turns, group_of, sequence

few_ids = st.lists(st.sampled_from([1, 2, 256, 513]), max_size=5)  # their bytes sort in another order than they do


def through_a_checkpoint(group, folder):
    write_checkpoint(folder, group_to_state(group))
    return group_from_state(read_checkpoint(folder))


def with_images_and_routing(one):
    """A picture at every sixth id of the prompt, and routing that follows from the ids."""
    images = tuple(Image(b"%d" % place, np.array([place])) for place in range(0, len(one.prompt_ids), 6))
    read = np.concatenate([one.prompt_ids, one.ids])[:-1]
    return replace(one, images=images, routing=np.add.outer(read, np.zeros((24, 8))).astype(np.int16))


@given(st.lists(st.tuples(few_ids, few_ids), min_size=1, max_size=8))
def test_a_branch_forks_from_the_sequence_that_has_most_of_its_prompt(pairs):
    found = list(forks([sequence(*pair) for pair in pairs]))
    wholes = [prompt + ids for prompt, ids in pairs]
    for index, fork in enumerate(found, 1):
        prompt = pairs[index][0]
        most = max(n for n in range(len(prompt) + 1) for whole in wholes[:index] if whole[:n] == prompt[:n])
        assert fork.parent < index
        assert (fork.shared, wholes[fork.parent][:most]) == (most, prompt[:most])
    assert len(found) == len(pairs) - 1


def test_a_group_of_branched_episodes_comes_back_whole(tmp_path):
    turns = [with_images_and_routing(one) for one in forgetful_turns(5)]
    turns[2].routing[7] = -1
    turns[3] = replace(turns[3], routing=None, images=(turns[3].images[0], Image(b"other", np.array([6]))))
    moved = replace(turns[4], images=(Image(b"0", np.array([1])),))  # the same picture at another place
    episodes = [
        episode(*turns, moved, sequence([9], [8]), extras={"env_reward": None, "end": "done"}),
        episode(sequence([], []), prompt=[{"role": "user", "content": "Own."}], reward=None),
    ]
    group = replace(group_of(*episodes), prompt="Go.", images=(Image(b"0", np.array([3])),))
    restored = through_a_checkpoint(group, tmp_path / "step")
    np.testing.assert_equal(asdict(restored), asdict(group))
    for one in restored.trajectories[0].sequences:
        assert one.prompt_ids.dtype == np.int32
        assert one.routing is None or one.routing.dtype == np.int16


def test_a_checkpoint_grows_linearly_with_the_turns(tmp_path):
    sizes = []
    for turns in (20, 200):
        group = group_of(episode(*map(with_images_and_routing, forgetful_turns(turns))))
        through_a_checkpoint(group, tmp_path / str(turns))
        sizes.append(sum(path.stat().st_size for path in (tmp_path / str(turns)).iterdir()))
    assert sizes[1] == pytest.approx(10 * sizes[0], rel=0.1)
