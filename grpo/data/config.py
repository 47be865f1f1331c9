from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from grpo.runtime.config import Section
from grpo.runtime.errors import UserError


class Example(Section):
    prompt: str
    """A question, as a row would put it."""
    completion: str
    """The response to imitate."""


class DataConfig(Section):
    path: str | None = None
    """A Hub id, a JSONL, JSON, CSV, TSV or Parquet file, or `builtin:` with sums, mixed_sums, reviews or games."""
    subset: str | None = None
    """The subset (config name) of a Hub data set."""
    split: str = "train"
    """The split of a Hub data set to train on."""
    prompt_column: str = "prompt"
    """The column with a string or chat messages. Other columns reach the rewards."""
    chat: Literal["auto"] | bool = "auto"
    """Whether a string prompt goes through the chat template; `auto`: if the tokenizer has one."""
    system_prompt: str | None = None
    """Put before each prompt that has no system message of its own."""
    few_shot: list[Example] = Field(default_factory=list)
    """Solved examples put before each prompt."""
    max_prompt_length: PositiveInt | None = None
    """Longer prompts, in tokens, are counted and left out. Default: the context less `max_completion_length`."""
    shuffle_dataset: bool = True
    """Whether each epoch takes the prompts in a new order."""
    eval_path: str | None = None
    """The held-out set, in any form that `path` takes."""
    eval_split: str | None = None
    """The held-out split of the Hub data set at `eval_path`, or else at `path`."""
    eval_size: NonNegativeInt | None = None
    """Rows to hold out of the training data; with a separate held-out set, the most of it to use. 0: none."""


class EvalDataConfig(DataConfig):
    split: str = "auto"
    """The split of a Hub data set. `auto`: its only one, or else test, filtered or validation."""
    eval_path: str | None = None
    """Measured in place of `path`, as in training."""
    eval_split: str | None = None
    """Measured in place of `split`, as in training."""
    eval_size: NonNegativeInt | None = None
    """The most rows to measure: those that training would hold out. Default: all."""

    @property
    def to_measure(self) -> tuple[str, str]:
        """The path and the split."""
        if not (path := self.eval_path or self.path):
            raise UserError("There is no data to evaluate on. Set data.path to a file or a Hub id.")
        return path, self.eval_split or ("test" if self.eval_path else self.split)


class PreferenceConfig(EvalDataConfig):
    path: str | None = None
    """A Hub id; a JSONL, JSON, CSV, TSV or Parquet file; or a folder of such files, each of which is a subset."""
    prompt_column: str = "prompt"
    """The column with a string or chat messages. With no `prompt`: question, instruction or input."""
    chat: Literal["auto"] | bool = "auto"
    """Whether rewards get strings as messages. `auto`: only for a `policy` that has a chat template."""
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
    subset_column: str = "subset"
    """Figures are also given for each value of this column."""

    @field_validator("labels")
    @classmethod
    def _check_labels(cls, given: list[str | int]) -> list[str | int]:
        if given and (len(given) != 2 or given[0] == given[1]):
            raise ValueError("give two: the label that names the first response, then the second's")
        return given
