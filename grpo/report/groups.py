"""The section of responses: the sample of logged groups through which the page lets one browse.

Only the groups in the sample are read, so the size of the logs costs no time or memory.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from jinja2.utils import htmlsafe_json_dumps

from grpo.data.messages import are_messages, image_parts
from grpo.report.runs import Json, LoggedRun, finite
from grpo.rewards.images import marked_text
from grpo.runtime.response_rows import Row, completion_ids_of, digests_of, task_of

_BYTES = 8_000_000  # in the page, for all runs
_STEPS = 250  # over which a long run's share is spread
_RESPONSES = 64  # of one group
_CHARACTERS = 6000  # of one prompt or response


def collections(runs: Sequence[LoggedRun]) -> list[Json]:
    """The collections of groups: one for each GRPO run, and one for each log of an evaluation."""
    sources = [(run, name, logs) for run in runs for name, logs in _logs_by_collection(run) if logs]
    samples = [{"name": name, **_sample(run, logs, room=_BYTES // len(sources))} for run, name, logs in sources]
    return [sample for sample in samples if sample["groups"]]


def _logs_by_collection(run: LoggedRun) -> Iterator[tuple[str, list[str]]]:
    """The name of each of a run's collections, and its logs in order of step."""
    patterns = {
        "grpo": {run.name: "rollouts/step-*.jsonl"},
        "eval": {f"{run.name}: baseline": "baseline_responses.jsonl", run.name: "responses.jsonl"},
        "eval-reward": {run.name: "scores.jsonl"},
    }
    for name, pattern in patterns.get(run.kind, {}).items():
        logs = (str(path.relative_to(run.path)) for path in run.path.glob(pattern))
        yield name, sorted(logs, key=lambda log: (len(log), log))


def _sample(run: LoggedRun, logs: Sequence[str], room: int) -> Json:
    """The first groups of each log, for as long as there is `room`, in bytes.

    Each log gets an even share of the room that is left, and its first group even if that is more.
    """
    kept: dict[int, list[Json]] = {}  # by the log's index
    is_whole = True
    for visited, index in enumerate(coarse_to_fine(len(logs))):
        if visited >= _STEPS and not is_whole:
            break
        logs_left = max(1, min(len(logs), _STEPS) - visited)
        share = room / logs_left
        kept[index] = []
        rows = run.rows(logs[index])
        groups = map(_group_of_example, rows) if run.kind == "eval-reward" else _groups_of_responses(rows)
        for group in groups:
            size = len(htmlsafe_json_dumps(group)) + len(", ")
            if size > room or (size > share and kept[index]):
                is_whole = False
                break
            kept[index].append(group)
            room -= size
            share -= size
    return {"groups": [group for index in sorted(kept) for group in kept[index]], "is_whole": is_whole}


def coarse_to_fine(count: int) -> list[int]:
    """The indices below `count` in an order of which any start spans them: the ends, the middle, the quarters..."""
    last = count - 1
    indices = []
    for halvings in range(count.bit_length() + 1):
        parts = 2**halvings
        indices += [last * part // parts for part in range(parts + 1)]
    return list(dict.fromkeys(indices))


def _groups_of_responses(rows: Iterable[Json]) -> Iterator[Json]:
    """The groups in a log that has a line for each response."""
    for _, members in groupby(rows, key=lambda row: row.get("group_id", row.get("prompt_id"))):
        responses = []
        openings = []
        for row in members:
            opening, later_images = _opening(row)
            openings.append(opening)
            responses.append(_response(row) | ({"images": later_images} if later_images else {}))
        heading = openings[0]
        if any(opening != heading for opening in openings):
            heading, _ = _opening(task_of(row))
            responses = [one | {"opening": own} for one, own in zip(responses, openings, strict=True)]
        step = f"step {row['step']}, " if "step" in row else ""
        title = f"{step}prompt {row.get('prompt_id')}"
        yield {"title": title, "step": finite(row.get("step")), **heading, **_capped(responses)}


def _opening(row: Row) -> tuple[Json, list[str]]:
    """A row's prompt with its pictures, and the pictures that came later in its episode."""
    prompt = row.get("prompt", "")
    digests = digests_of(row)
    count = len(digests)
    if "task" in row:  # without one, a row has only its task's pictures
        count = len(image_parts(prompt)) if are_messages(prompt) else 0
    images = {"images": digests[:count]} if digests[:count] else {}
    return {"prompt": _text(prompt), **images}, digests[count:]


def _response(row: Json) -> Json:
    messages = (row.get("extras") or {}).get("messages")  # an episode's, or whatever a reward logged under that name
    has_no_rewards = row.get("reward") is None and row.get("rewards") == {}  # as with a teacher alone
    return {
        "text": _text(messages if messages and are_messages(messages) else row.get("completion")),
        "reward": finite(row.get("reward")),
        "advantage": finite(row.get("advantage")),
        "parts": _parts_of_reward(row.get("rewards") or {}),
        "tokens": len(completion_ids_of(row)),
        "finish": row.get("finish_reason"),
        **({"has_no_rewards": True} if has_no_rewards else {}),
        **({"sequences": 1 + len(row["branches"])} if row.get("branches") else {}),
    }


def _group_of_example(row: Json) -> Json:
    """The group in one line of a reward evaluation's log."""
    scored = zip(row.get("completions", []), row.get("scores", []), row.get("truth", []), strict=False)
    responses = [
        {
            "text": _text(text),
            "reward": finite(score),
            "truth": finite(truth),
            "parts": _parts_of_reward({name: scores[index] for name, scores in row.get("rewards", {}).items()}),
        }
        for index, (text, score, truth) in enumerate(scored)
    ]
    subset = f" of {row['subset']}" if row.get("subset") else ""
    title = f"example {row.get('id')}{subset}"
    heading, _ = _opening(row)
    return {"title": title, **heading, **_capped(responses)}


def _capped(responses: Sequence[Json]) -> Json:
    """The responses to show, in their order, and how many are left out from the middle of a large group's ranking."""
    missing = [index for index, response in enumerate(responses) if response["reward"] is None]
    cut_off = [index for index, response in enumerate(responses) if response.get("finish") == "length"]
    # First one of each kind that the page filters by, so that a filter judges the whole group.
    wanted = missing[:1] + cut_off[:1] + _best_first(responses, "truth")[:1]
    ranked = _best_first(responses, "reward")
    for high, low in zip(ranked, reversed(ranked), strict=True):
        wanted += [high, low]
    wanted += missing
    kept = list(dict.fromkeys(wanted))[:_RESPONSES]
    return {"responses": [responses[index] for index in sorted(kept)], "left_out": len(responses) - len(kept)}


def _best_first(responses: Sequence[Json], score: str) -> list[int]:
    """The indices of the responses that have this score, from the highest down."""
    indices = [index for index, response in enumerate(responses) if response.get(score) is not None]
    return sorted(indices, key=lambda index: -responses[index][score])


def _parts_of_reward(scores: Json) -> Json:
    """Each reward function's score. Nothing if there is only one, which would repeat the reward."""
    return {name: finite(score) for name, score in scores.items()} if len(scores) > 1 else {}


def _text(given: Any) -> str:
    """A string or messages as text. A long one loses its middle."""
    text = "\n\n".join(map(_text_of_turn, given)) if isinstance(given, list) else str(given or "")
    excess = len(text) - _CHARACTERS
    if excess <= 0:
        return text
    half = _CHARACTERS // 2
    return f"{text[:half]}\n[... {excess:,} characters left out ...]\n{text[-half:]}"


def _text_of_turn(turn: Json) -> str:
    parts = [f"{turn.get('role')}:"]
    if turn.get("content") not in (None, ""):  # a tool's result may be 0, False or []
        parts.append(marked_text(turn["content"]))
    if turn.get("tool_calls"):
        parts.append(str(turn["tool_calls"]))
    return " ".join(parts)
