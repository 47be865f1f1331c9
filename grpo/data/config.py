from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from grpo.runtime.config import Section


class Example(Section):
    prompt: str
    """A question, as a row would put it."""
    completion: str
    """The response to imitate."""


class DataConfig(Section):
    path: str | None = None
    """A Hub id, a JSONL, JSON, CSV, TSV or Parquet file, or `builtin:sums`."""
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
