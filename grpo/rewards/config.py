"""The settings of rewards, and of where they run."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from grpo.runtime.config import Section


def _as_function_name(given: str) -> str:
    if ":" not in given:
        raise ValueError("name your own as file.py:function or module:function")
    return given


FunctionName = Annotated[str, AfterValidator(_as_function_name)]


def _as_base_url(given: str) -> str:
    """A server's address with its scheme and its path, such as http://HOST:PORT/v1."""
    url = given.strip().rstrip("/").removesuffix("/chat/completions")
    if "://" not in url:
        url = f"http://{url}"
    address = re.fullmatch(r"https?://[^\s/@?#]+(?P<path>/[^\s?#]*)?", url, re.IGNORECASE)
    if not address:
        raise ValueError("give url as http://HOST:PORT/v1, and a key in the variable that api_key_env names")
    return url if address["path"] else f"{url}/v1"


class ClassifierConfig(Section):
    """A reward model: a Hugging Face sequence classifier."""

    model: str | None = None
    """The Hub id or folder of a sequence classifier, or of a PEFT adapter that makes one."""
    label: str | int | None = None
    """The label to score, by name or number. A head with several needs it."""
    output: Literal["logit", "probability"] = "logit"
    """The label's logit; or its softmax, or sigmoid for a single or multi-label head."""
    input: Literal["auto", "chat", "pair", "joined", "response"] = "auto"
    """What it reads. `auto`: its chat template, else a text pair if it has a separator token, else the two joined."""
    max_length: PositiveInt | None = None
    """Longer texts are cut to this many tokens, and counted. Default: the model's own limit."""
    truncation_side: Literal["left", "right"] | None = None
    """The end that is cut. Default: the tokenizer's, which is most often the right."""
    device: str = "auto"
    """Such as `cpu` or `cuda:1`. `auto`: the first GPU, if there is one."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None = None
    """Default: the command's `precision`."""
    tokens_per_batch: PositiveInt | None = None
    """Tokens in one forward pass. Default: 512 on a CPU, 16,384 on a GPU."""
    ignore_images: bool = False
    """Scores a prompt with images by its text alone. Without this, or `input: response`, such a prompt is refused."""


class JudgeConfig(Section):
    """A chat model that grades responses by a rubric."""

    url: str
    """An OpenAI-compatible server, such as http://127.0.0.1:8000/v1."""
    model: str | None = None
    """The model's name on that server. A vLLM server needs none."""
    rubric: str = Field(pattern=r"\S")
    """What makes a response good, and what the scores mean."""
    min_score: int = 0
    """The worst verdict, which gives the reward 0."""
    max_score: int = 10
    """The best verdict, which gives the reward 1."""
    columns: list[str] = Field(default_factory=list)
    """Data columns to show the judge, such as a reference answer."""
    ignore_images: bool = False
    """Leaves a prompt's images out of the request, for a judge that reads only text. It is told that they are."""
    explain: bool = True
    """Whether the judge gives a reason before its score."""
    structured: bool = True
    """Whether the server is asked to hold the reply to a JSON schema."""
    max_tokens: PositiveInt = 1024
    """The longest reply. One that is cut off is missing. The default is lifted for a model that reasons first."""
    temperature: NonNegativeFloat = 0.0
    """The judge's own temperature. The default is left out for a model that refuses it."""
    extra_body: dict[str, Any] = Field(default_factory=dict)
    """More fields for each request, which win over ours; a null removes one."""
    api_key_env: str | None = None
    """The name of the environment variable that holds the key. Default: JUDGE_API_KEY, if it is set."""
    concurrency: PositiveInt = 16
    """The most requests in flight."""
    retries: NonNegativeInt = 4
    """Further tries after a failed connection, a timeout, or the status 408 or 5xx. Unless 0, a 429 is waited out."""
    timeout: PositiveFloat = Field(default=120.0, le=1e6)
    """Seconds that one try may take."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        """Checks the section as a whole, since an error about one field would quote its value, which may be a key."""
        self.url = _as_base_url(self.url)
        if self.api_key_env is not None and not re.fullmatch(r"[A-Z_][A-Z\d_]*|[a-z_]+", self.api_key_env):
            raise ValueError("api_key_env is the name of an environment variable, such as OPENAI_API_KEY, not a key")
        if not 0 < self.max_score - self.min_score <= 100:
            raise ValueError("max_score must be from 1 to 100 above min_score")
        return self


class RewardConfig(Section):
    """One reward: a function, a reward model or a judge."""

    function: str | None = None
    """`module:function` or `file.py:function`. A reward with no other setting can be just this string."""
    classifier: ClassifierConfig | None = None
    """A reward model. One with no other setting can be just its Hub id or folder."""
    judge: JudgeConfig | None = None
    """A chat model that grades each response."""
    weight: float = 1.0
    """Its factor in the total reward."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Further keywords to call the function with."""
    name: str | None = None
    """Its name in the logs. Default: the function's or the model's."""

    @model_validator(mode="before")
    @classmethod
    def _from_string(cls, given: Any) -> Any:
        if not isinstance(given, str):
            return given
        is_model = Path(given).is_dir() or ("/" in given and ":" not in given and not given.endswith(".py"))
        return {"classifier" if is_model else "function": given}

    @field_validator("classifier", mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"model": str(given)} if isinstance(given, str | Path) else given

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if sum(kind is not None for kind in (self.function, self.classifier, self.judge)) != 1:
            raise ValueError("a reward has one of function, classifier and judge")
        if self.classifier and not self.classifier.model:
            raise ValueError("classifier needs a model")
        if self.options and self.function is None:
            raise ValueError(f"options are a function's; put these under {'judge' if self.judge else 'classifier'}")
        return self


class ScoringConfig(Section):
    """Where reward functions run, and for how long."""

    timeout: PositiveFloat = Field(default=60.0, le=1e6)
    """Seconds that one function may take over one group. A worker is then killed; else an overrun is reported."""
    workers: NonNegativeInt | None = None
    """Processes that run functions; 0: none. Default: one per core, up to 8, for those not given from Python."""

    @property
    def processes(self) -> int:
        return min(os.cpu_count() or 1, 8) if self.workers is None else self.workers
