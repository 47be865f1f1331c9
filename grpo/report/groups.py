"""The groups that the page's browser holds. Only those are read, so the size of the logs costs no time or memory."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice
from typing import Any

from jinja2.utils import htmlsafe_json_dumps

from grpo.data.cells import are_messages
from grpo.report.runs import Row, Run, number

_BYTES = 8_000_000  # in the page, for all runs
_STEPS = 250  # over which a long run's share is spread
_RESPONSES, _CHARACTERS = 64, 6000


def collections(runs: Sequence[Run]) -> list[Row]:
    """One for each GRPO run, and for each log of an evaluation."""
    sources = [(run, *source) for run in runs for source in _sources(run) if source[1]]
    found = ({"name": name, **_sample(run, logs, _BYTES // len(sources))} for run, name, logs in sources)
    return [one for one in found if one["groups"]]


def _sources(run: Run) -> Iterator[tuple[str, list[str]]]:
    patterns = {
        "grpo": {run.name: "rollouts/step-*.jsonl"},
        "eval": {f"{run.name}: baseline": "baseline_responses.jsonl", run.name: "responses.jsonl"},
        "eval-reward": {run.name: "scores.jsonl"},
    }
    for name, pattern in patterns.get(run.kind, {}).items():
        logs = (str(path.relative_to(run.path)) for path in run.path.glob(pattern))
        yield name, sorted(logs, key=lambda log: (len(log), log))


def _sample(run: Run, logs: Sequence[str], room: int) -> Row:
    """The first groups of each log, and at least one, for as long as there is room."""
    kept: dict[int, list[Row]] = {}
    is_whole = True
    for visited, place in enumerate(_ever_finer(len(logs))):
        if visited >= _STEPS and not is_whole:
            break
        share, kept[place], rows = room / max(1, min(len(logs), _STEPS) - visited), [], run.rows(logs[place])
        for group in map(_example, rows) if run.kind == "eval-reward" else _groups(rows):
            size = len(htmlsafe_json_dumps(group)) + len(", ")
            if size > room or (size > share and kept[place]):
                is_whole = False
                break
            kept[place].append(group)
            room, share = room - size, share - size
    return {"groups": [group for place in sorted(kept) for group in kept[place]], "is_whole": is_whole}


def _ever_finer(count: int) -> list[int]:
    """The first, the last, the middle, the quarters and so on, so that any start of it spans the run."""
    halvings = range(count.bit_length() + 1)
    return list({(count - 1) * part >> depth: None for depth in halvings for part in range(2**depth + 1)})


def _groups(rows: Iterable[Row]) -> Iterator[Row]:
    for _, members in groupby(rows, lambda row: row.get("group_id", row.get("prompt_id"))):
        first = next(members)
        step = f"step {first['step']}, " if "step" in first else ""
        yield {
            "title": f"{step}prompt {first.get('prompt_id')}",
            "step": number(first.get("step")),
            "prompt": _text(first.get("prompt")),
            **_capped(map(_response, chain([first], members))),  # noqa: B031
        }


def _response(row: Row) -> Row:
    messages = (row.get("extras") or {}).get("messages")  # an episode's, or whatever a reward logged under that name
    return {
        "text": _text(messages if messages and are_messages(messages) else row.get("completion")),
        "reward": number(row.get("reward")),
        "advantage": number(row.get("advantage")),
        "parts": _parts(row.get("rewards") or {}),
        "tokens": len(row.get("completion_ids") or ()),
        "finish": row.get("finish_reason"),
    }


def _example(row: Row) -> Row:
    scored = zip(*(row.get(key, []) for key in ("completions", "scores", "truth")), strict=False)
    responses = (
        {
            "text": _text(text),
            "reward": number(score),
            "truth": number(truth),
            "parts": _parts({name: scores[place] for name, scores in row.get("rewards", {}).items()}),
        }
        for place, (text, score, truth) in enumerate(scored)
    )
    subset = f" of {row['subset']}" if row.get("subset") else ""
    return {"title": f"example {row.get('id')}{subset}", "prompt": _text(row.get("prompt")), **_capped(responses)}


def _capped(given: Iterator[Row]) -> Row:
    """A large group loses responses from the middle of its ranking. The rest keep their order."""
    responses = list(given)
    places = range(len(responses))
    missing = [place for place in places if responses[place]["reward"] is None]
    cut_off = [place for place in places if responses[place].get("finish") == "length"]
    ranked = _best_first(responses, "reward")
    from_both_ends = chain.from_iterable(zip(ranked, reversed(ranked), strict=True))
    # One of each kind that the page filters by, so that a filter judges the whole group.
    wanted = chain(missing[:1], cut_off[:1], _best_first(responses, "truth")[:1], from_both_ends, missing)
    kept = sorted(islice(dict.fromkeys(wanted), _RESPONSES))
    return {"responses": [responses[place] for place in kept], "left_out": len(responses) - len(kept)}


def _best_first(responses: Sequence[Row], score: str) -> list[int]:
    """The places of those that have this score."""
    places = (place for place, response in enumerate(responses) if response.get(score) is not None)
    return sorted(places, key=lambda place: -responses[place][score])


def _parts(scores: Row) -> Row:
    return {name: number(score) for name, score in scores.items()} if len(scores) > 1 else {}


def _text(given: Any) -> str:
    text = "\n\n".join(map(_turn, given)) if isinstance(given, list) else str(given or "")
    if (over := len(text) - _CHARACTERS) <= 0:
        return text
    return f"{text[: _CHARACTERS // 2]}\n[... {over:,} characters left out ...]\n{text[-_CHARACTERS // 2 :]}"


def _turn(turn: Row) -> str:
    parts = [f"{turn.get('role')}:"]
    if turn.get("content") not in (None, ""):  # a tool's result may be 0, False or []
        parts.append(str(turn["content"]))
    if turn.get("tool_calls"):
        parts.append(str(turn["tool_calls"]))
    return " ".join(parts)
