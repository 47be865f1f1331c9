"""The ways in which a row holds several responses and says which are better."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from grpo.data.cells import BadRow, are_messages
from grpo.data.config import PreferenceConfig
from grpo.data.messages import is_sharegpt
from grpo.data.rows import CONVERSATIONS, Row, column_key
from grpo.runtime.errors import UserError

_PROMPTS = ("prompt", "question", "instruction", "input", CONVERSATIONS)
_STEMS = ("output", "response", "completion", "answer", "conversation")
_PAIRS = [
    (f"{stem}{gap}{a}", f"{stem}{gap}{b}") for a, b in ("01", "12", "ab") for stem in _STEMS for gap in ("_", "", " ")
]
_LISTS = ("responses", "candidates", "completions", "outputs")
_SINGLES = ("response", "completion", "candidate", "output", "text", "content")
_LABELS = ("label", "winner", "preference", "better_response_id")
_SCORES = ("scores", "score", "ratings", "rating")
_TIES = re.compile(r"tie\b.*|draw|equal|both|neither")


@dataclass(frozen=True)
class Layout:
    """`prompt`, `responses` and `truth` are column names. In the form `rows`, a prompt's candidates have a row each."""

    form: Literal["chosen", "label", "scores", "rows"]
    prompt: Sequence[str]
    responses: Sequence[str]
    truth: str | None
    config: PreferenceConfig

    @property
    def columns(self) -> list[str]:
        return [name for name in (*self.prompt, *self.responses, self.truth) if name]

    def read(self, row: Row) -> tuple[list[Any], list[float]]:
        """The responses, and a true score for each: 1 and 0 where the row says only which are better."""
        if empty := [name for name in (*self.responses, self.truth) if name and row.get(name) is None]:
            raise BadRow(f"{empty[0]!r} is empty")
        cells = [row[name] for name in self.responses]
        if self.form == "chosen":
            chosen, rejected = map(_several, cells)
            if not chosen or not rejected:
                raise BadRow(f"{self.responses[bool(chosen)]!r} is empty")
            return chosen + rejected, [1.0] * len(chosen) + [0.0] * len(rejected)
        truth = row.get(self.truth or "")
        if self.form == "label":
            return cells, self._preferred(truth)
        if self.form == "rows":
            return cells, [_number(truth)]
        responses = cells if len(cells) > 1 else cells[0]
        if not isinstance(responses, list) or not isinstance(truth, list | None):
            raise BadRow(f"{' and '.join(map(repr, self.columns[len(self.prompt) :]))} must hold lists")
        if truth is None:
            truth = [_field(one, [self.config.score_column or "overall_score", *_SCORES]) for one in responses]
            responses = [_field(one, _SINGLES) for one in responses]
        if len(truth) != len(responses):
            raise BadRow(f"there are {len(responses)} responses and {len(truth)} scores")
        return responses, list(map(_number, truth))

    def _preferred(self, label: Any) -> list[float]:
        given, columns = _label_key(label), list(map(column_key, self.responses))
        numbers = ("0", "1") if [name[-1] for name in columns] == ["0", "1"] else ("1", "2")
        usual = zip(numbers, "ab", ("model_a", "model_b"), columns, strict=True)
        meanings = [{_label_key(one)} for one in self.config.labels] or list(map(set, usual))
        if (found := [float(given in meaning) for meaning in meanings]) != [0, 0] or _TIES.fullmatch(given):
            return found
        raise BadRow(
            f"the label {label!r:.40} names neither {self.responses[0]} nor {self.responses[1]}. Give the label that "
            "names the first, then the second's, as in --data.labels 0 1"
        )


def known_columns(config: PreferenceConfig) -> list[str]:
    """Every name that a layout may use. They match in any letter case."""
    named = (config.chosen_column, config.rejected_column, config.label_column, config.score_column)
    usual = (*_PROMPTS, "chosen", "rejected", *sum(_PAIRS, ()), *_LISTS, *_SINGLES, *_LABELS, *_SCORES, "id", "system")
    return [*usual, config.prompt_column, config.subset_column, *config.response_columns, *filter(None, named)]


def find_layout(name: str, row: Row, config: PreferenceConfig) -> Layout:
    """From the first row. Columns that the settings name win over the usual names."""
    by_key = {column_key(str(column)): column for column in row}

    def column(setting: str, given: str | None, usual: Collection[str] = ()) -> str | None:
        if given and column_key(given) not in by_key:
            raise UserError(f"data.{setting}: {name} has no column {given!r}. It has: {', '.join(row):.1000}.")
        return next((by_key[key] for key in ([column_key(given)] if given else usual) if key in by_key), None)

    if config.prompt_column == "prompt":
        prompt = [by_key[key] for key in prompt_columns_in(by_key)]
    else:
        prompt = [str(column("prompt_column", config.prompt_column))]
    chosen = column("chosen_column", config.chosen_column, ["chosen"])
    rejected = column("rejected_column", config.rejected_column, ["rejected"])
    named = [found for given in config.response_columns if (found := column("response_columns", given))]
    if chosen and rejected and not named:
        return Layout("chosen", prompt, [chosen, rejected], None, config)
    pair = named or next(([by_key[key] for key in pair] for pair in _PAIRS if by_key.keys() >= set(pair)), [])
    if len(pair) == 2 and not config.score_column and (label := column("label_column", config.label_column, _LABELS)):
        return Layout("label", prompt, pair, label, config)
    responses = pair or [found for found in [column("", None, (*_LISTS, *_SINGLES))] if found]
    cell = row[responses[0]] if len(responses) == 1 else None
    if isinstance(cell, list) and cell and isinstance(cell[0], dict) and not is_conversation(cell):
        return Layout("scores", prompt, responses, None, config)  # each candidate holds its own score
    if responses and (scores := column("score_column", config.score_column, _SCORES)):
        is_list = len(responses) > 1 or isinstance(row[scores], list) or column_key(responses[0]) in _LISTS
        return Layout("scores" if is_list else "rows", prompt, responses, scores, config)
    raise UserError(
        f"{name} has no preferences that can be found by name. Its columns are: {', '.join(row):.1000}. Set "
        "data.chosen_column and data.rejected_column; or data.response_columns, with data.label_column or "
        "data.score_column. To rank a policy's responses to prompts, set `policy` and `trusted`."
    )


def is_conversation(cell: Any) -> bool:
    return are_messages(cell) or is_sharegpt(cell)


def prompt_columns_in(columns: Collection[str]) -> list[str]:
    """Those of the usual names that hold the prompt. Alpaca's rows have it in two parts."""
    found = [column for column in _PROMPTS if column in columns]
    return found[:2] if found[:2] == ["instruction", "input"] else found[:1]


def _several(cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) and (not cell or not is_conversation(cell)) else [cell]


def _field(candidate: Any, names: Sequence[str]) -> Any:
    fields = {column_key(key): value for key, value in candidate.items()} if isinstance(candidate, dict) else {}
    if not (found := [fields[key] for key in map(column_key, names) if key in fields]):
        raise BadRow(f"a candidate has none of {', '.join(names)}: {candidate!r:.80}")
    return found[0]


def _number(value: Any) -> float:
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadRow(f"the score {value!r:.40} is not a number such as 3 or 1200.5")


def _label_key(label: Any) -> str:
    return column_key(str(label)).removesuffix(".0")  # a spreadsheet may write 1 as 1.0
