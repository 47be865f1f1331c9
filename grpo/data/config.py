"""The `data` settings: of training, of evaluating a policy, and of evaluating a reward on preferences."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from grpo.data.rows import IMAGE_COLUMNS
from grpo.runtime.config import Section
from grpo.runtime.errors import UserError
from grpo.runtime.yaml_text import parse_yaml

# Arguments of `apply_chat_template` that say how to render, and are not a template's variables.
_NOT_VARIABLES = ("add_generation_prompt", "chat_template", "continue_final_message", "tokenize", "tools")
_PILLOWS_MAX_PIXELS = 178_956_970  # it opens no larger file
_SET_NAME = re.compile(r"\w[\w.+-]{0,63}")  # it becomes part of a metric's name, and the name of a folder

UNNAMED = ""  # among held-out sets by name, the key of a single one that has none


def set_names(keys: Iterable[Any]) -> list[str]:
    """The names of held-out sets, from a mapping's keys. YAML reads a year as a number."""
    names = [str(key) for key in keys]
    for name in names:
        if not _SET_NAME.fullmatch(name):
            raise UserError(f"{name!r:.80} cannot name a held-out set. Use up to 64 letters, digits and _ . + -")
    return names


def _as_paths(given: Any) -> Any:
    """A path as it is, and a mapping with its names checked. A flag gives the mapping as text."""
    if isinstance(given, str) and given.startswith("{") and given.endswith("}"):
        given = parse_yaml(given, "the mapping")
    if isinstance(given, list | tuple):
        raise ValueError("several held-out sets need names, as in {easy: a.jsonl, hard: b.jsonl}")
    if not isinstance(given, Mapping):
        return given
    paths = dict(zip(set_names(given), given.values(), strict=True))
    for name, path in paths.items():
        if not path or not isinstance(path, str | os.PathLike):
            raise ValueError(f"the set {name} needs a path, as in {{{name}: test.jsonl}}")
    return {name: os.fspath(path) for name, path in paths.items()} or None


HeldOutPaths = Annotated[str | dict[str, str] | None, BeforeValidator(_as_paths)]


class FewShotExample(Section):
    """A solved example, to put before each prompt."""

    prompt: str
    """A question, as a row would put it."""
    completion: str
    """The response to imitate."""


class MixedSet(Section):
    """One data set of `data.mixture`."""

    path: str
    """In any form that `data.path` takes."""
    weight: PositiveFloat = 1.0
    """Its share of the prompts is this over the sum of the weights, whatever its size."""
    subset: str | None = None
    """The subset (config name) of a Hub data set."""
    split: str | None = None
    """Default: `data.split`."""
    prompt_column: str | None = None
    """With neither this nor `prompt_template`, those of `data` apply."""
    prompt_template: str | None = None
    """As `data.prompt_template`."""


class DataConfig(Section):
    """Where the rows are, how a prompt is made of each, and which are held out."""

    mixture: list[MixedSet] = Field(default_factory=list)
    """Several data sets, drawn by weight, in place of `path`."""
    path: str | None = None
    """A Hub id; a JSONL, JSON, CSV, TSV or Parquet file; a folder or glob of them; or `builtin:sums` and the like."""
    subset: str | None = None
    """The subset (config name) of a Hub data set."""
    split: str = "train"
    """The split of a Hub data set or a folder to train on."""
    streaming: bool = False
    """Reads rows as they are needed, without downloading or holding the whole data set."""
    prompt_column: str = "prompt"
    """The column with a string or chat messages. With no `prompt`: conversations. Other columns reach the rewards."""
    prompt_template: str | None = None
    """In place of `prompt_column`: text in which each `{column}` is filled in from the row."""
    prompt_optional: bool = False
    """A row with no prompt gets an empty message from the user. An agent or `environment_factory` may turn it on."""
    chat: Literal["auto"] | bool = "auto"
    """Whether a string prompt is made a user's turn. `auto`: if there is a template, but rewards still get strings."""
    chat_template: str | None = None
    """A Jinja template, or its file. It replaces the tokenizer's, and is saved with the trained model."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template, such as Qwen3's `enable_thinking`."""
    prefill: str = ""
    """Text that starts the assistant's turn. It is part of the prompt, and is not trained on."""
    system_prompt: str | None = None
    """Put before each prompt that has no system message of its own."""
    few_shot: list[FewShotExample] = Field(default_factory=list)
    """Solved examples put before each prompt."""
    max_prompt_length: PositiveInt | None = None
    """Longer prompts, in tokens, are counted and left out. Default: the context less `max_completion_length`."""
    image_columns: list[str] = Field(default_factory=lambda: list(IMAGE_COLUMNS))
    """The columns whose images the model is shown, in order. With `[]`, columns of those names are ordinary data."""
    max_images: PositiveInt = 16
    """A row with more images is refused."""
    max_image_pixels: int = Field(default=50_000_000, gt=0, le=_PILLOWS_MAX_PIXELS)
    """An image with more pixels is refused, before it is decoded."""
    shuffle_dataset: bool = True
    """Whether each epoch takes the prompts in a new order."""
    eval_path: HeldOutPaths = None
    """The held-out set, in any form that `path` takes. Or several by name: `{easy: a.jsonl, hard: b.jsonl}`."""
    eval_split: str | None = None
    """The held-out split of the Hub data set or folder at `eval_path`, or else at `path`."""
    eval_size: NonNegativeInt | None = None
    """Rows to hold out of the training data; with separate held-out sets, the most of each to use. 0: none."""

    @property
    def has_default_image_columns(self) -> bool:
        return self.image_columns == list(IMAGE_COLUMNS)

    @property
    def names_held_out_set(self) -> bool:
        """Whether these settings name a held-out set apart from the training data."""
        return bool(self.eval_path or self.eval_split)

    @property
    def by_held_out_set(self) -> dict[str, Self]:
        """For each name in `eval_path`, these settings with that set alone. With no names, they are under `UNNAMED`."""
        if not isinstance(self.eval_path, dict):
            return {UNNAMED: self}
        return {name: self.model_copy(update={"eval_path": path}) for name, path in self.eval_path.items()}

    @property
    def held_out_path(self) -> str | None:
        """Where the one held-out set is read from: `eval_path`, or else `path`."""
        if isinstance(self.eval_path, dict):
            raise UserError(
                f"data.eval_path names sets ({', '.join(self.eval_path)}). This measures one: give its path."
            )
        return self.eval_path or self.path

    @property
    def held_out_split(self) -> str:
        """The split to read of a separate held-out set. One that has a single split needs no name."""
        return self.eval_split or ("test" if self.eval_path == self.path else "auto")

    @field_validator("chat_template_kwargs")
    @classmethod
    def _check_variables(cls, given: dict[str, Any]) -> dict[str, Any]:
        for name in _NOT_VARIABLES:
            if name in given:
                raise ValueError(f"{name} is not a variable of the template, and cannot be set here")
        return given

    @model_validator(mode="after")
    def _check_mixture(self) -> Self:
        if self.mixture and self.path:
            raise ValueError("give either `path` or `mixture`")
        if self.mixture and self.streaming:
            raise ValueError(
                "a `mixture` is not streamed. From Python, pass the result of datasets.interleave_datasets"
            )
        return self


class EvalDataConfig(DataConfig):
    """The prompts on which a policy is measured."""

    split: str = "auto"
    """The split of a Hub data set. `auto`: its only one, or else test, filtered or validation."""
    eval_path: HeldOutPaths = None
    """Measured in place of `path`, as in training. `grpo eval` measures each of several in `output_dir/NAME`."""
    eval_split: str | None = None
    """Measured in place of `split`, as in training."""
    eval_size: NonNegativeInt | None = None
    """The most rows to measure: those that training would hold out. Default: all."""

    @property
    def to_measure(self) -> tuple[str, str]:
        """The path and the split of the rows to measure."""
        path = self.held_out_path
        if not path:
            raise UserError("There is no data to evaluate on. Set data.path to a file or a Hub id.")
        split = self.held_out_split if self.names_held_out_set else self.split
        return path, split


class PreferenceColumns(Section):
    """The columns of preference data that hold the responses, and say which is better."""

    chosen_column: str | None = None
    """The better response, or a list of them. Default: chosen."""
    rejected_column: str | None = None
    """The worse response, or a list of them. Default: rejected."""
    response_columns: list[str] = Field(default_factory=list)
    """A column for each response, or one that holds them all. Default: found by name, such as output_1 and output_2."""
    label_column: str | None = None
    """Says which of two responses is better. Default: label, winner, preference or better_response_id."""
    labels: list[str | int] = Field(default_factory=list)
    """The label that names the first response, then the second's. Default: 1 and 2, A and B, or the columns' names."""
    score_column: str | None = None
    """The responses' true scores, higher being better. Default: scores, score, ratings or rating."""

    @field_validator("labels")
    @classmethod
    def _check_labels(cls, given: list[str | int]) -> list[str | int]:
        if given and (len(given) != 2 or given[0] == given[1]):
            raise ValueError("give two: the label that names the first response, then the second's")
        return given


class PreferenceConfig(PreferenceColumns, EvalDataConfig):
    """The preference data on which a reward is measured."""

    path: str | None = None
    """A Hub id; a JSONL, JSON, CSV, TSV or Parquet file; a glob; or a folder of files, each of which is a subset."""
    prompt_column: str = "prompt"
    """The column with a string or chat messages. With no `prompt`: question, instruction, input or conversations."""
    chat: Literal["auto"] | bool = "auto"
    """Whether rewards get strings as messages. `auto`: only for a `policy` that has a chat template."""
    subset_column: str = "subset"
    """Figures are also given for each value of this column."""
