"""Reads preference data as examples, one at a time, so that memory does not grow with the rows."""

import json
import pickle
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import chain
from pathlib import Path
from typing import Any

from grpo.data.config import PreferenceConfig
from grpo.data.folders import files_in, is_readable, splits_named, was_saved_to_disk, without_suffixes
from grpo.data.implicit_prompts import split_prompt
from grpo.data.messages import are_messages, check_text, image_parts, role_of, standardized, unpacked
from grpo.data.preference_formats import (
    PreferenceFormat,
    RowPerResponse,
    find_format,
    known_columns,
    prompt_columns_in,
)
from grpo.data.prompts import with_lead
from grpo.data.rows import BadRow, PlacedRow, Row, check_no_media, is_blank, is_nan
from grpo.data.sources import read_rows, tidied
from grpo.records import Prompt
from grpo.runtime.errors import UserError

MAX_CANDIDATES = 1024

_LLMBAR_COLUMNS = ["input", "output_1", "output_2", "label"]
_LLMBAR_SUBSETS = {  # LLMBar's own files, and the names that RewardBench gives them
    "natural": "llmbar-natural",
    "adversarial_neighbor": "llmbar-adver-neighbor",
    "adversarial_gptinst": "llmbar-adver-GPTInst",
    "adversarial_gptout": "llmbar-adver-GPTOut",
    "adversarial_manual": "llmbar-adver-manual",
}


@dataclass(frozen=True)
class Example:
    """Several responses to one prompt, and the truth about which are better."""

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
    """The examples of the data set that `config` names. `wanted` are the columns that rewards ask for by name."""
    path, split = config.to_measure
    subsets = _subsets_in(Path(path).expanduser()) if split == "auto" and not config.subset else {}
    known = known_columns(config)
    for source in subsets or [path]:
        rows = tidied(source, read_rows(source, config.subset, split, header_names=known), [*known, *wanted])
        first = next(rows, None)
        if first is None:
            raise UserError(f"{source} has no rows.")
        _, first_row = first
        data_format = find_format(source, first_row, config)
        subset = _llmbar_subset(source, data_format) or subsets.get(source)
        examples = _examples(source, chain([first], rows), data_format, subset, wanted)
        if isinstance(data_format, RowPerResponse):
            examples = _grouped_by_prompt(source, examples)
        yield from examples


def is_folder_of_subsets(path: str) -> bool:
    """Whether a path is a folder of files whose names say nothing of splits."""
    names = _subsets_in(Path(path).expanduser()).values()
    return bool(names) and not any(splits_named(Path(name)) for name in names)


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


def _llmbar_subset(source: str, data_format: PreferenceFormat) -> str | None:
    if [*data_format.prompt_columns, *data_format.judged_columns] != _LLMBAR_COLUMNS:
        return None
    return _LLMBAR_SUBSETS.get(Path(source.removesuffix(".gz")).stem.lower())


def _examples(
    source: str, rows: Iterable[PlacedRow], data_format: PreferenceFormat, subset: str | None, wanted: Collection[str]
) -> Iterator[Example]:
    """An example for each row. A prompt is guessed from how the responses begin only if no row states one."""
    config = data_format.config
    used_columns = {"prompt", *data_format.judged_columns}
    first_guessed = None  # the place of the first row of each kind
    first_stated = None
    for number, (place, row) in enumerate(rows):
        prompt_columns = data_format.prompt_columns
        if not prompt_columns:
            prompt_columns = prompt_columns_in([name for name in row if not is_blank(row[name])])
        try:
            check_no_media(row, wanted)
            prompt, completions, truth = _read_row(row, prompt_columns, data_format)
        except BadRow as error:
            raise UserError(f"{source}, {place}: {error}.") from None

        is_guessed = not prompt_columns and len(completions) > 0 and isinstance(completions[0], str)
        if is_guessed:
            first_guessed = first_guessed or place
        elif prompt_columns:
            first_stated = first_stated or place
        if first_guessed and first_stated:
            raise UserError(f"{source}, {first_guessed}: there is no prompt, though {first_stated} has one.")

        yield Example(
            id=row.get("id", number),
            subset=_own_subset(row, config) or subset,
            form=data_format.form_of(row),
            prompt=_with_lead_of_row(prompt, row, config),
            completions=completions,
            truth=truth,
            columns={name: value for name, value in row.items() if name not in used_columns},
            is_prompt_guessed=is_guessed,
        )


def _read_row(
    row: Row, prompt_columns: Sequence[str], data_format: PreferenceFormat
) -> tuple[Prompt, list[Prompt], list[float]]:
    """A row's prompt, its completions, and the true score of each."""
    responses, truth = data_format.read(row)
    if len(responses) > MAX_CANDIDATES:
        raise BadRow(f"it has more than the limit of {MAX_CANDIDATES:,} responses")
    if not prompt_columns and isinstance(data_format, RowPerResponse):
        raise BadRow("there is no prompt to group the responses by. Name its column in data.prompt_column")
    stated = _stated_prompt(row, prompt_columns)
    prompt, completions = split_prompt(stated, [_as_text_or_messages(response) for response in responses])
    if is_blank(prompt if isinstance(prompt, str) else [turn["content"] for turn in prompt]):
        raise BadRow(
            "there is no prompt, and the responses do not begin with one that they share. Name its column "
            f"in data.prompt_column. The columns are: {', '.join(row):.1000}"
        )
    return prompt, completions, truth


def _stated_prompt(row: Row, columns: Sequence[str]) -> Prompt:
    """The prompt in `columns`, or "" with none. Alpaca's rows have an instruction, and an input that may be empty."""
    parts = [_as_text_or_messages(row[name]) for name in columns if row.get(name) not in (None, [])]
    parts = [part for part in parts if not isinstance(part, str) or part.strip()]
    if columns and not parts:
        raise BadRow(f"{columns[0]!r} is empty")
    return parts[0] if len(parts) == 1 else "\n\n".join(map(str, parts))


def _as_text_or_messages(cell: Any) -> Prompt:
    """The prompt or the response that a cell holds."""
    cell = standardized([cell] if isinstance(cell, dict) else unpacked(cell))
    if are_messages(cell) and image_parts(cell):
        raise BadRow("a message has image content, and preference data must be text")
    check_text(cell)
    if cell and are_messages(cell):
        return [{**turn, "role": role_of(turn)} for turn in cell]
    if isinstance(cell, str | int | float) and not isinstance(cell, bool) and not is_nan(cell):
        return str(cell)
    raise BadRow(f"expected a string or a list of messages with `role` and `content`, not {cell!r:.80}")


def _with_lead_of_row(prompt: Prompt, row: Row, config: PreferenceConfig) -> Prompt:
    """The prompt after the system prompt and the few-shot examples. A column `system` replaces `data.system_prompt`."""
    system = row.get("system")
    if isinstance(system, str) and system.strip():
        return with_lead(prompt, config.model_copy(update={"system_prompt": system}), chat=True)
    return with_lead(prompt, config, chat=config.chat is True)


def _own_subset(row: Row, config: PreferenceConfig) -> str:
    cell = row.get(config.subset_column)
    return "" if cell is None else str(cell).strip()


def _grouped_by_prompt(source: str, singles: Iterable[Example]) -> Iterator[Example]:
    """Joins examples of one response each into one for each prompt.

    A prompt's rows may lie anywhere in the file, so they wait in a temporary database on disk.
    """
    with closing(sqlite3.connect("", check_same_thread=False)) as database:
        database.execute("CREATE TABLE singles (prompt BLOB, single BLOB)")
        database.execute("CREATE INDEX by_prompt ON singles (prompt)")
        database.executemany("INSERT INTO singles VALUES (?, ?)", ((_key(one), pickle.dumps(one)) for one in singles))
        for (key,) in database.execute("SELECT prompt FROM singles GROUP BY prompt ORDER BY MIN(rowid)"):
            found = database.execute("SELECT single FROM singles WHERE prompt = ? ORDER BY rowid", [key])
            group = [pickle.loads(single) for (single,) in found.fetchmany(MAX_CANDIDATES + 1)]
            if len(group) > MAX_CANDIDATES:
                raise UserError(f"{source} has more than {MAX_CANDIDATES:,} responses to {group[0].prompt!r:.80}.")
            completions = [single.completions[0] for single in group]
            truth = [score for single in group for score in single.truth or []]
            yield replace(group[0], completions=completions, truth=truth)


def _key(single: Example) -> bytes:
    """What the responses to one prompt have in common."""
    prompt = single.prompt.strip() if isinstance(single.prompt, str) else single.prompt
    return sha256(json.dumps([single.subset, prompt], default=str).encode()).digest()
