"""The rows of `rollouts/`, for episodes of several sequences."""

import json
from dataclasses import replace
from hashlib import sha256

import numpy as np

from grpo.records import Image
from grpo.trainer.logs import rollout_images, rollout_rows
from tests.branching import episode, forgetful_turns, group_of, sequence
from tests.runs import sequences_of


def row_of(*sequences):
    (row,) = rollout_rows([group_of(episode(*sequences))], step=1, max_tokens=10**6)
    return json.loads(json.dumps(row))


def test_a_branch_is_logged_from_where_it_leaves_the_sequence_that_has_most_of_it():
    sequences = [
        sequence([1, 2], [3, 4, 5, 6], [1, 0, 0, 1]),
        sequence([1, 2, 3, 9], [7, 8], version=1),
        sequence([20], [21]),
        sequence([1, 2, 3, 9, 7, 30], [31]),
        sequence([1, 2, 3, 4], [5, 40]),  # a second try, which began as the first did
    ]
    row = row_of(*sequences)
    assert [(one["shared"], one["prompt_ids"]) for one in row["branches"]] == [(3, [9]), (0, [20]), (5, [30]), (4, [])]
    for logged, one in zip(sequences_of(row), sequences, strict=True):
        assert logged == {
            "prompt_ids": one.prompt_ids.tolist(),
            "completion_ids": one.ids.tolist(),
            "logprobs": one.logprobs.tolist(),
            "versions": one.versions.tolist(),
            "loss_mask": one.loss_mask.tolist(),
            "images": [],
        }
    assert "branches" not in row_of(sequences[0])


def test_a_log_grows_linearly_with_the_turns_and_so_does_its_share_of_the_limit():
    tokens = 20 + 100 * 5 + 99 * (2 + 4)
    row = row_of(*forgetful_turns(100))
    assert sum(len(one["prompt_ids"]) + len(one["completion_ids"]) for one in [row, *row["branches"]]) == tokens
    groups = [group_of(episode(*forgetful_turns(100)), group_id=index) for index in range(4)]
    assert [row["group_id"] for row in rollout_rows(groups, step=1, max_tokens=2 * tokens)] == [0, 2]


def test_the_images_of_every_sequence_are_named_and_kept():
    red, green, blue = (Image(data, np.array([index])) for index, data in enumerate([b"red", b"green", b"blue"]))
    sequences = [
        sequence([7, 7], [1], images=(red, green)),
        sequence([7, 7, 2], [1], images=(red, blue)),  # the same placeholders, for another picture
        sequence([5], [1]),
    ]
    row = row_of(*sequences)
    expected = [[sha256(image.data).hexdigest() for image in one.images] for one in sequences]
    assert [one["images"] for one in sequences_of(row)] == expected
    assert row["branches"][0]["images"] == [blue.digest]
    group = group_of(episode(sequence([5], [1])), episode(*sequences))
    assert [image.data for image in rollout_images([group], 100)] == [b"red", b"green", b"blue"]


def test_episodes_that_failed_before_any_call_are_logged():
    assert sequences_of(row_of(sequence([], [])))[0]["completion_ids"] == []


def test_an_episode_that_began_with_another_prompt_or_picture_names_its_task():
    own, other = (Image(data, np.array([0])) for data in (b"the row's", b"the agent's"))
    episodes = [
        episode(sequence([7], [1], images=(own,))),
        episode(sequence([7], [1], images=(own,)), prompt="Reworded."),
        episode(sequence([7], [1], images=(own,)), sequence([7], [1], images=(other,))),
    ]
    group = replace(group_of(*episodes), prompt="Go.", images=(own,))
    task = {"prompt": "Go.", "images": [own.digest]}
    assert [row.get("task") for row in rollout_rows([group], step=1, max_tokens=100)] == [None, task, task]
