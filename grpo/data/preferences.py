"""Reads preference data as examples, one at a time, so that memory does not grow with the rows."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

from grpo.data.config import PreferenceConfig
from grpo.data.files import Row, column_key
from grpo.data.layouts import BadRow, Layout, find_layout, known_columns
from grpo.data.prompts import with_lead
from grpo.data.sources import SUFFIXES, read_rows, tidied
from grpo.data.tables import are_messages
from grpo.runtime.errors import UserError
from grpo.runtime.records import Prompt

MAX_CANDIDATES = 1024

# LLMBar's own files, under the names that RewardBench gives them.
_LLMBAR = {"natural": "llmbar-natural"} | {
    f"adversarial_{name.lower()}": f"llmbar-adver-{name}" for name in ("neighbor", "GPTInst", "GPTOut", "manual")
}


@dataclass(frozen=True)
class Example:
    """Responses to one prompt, which is empty where each response is a whole text."""

    id: Any
    subset: str | None
    form: str  # pair, lists (of chosen and rejected responses), scores, or group
    prompt: Prompt
    completions: list[Prompt]
    truth: list[float] | None  # higher is better; a group's comes from the trusted reward
    columns: Mapping[str, Any]
    completion_ids: list[list[int]] | None = None


def read_preferences(config: PreferenceConfig, wanted: Collection[str] = ()) -> Iterator[Example]:
    """`wanted` are the columns that rewards ask for by name."""
    path, split = config.to_measure
    is_folder_of_files = Path(path).expanduser().is_dir() and split == "auto" and not config.subset
    files = sorted(Path(path).expanduser().glob("[!.]*")) if is_folder_of_files else []
    files = [file for file in files if file.suffix.lower() in SUFFIXES and file.is_file()]
    for source in list(map(str, files)) or [path]:
        names = known_columns(config)
        rows = tidied(source, read_rows(source, config.subset, split, names), [*names, *wanted])
        if not (first := next(rows, None)):
            raise UserError(f"{source} has no rows.")
        layout, stem = find_layout(source, first[1], config), Path(source).stem
        is_llmbar = layout.columns == ["input", "output_1", "output_2", "label"] and stem.lower() in _LLMBAR
        subset = _LLMBAR[stem.lower()] if is_llmbar else stem if files else None
        examples = _examples(source, chain([first], rows), layout, subset)
        yield from _gathered(source, examples) if layout.form == "rows" else examples


def _examples(source: str, rows: Iterator[tuple[str, Row]], layout: Layout, subset: str | None) -> Iterator[Example]:
    config, used = layout.config, set(layout.columns)
    for number, (place, row) in enumerate(rows):
        try:
            responses, truth = layout.read(row)
            if len(responses) > MAX_CANDIDATES:
                raise BadRow(f"it has more than the limit of {MAX_CANDIDATES:,} responses")
            prompt, completions = _split(row.get(layout.prompt or ""), list(map(_text, responses)), layout)
        except BadRow as error:
            raise UserError(f"{source}, {place}: {error}.") from None
        if prompt:
            prompt = with_lead(prompt, config, chat=config.chat is True)
        has_lists = (
            layout.form == "chosen" and isinstance(cell := row[layout.responses[1]], list) and not are_messages(cell)
        )
        form = "lists" if has_lists else "pair" if layout.form in ("chosen", "label") else "scores"
        own_subset = "" if row.get(config.subset_column) is None else str(row[config.subset_column]).strip()
        columns = {name: value for name, value in row.items() if name not in used}
        yield Example(row.get("id", number), own_subset or subset, form, prompt, completions, truth, columns)


def _gathered(source: str, rows: Iterator[Example]) -> Iterator[Example]:
    """A prompt's rows may lie anywhere in the file, so this form alone is held in memory."""
    by_prompt: dict[str, list[Example]] = {}
    for row in rows:
        prompt = row.prompt.strip() if isinstance(row.prompt, str) else row.prompt
        by_prompt.setdefault(json.dumps([row.subset, prompt], default=str), []).append(row)
    for same in by_prompt.values():
        if len(same) > MAX_CANDIDATES:
            raise UserError(f"{source} has more than {MAX_CANDIDATES:,} responses to {same[0].prompt!r:.80}.")
        truth = [score for row in same for score in row.truth or []]
        yield replace(same[0], completions=[row.completions[0] for row in same], truth=truth)


def _text(value: Any) -> Prompt:
    if isinstance(value, dict):
        value = [value]
    if value and are_messages(value):
        return [{**turn, "role": column_key(str(turn["role"]))} for turn in value]
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        return str(value)
    raise BadRow(f"expected a string or a list of messages with `role` and `content`, not {value!r:.80}")


def _split(given: Any, responses: Sequence[Prompt], layout: Layout) -> tuple[Prompt, list[Prompt]]:
    """The prompt and the responses. Whole conversations hold their own prompt: the turns that they share."""
    chats = [one for one in responses if isinstance(one, list)]
    if chats and len(chats) == len(responses) and all(chat[0]["role"] != "assistant" for chat in chats):
        turns = zip(*(chat[:-1] for chat in chats), strict=False)
        shared = [same[0] for same in takewhile(lambda same: same.count(same[0]) == len(same), turns)]
        return shared, [chat[len(shared) :] for chat in chats]
    if layout.prompt and (given is None or given == [] or not str(given).strip()):
        raise BadRow(f"{layout.prompt!r} is empty")
    if not layout.prompt and layout.form == "rows":
        raise BadRow("there is no prompt to group the responses by. Name its column in data.prompt_column")
    prompt = _text(given) if layout.prompt else ""
    if chats and isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}] if prompt else []
    return prompt, list(responses)
