"""The formats of preference data: the ways in which a row holds several responses and says which are better."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from grpo.data.config import PreferenceConfig
from grpo.data.messages import is_conversation
from grpo.data.rows import CONVERSATIONS, BadRow, Row, column_key
from grpo.runtime.errors import UserError

# The usual names of columns, the likeliest first.
_PROMPTS = ("prompt", "question", "instruction", "input", CONVERSATIONS)
_PAIRS = [
    (f"{stem}{gap}{first}", f"{stem}{gap}{second}")
    for first, second in ("01", "12", "ab")
    for stem in ("output", "response", "completion", "answer", "conversation")
    for gap in ("_", "", " ")
]
_LISTS = ("responses", "candidates", "completions", "outputs")
_SINGLES = ("response", "completion", "candidate", "output", "text", "content")
_LABELS = ("label", "winner", "preference", "better_response_id")
_SCORES = ("scores", "score", "ratings", "rating")

_TIE = re.compile(r"tie\b.*|draw|equal|both|neither")

Scored = tuple[list[Any], list[float]]  # responses, and a true score for each


@dataclass(frozen=True)
class PreferenceFormat(ABC):
    """The columns in which a data set has its prompt, its responses, and the truth about which are better."""

    prompt_columns: Sequence[str]
    response_columns: Sequence[str]
    truth_column: str | None
    config: PreferenceConfig

    @property
    def judged_columns(self) -> list[str]:
        """The columns of the responses, then that of the truth if there is one."""
        return [name for name in (*self.response_columns, self.truth_column) if name]

    def read(self, row: Row) -> Scored:
        """A row's responses, and a true score for each: 1 and 0 where the row says only which are better."""
        for name in self.judged_columns:
            if row.get(name) is None:
                raise BadRow(f"{name!r} is empty")
        cells = [row[name] for name in self.response_columns]
        truth = row[self.truth_column] if self.truth_column else None
        return self._scored(cells, truth)

    def form_of(self, row: Row) -> str:
        """The `form` of the row's example."""
        return "scores"

    @abstractmethod
    def _scored(self, cells: list[Any], truth: Any) -> Scored:
        """What `read` returns, from the cells of the response columns and that of the truth column."""


class ChosenAndRejected(PreferenceFormat):
    """A column for the better response and one for the worse. Either may hold a list of responses."""

    def form_of(self, row: Row) -> str:
        rejected = row[self.response_columns[1]]
        return "lists" if isinstance(rejected, list) and not is_conversation(rejected) else "pair"

    def _scored(self, cells: list[Any], truth: Any) -> Scored:
        chosen, rejected = map(_as_list_of_responses, cells)
        for name, responses in zip(self.response_columns, (chosen, rejected), strict=True):
            if not responses:
                raise BadRow(f"{name!r} is empty")
        return chosen + rejected, [1.0] * len(chosen) + [0.0] * len(rejected)


class LabelledPair(PreferenceFormat):
    """A column for each of two responses, and a label that names the better one or says that they tie."""

    def form_of(self, row: Row) -> str:
        return "pair"

    def _scored(self, cells: list[Any], truth: Any) -> Scored:
        label = _label_key(truth)
        scores = [float(label in labels) for labels in self._labels_of_each_response()]
        if any(scores) or _TIE.fullmatch(label):
            return cells, scores
        first, second = self.response_columns
        raise BadRow(
            f"the label {truth!r:.40} names neither {first} nor {second}. Give the label that "
            "names the first, then the second's, as in --data.labels 0 1"
        )

    def _labels_of_each_response(self) -> list[set[str]]:
        if self.config.labels:
            return [{_label_key(label)} for label in self.config.labels]
        first, second = map(column_key, self.response_columns)
        if first.endswith("0") and second.endswith("1"):
            return [{"0", "a", "model_a", first}, {"1", "b", "model_b", second}]
        return [{"1", "a", "model_a", first}, {"2", "b", "model_b", second}]


class ScoredList(PreferenceFormat):
    """Several responses and a list of their scores. With no truth column, each response is a dict with its score."""

    def _scored(self, cells: list[Any], truth: Any) -> Scored:
        responses = cells if len(cells) > 1 else cells[0]
        if not isinstance(responses, list) or not isinstance(truth, list | None):
            raise BadRow(f"{' and '.join(map(repr, self.judged_columns))} must hold lists")
        if truth is None:
            score_names = [self.config.score_column or "overall_score", *_SCORES]
            truth = [_field(response, score_names) for response in responses]
            responses = [_field(response, _SINGLES) for response in responses]
        if len(truth) != len(responses):
            raise BadRow(f"there are {len(responses)} responses and {len(truth)} scores")
        return responses, [_score(value) for value in truth]


class RowPerResponse(PreferenceFormat):
    """One response and its score in each row. Rows with the same prompt make one example."""

    def _scored(self, cells: list[Any], truth: Any) -> Scored:
        return cells, [_score(truth)]


def known_columns(config: PreferenceConfig) -> list[str]:
    """Every column name that a format may use. They match in any letter case."""
    usual = [*_PROMPTS, "chosen", "rejected", *chain(*_PAIRS), *_LISTS, *_SINGLES, *_LABELS, *_SCORES, "id", "system"]
    named = [config.prompt_column, config.subset_column, *config.response_columns]
    optional = [config.chosen_column, config.rejected_column, config.label_column, config.score_column]
    return usual + named + [name for name in optional if name]


def prompt_columns_in(columns: Collection[str]) -> list[str]:
    """Those of the usual names that hold the prompt. Alpaca's rows have it in two parts."""
    found = [column for column in _PROMPTS if column in columns]
    return found[:2] if found[:2] == ["instruction", "input"] else found[:1]


def find_format(source: str, row: Row, config: PreferenceConfig) -> PreferenceFormat:
    """The format of a data set, from its first `row`. Columns that the settings name win over the usual names."""
    columns = _ColumnFinder(source, row)
    if config.prompt_column == "prompt":
        prompt = [columns.by_key[key] for key in prompt_columns_in(columns.by_key)]
    else:
        prompt = [str(columns.find("prompt_column", config.prompt_column))]

    chosen = columns.find("chosen_column", config.chosen_column, usual=["chosen"])
    rejected = columns.find("rejected_column", config.rejected_column, usual=["rejected"])
    responses = [str(columns.find("response_columns", given)) for given in config.response_columns if given]
    if chosen and rejected and not responses:
        return ChosenAndRejected(prompt, [chosen, rejected], truth_column=None, config=config)

    responses = responses or columns.usual_responses()
    if len(responses) == 2 and not config.score_column:
        label = columns.find("label_column", config.label_column, usual=_LABELS)
        if label:
            return LabelledPair(prompt, responses, truth_column=label, config=config)

    if len(responses) == 1 and _holds_scored_dicts(row[responses[0]]):
        return ScoredList(prompt, responses, truth_column=None, config=config)

    scores = columns.find("score_column", config.score_column, usual=_SCORES) if responses else None
    if not scores:
        raise UserError(
            f"{source} has no preferences that can be found by name. Its columns are: {', '.join(row):.1000}. Set "
            "data.chosen_column and data.rejected_column; or data.response_columns, with data.label_column or "
            "data.score_column. To rank a policy's responses to prompts, set `policy` and `trusted`."
        )
    if len(responses) > 1 or isinstance(row[scores], list) or column_key(responses[0]) in _LISTS:
        return ScoredList(prompt, responses, truth_column=scores, config=config)
    return RowPerResponse(prompt, responses, truth_column=scores, config=config)


class _ColumnFinder:
    """Finds a row's columns by name, in any letter case."""

    def __init__(self, source: str, row: Row) -> None:
        self._source = source
        self._row = row
        self.by_key = {column_key(str(column)): column for column in row}

    def find(self, setting: str, given: str | None, usual: Iterable[str] = ()) -> str | None:
        """The column that is `given` in a setting, which must exist; or else the first of the `usual` ones, if any."""
        if not given:
            return self._first_of(usual)
        if column_key(given) not in self.by_key:
            raise UserError(
                f"data.{setting}: {self._source} has no column {given!r}. It has: {', '.join(self._row):.1000}."
            )
        return self.by_key[column_key(given)]

    def usual_responses(self) -> list[str]:
        """A pair of columns such as output_1 and output_2, or else one such as `responses`, or else none."""
        for first, second in _PAIRS:
            if first in self.by_key and second in self.by_key:
                return [self.by_key[first], self.by_key[second]]
        column = self._first_of(_LISTS + _SINGLES)
        return [column] if column else []

    def _first_of(self, keys: Iterable[str]) -> str | None:
        return next((self.by_key[key] for key in keys if key in self.by_key), None)


def _holds_scored_dicts(cell: Any) -> bool:
    """Whether a cell is a list of dicts that are not messages, as UltraFeedback's `completions` is."""
    return isinstance(cell, list) and len(cell) > 0 and isinstance(cell[0], dict) and not is_conversation(cell)


def _as_list_of_responses(cell: Any) -> list[Any]:
    is_one_response = not isinstance(cell, list) or (len(cell) > 0 and is_conversation(cell))
    return [cell] if is_one_response else cell


def _field(response: Any, names: Sequence[str]) -> Any:
    """The value under the first of `names` that a response's dict has, in any letter case."""
    if isinstance(response, dict):
        fields = {column_key(key): value for key, value in response.items()}
        for key in map(column_key, names):
            if key in fields:
                return fields[key]
    raise BadRow(f"a candidate has none of {', '.join(names)}: {response!r:.80}")


def _score(value: Any) -> float:
    try:
        score = float(value)
    except (TypeError, ValueError, OverflowError):
        score = math.nan
    if not math.isfinite(score):
        raise BadRow(f"the score {value!r:.40} is not a number such as 3 or 1200.5")
    return score


def _label_key(label: Any) -> str:
    return column_key(str(label)).removesuffix(".0")  # a spreadsheet may write 1 as 1.0
