"""The settings of `grpo sft`. Imports nothing heavy, so that `--help` is instant."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from grpo.data.config import DataConfig
from grpo.trainer.supervised.config import SupervisedConfig, SupervisedDataConfig

_OF_PROMPTS = {"prompt_column", "prompt_template", "chat", "chat_template", "chat_template_kwargs", "system_prompt"}


class SFTDataConfig(SupervisedDataConfig):
    """Where the conversations are, how each is put to the model, and which are held out."""

    path: str | None = None
    """A Hub id; a JSONL, JSON, CSV, TSV or Parquet file; a folder or glob of them; or a run's or an evaluation's."""
    messages_column: str = "messages"
    """The column with a whole conversation. With no `messages`: conversations."""
    prompt_column: str = "prompt"
    """The column with a string or chat messages, which are not trained on."""
    prompt_template: str | None = None
    """In place of `prompt_column`: text in which each `{column}` is filled in from the row."""
    completion_column: str = "completion"
    """The column with the response to the prompt: a string or chat messages."""
    chat: Literal["auto"] | bool = "auto"
    """Whether a string prompt is made a user's turn. `auto`: if there is a template."""
    chat_template: str | None = None
    """A Jinja template, or its file. It replaces the tokenizer's, and is saved with the trained model."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template, such as Qwen3's `enable_thinking`."""
    system_prompt: str | None = None
    """Put before each prompt that has no system message of its own."""
    min_reward: float | None = None
    """Of a run's responses, the least reward to train on. Default: above both their mean and their range's middle."""
    best_per_group: PositiveInt = 1
    """Of a run's responses, the most to take from each group."""

    @property
    def prompting(self) -> DataConfig:
        """The settings by which `grpo train` makes the same prompts."""
        return DataConfig(**self.model_dump(include=_OF_PROMPTS))

    @field_validator("chat_template_kwargs")
    @classmethod
    def _check_variables(cls, given: dict[str, Any]) -> dict[str, Any]:
        return DataConfig._check_variables(given)

    @model_validator(mode="after")
    def _check_one_form(self) -> Self:
        names_pair = self.prompt_template or (self.prompt_column, self.completion_column) != ("prompt", "completion")
        if names_pair and self.messages_column != "messages":
            raise ValueError("give either `messages_column`, or the prompt and the completion")
        return self


class SFTConfig(SupervisedConfig):
    """Fine-tunes a language model on the assistant's turns of conversations."""

    output_dir: str = Field(default="runs/sft", min_length=1)
    """The run folder. One that holds a run is never overwritten."""
    data: SFTDataConfig = Field(default_factory=SFTDataConfig)
    """The conversations."""
