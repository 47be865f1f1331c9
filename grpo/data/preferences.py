"""Reads preference data as examples, one at a time, so that memory does not grow with the rows."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from grpo.data.cells import BadRow, check_no_media, is_blank
from grpo.data.config import PreferenceConfig
from grpo.data.conversations import as_prompt_or_response, split_prompt
from grpo.data.folders import files_in, is_readable, splits_named, was_saved_to_disk, without_suffixes
from grpo.data.layouts import Layout, find_layout, is_conversation, known_columns, prompt_columns_in
from grpo.data.prompts import with_lead
from grpo.data.rows import Row
from grpo.data.sources import read_rows, tidied
from grpo.records import Prompt
from grpo.runtime.errors import UserError

MAX_CANDIDATES = 1024

# LLMBar's own files, under the names that RewardBench gives them.
_LLMBAR = {"natural": "llmbar-natural"} | {
    f"adversarial_{name.lower()}": f"llmbar-adver-{name}" for name in ("neighbor", "GPTInst", "GPTOut", "manual")
}


@dataclass(frozen=True)
class Example:
    """Responses to one prompt."""

    id: Any
    subset: str | None
    form: str  # pair, lists (of chosen and rejected responses), scores, or group
    prompt: Prompt
    completions: list[Prompt]
    truth: list[float] | None  # higher is better; a group's comes from the trusted reward
    columns: Mapping[str, Any]
    completion_ids: list[list[int]] | None = None
    is_prompt_guessed: bool = False  # from how strings begin


def read_preferences(config: PreferenceConfig, wanted: Collection[str] = ()) -> Iterator[Example]:
    """`wanted` are the columns that rewards ask for by name."""
    path, split = config.to_measure
    subsets = _subsets_in(Path(path).expanduser()) if split == "auto" and not config.subset else {}
    for source in subsets or [path]:
        names = known_columns(config)
        rows = tidied(source, read_rows(source, config.subset, split, names), [*names, *wanted])
        if not (first := next(rows, None)):
            raise UserError(f"{source} has no rows.")
        layout = find_layout(source, first[1], config)
        stem = Path(source.removesuffix(".gz")).stem
        is_llmbar = layout.columns == ["input", "output_1", "output_2", "label"] and stem.lower() in _LLMBAR
        subset = _LLMBAR[stem.lower()] if is_llmbar else subsets.get(source)
        examples = _examples(source, chain([first], rows), layout, subset, wanted)
        yield from _gathered(source, examples) if layout.form == "rows" else examples


def _examples(
    source: str, rows: Iterator[tuple[str, Row]], layout: Layout, subset: str | None, wanted: Collection[str]
) -> Iterator[Example]:
    config, used = layout.config, {"prompt", layout.truth, *layout.responses}
    first_guessed = first_given = None
    for number, (place, row) in enumerate(rows):
        prompt_columns = layout.prompt or prompt_columns_in([name for name in row if not is_blank(row[name])])
        try:
            check_no_media(row, wanted)
            responses, truth = layout.read(row)
            if len(responses) > MAX_CANDIDATES:
                raise BadRow(f"it has more than the limit of {MAX_CANDIDATES:,} responses")
            given = _prompt(row, prompt_columns, layout)
            prompt, completions = split_prompt(given, list(map(as_prompt_or_response, responses)))
            if is_blank(prompt if isinstance(prompt, str) else [turn["content"] for turn in prompt]):
                raise BadRow(
                    "there is no prompt, and the responses do not begin with one that they share. Name its column "
                    f"in data.prompt_column. The columns are: {', '.join(row):.1000}"
                )
        except BadRow as error:
            raise UserError(f"{source}, {place}: {error}.") from None
        if isinstance(system := row.get("system"), str) and system.strip():
            prompt = with_lead(prompt, config.model_copy(update={"system_prompt": system}), chat=True)
        else:
            prompt = with_lead(prompt, config, chat=config.chat is True)
        has_lists = (
            layout.form == "chosen" and isinstance(cell := row[layout.responses[1]], list) and not is_conversation(cell)
        )
        form = "lists" if has_lists else "pair" if layout.form in ("chosen", "label") else "scores"
        own_subset = "" if row.get(config.subset_column) is None else str(row[config.subset_column]).strip()
        columns = {name: value for name, value in row.items() if name not in used}
        is_guessed = not prompt_columns and isinstance(completions[0] if completions else None, str)
        if is_guessed:
            first_guessed = first_guessed or place
        elif prompt_columns:
            first_given = first_given or place
        if first_guessed and first_given:
            raise UserError(f"{source}, {first_guessed}: there is no prompt, though {first_given} has one.")
        yield Example(
            row.get("id", number), own_subset or subset, form, prompt, completions, truth, columns, None, is_guessed
        )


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


def _prompt(row: Row, columns: Sequence[str], layout: Layout) -> Prompt:
    """Alpaca's rows have it in two parts: an instruction, and an input that may be empty."""
    parts = [as_prompt_or_response(row[name]) for name in columns if row.get(name) not in (None, [])]
    parts = [part for part in parts if not isinstance(part, str) or part.strip()]
    if columns and not parts:
        raise BadRow(f"{columns[0]!r} is empty")
    if not columns and layout.form == "rows":
        raise BadRow("there is no prompt to group the responses by. Name its column in data.prompt_column")
    return parts[0] if len(parts) == 1 else "\n\n".join(map(str, parts))


def _subsets_in(folder: Path) -> dict[str, str]:
    """The subset's name for each file. Empty for a folder that is one data set: saved by `datasets`, or in splits."""
    if not folder.is_dir() or was_saved_to_disk(folder):
        return {}
    paths = [file.relative_to(folder) for file in files_in(folder)]
    has_own_files = any(len(path.parts) == 1 and is_readable(path) for path in paths)
    has_splits = len(paths) > 1 and any("train" in splits_named(path) for path in paths)
    if has_splits or not has_own_files:
        return {}
    return {str(folder / path): without_suffixes(path).as_posix() for path in paths}
