"""Chooses the best responses in the folder of a run or of an evaluation."""

import json
import math
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import xxhash

from grpo.data.json_files import read_json
from grpo.data.rows import PlacedRow, Row
from grpo.runtime.config import read_yaml
from grpo.runtime.console import say
from grpo.runtime.errors import UserError
from grpo.runtime.run_folder import RunFolder

_SAMPLED = ("prompt", "prompt_ids", "completion_ids", "images")


def holds_rollouts(path: str) -> bool:
    """Whether `path` is the folder of a run or of an evaluation."""
    folder = Path(path).expanduser()
    return (folder / "run.json").is_file() or (folder / "evaluation.json").is_file() or bool(_named_sets(folder))


def _named_sets(folder: Path) -> list[Path]:
    """The evaluations within one of several held-out sets."""
    files = folder.glob("*/responses.jsonl")
    return sorted(file.parent for file in files if file.with_name("evaluation.json").is_file())


class RolloutLog:
    """The responses that `grpo train` or `grpo eval` stored in a folder. It holds one group at a time."""

    def __init__(self, path: str) -> None:
        self.folder = Path(path).expanduser()
        RunFolder(self.folder).facts()  # refuses a later format
        self._files = [*sorted(self.folder.glob("rollouts/step-*.jsonl")), *self.folder.glob("responses.jsonl")]
        sets = _named_sets(self.folder)
        if sets and not self._files:
            raise UserError(f"{path} holds an evaluation of each named set. Give one of them, such as {sets[0]}.")
        if not self._files:
            raise UserError(
                f"{path} holds no responses. `grpo eval` stores them, and so does `grpo train`, "
                "unless max_logged_tokens is 0."
            )

    def settings(self) -> dict[str, Any]:
        """Those with which the responses were sampled."""
        file = self.folder / "config.yaml"
        return read_yaml(file) if file.is_file() else {}

    def best(self, min_reward: float | None, per_group: int) -> Iterator[PlacedRow]:
        """The best responses of each group that have words, ended by themselves and scored well, each only once."""
        least = self._default_least_reward() if min_reward is None else min_reward
        seen: set[int] = set()
        responses = 0
        lowest = math.inf
        for group in self._groups():
            responses += len(group)
            good = [(place, row) for place, row in group if _is_good(row, least)]
            ranked = sorted(good, key=lambda placed: -placed[1]["reward"])
            distinct: dict[int, PlacedRow] = {}
            for place, row in ranked:
                distinct.setdefault(_digest(row), (place, row))
            for digest, (place, row) in list(distinct.items())[:per_group]:
                if digest not in seen:
                    seen.add(digest)
                    lowest = min(lowest, row["reward"])
                    yield place, row
        if not seen:
            raise UserError(
                f"None of the {responses} responses in {self.folder} has words, ended before its length limit and "
                f"has a reward that reaches {least:.4g}. Lower data.min_reward, or sample longer responses."
            )
        say(f"Taking {len(seen)} of the {responses} responses in {self.folder}, with rewards from {lowest:.4g} up.")

    def _default_least_reward(self) -> float:
        """Just above both the mean and the middle of the range.

        Rewards have any scale. The middle keeps out a wrong answer that earned a little for its format, and the mean
        does so where a rare penalty drags the middle down.
        """
        lowest = math.inf
        highest = -math.inf
        total = 0.0
        count = 0
        for reward in (row["reward"] for group in self._groups() for _, row in group if row["reward"] is not None):
            lowest = min(lowest, reward)
            highest = max(highest, reward)
            total += reward
            count += 1
        if not count:
            raise UserError(f"No response in {self.folder} has a reward, so none is known to be good.")
        if lowest == highest:
            raise UserError(
                f"Every response in {self.folder} has the reward {lowest:g}, so all may have failed. "
                f"If that is a success, set data.min_reward to {lowest!r}."
            )
        return math.nextafter(max(total / count, (lowest + highest) / 2), math.inf)

    def _groups(self) -> Iterator[list[PlacedRow]]:
        for file in self._files:
            rows = (_checked(f"{file}, {place}", row) for place, row in read_json(file))
            for _, group in groupby(rows, lambda placed: placed[1].get("group_id", placed[1].get("prompt_id"))):
                yield list(group)


def _checked(place: str, row: Row) -> PlacedRow:
    for key in ("prompt", "completion", "completion_ids", "reward", "finish_reason"):
        if key not in row:
            raise UserError(f"{place}: there is no {key!r}, which every stored response has.")
    return place, row


def is_episode(row: Row) -> bool:
    """Whether a response is more than its `completion`."""
    return "messages" in row.get("extras", {}) or bool(row.get("branches")) or 0 in row.get("loss_mask", ())


def _is_good(row: Row, least_reward: float) -> bool:
    has_ended = row["finish_reason"] == "stop" and bool(row["completion_ids"])
    has_words = bool(row["completion"].strip()) or is_episode(row)  # an empty answer would teach silence
    return has_ended and has_words and row["reward"] is not None and row["reward"] >= least_reward


def _digest(row: Row) -> int:
    """What tells one response from another. Log-probs and versions differ between two that are the same."""
    branches = [[branch.get(key) for key in _SAMPLED] for branch in row.get("branches", ())]
    sampled = [row.get(key) for key in _SAMPLED]
    return xxhash.xxh3_64_intdigest(json.dumps([sampled, branches]).encode())
