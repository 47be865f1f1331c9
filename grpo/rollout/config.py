import json
import re
import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from grpo.runtime.config import Section


class VllmConfig(Section):
    executable: str = Field(default="vllm", min_length=1)
    """The program that the trainer starts servers with. It can be in an environment of its own."""
    extra_args: list[str] = Field(default_factory=list)
    """More arguments for `vllm serve`, which win over ours. As a flag: '["--max-num-seqs", "64"]'."""
    servers: PositiveInt | None = None
    """How many servers to start. Default: as many as `gpus` holds, or 1 on a CPU."""
    gpus: list[NonNegativeInt] = Field(default_factory=list)
    """The servers' GPUs, counted among the visible ones. Default: all but the learner's, or else that one too."""
    tensor_parallel_size: PositiveInt = 1
    """GPUs per server."""
    gpu_memory_utilization: float | None = Field(default=None, gt=0, le=1)
    """The share of a GPU that a server takes. Default: 0.9, or on the learner's GPU what the learner leaves."""
    urls: list[str] = Field(default_factory=list)
    """Servers that you run, such as http://127.0.0.1:8000. The trainer then starts none, and replaces their weights."""
    delivery: Literal["auto", "files", "nccl"] = "auto"
    """How all weights reach the servers; an adapter goes as files. `auto` takes NCCL between separate GPUs."""
    weights_dir: str | None = None
    """Where files for the servers go, at a path that they see too. Default: the run folder."""
    max_requests: PositiveInt = 1024
    """Requests in flight on one server. The rest wait here, oldest group first."""
    timeout: PositiveFloat = 300.0
    """Seconds that a server may take to answer, or go without writing a token, before it counts as hung."""
    start_timeout: PositiveFloat = 1800.0
    """Seconds that a server may take to start."""
    max_restarts: NonNegativeInt = 3
    """Times in a row that a lost server is replaced before the run saves and stops."""
    probe_tolerance: PositiveFloat | None = None
    """The most that a server's log-probs may differ from the learner's after a delivery. Default: by precision."""

    @field_validator("extra_args", mode="before")
    @classmethod
    def _as_words(cls, given: Any) -> Any:
        """Takes `--max-num-seqs 64` as one item or as two, the number unquoted."""
        if not isinstance(given, list):
            return given
        items = (json.dumps(item) if isinstance(item, dict | int | float) else item for item in given)
        return [word for item in items for word in _words(item)]

    @field_validator("urls")
    @classmethod
    def _as_roots(cls, given: list[str]) -> list[str]:
        """Takes an address as it is given to an OpenAI client too, and without a scheme."""
        urls = [
            (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1") for url in map(str.strip, given)
        ]
        for url in urls:
            if not re.fullmatch(r"https?://[^\s/@?#,]+(/[^\s?#,]*)?", url, re.IGNORECASE):
                raise ValueError("give each as http://HOST:PORT, and a key in VLLM_API_KEY")
        if len(set(urls)) < len(urls):
            raise ValueError("a server is named twice")
        return urls

    @model_validator(mode="after")
    def _check_who_starts_them(self) -> Self:
        if self.urls and (self.servers or self.gpus or self.extra_args or self.tensor_parallel_size > 1):
            raise ValueError(
                "with urls no server is started: leave out servers, gpus, tensor_parallel_size, extra_args"
            )
        return self


class RolloutConfig(Section):
    engine: Literal["auto", "local", "vllm"] = "auto"
    """What generates responses. `auto` takes vLLM if it is installed and there is a GPU, or if `vllm.urls` is set."""
    group_size: int = Field(default=8, ge=2)
    """Responses per prompt (G)."""
    prompts_per_step: PositiveInt = 4
    """Groups in each step's batch."""
    max_completion_length: PositiveInt = 512
    """The most tokens in a response."""
    temperature: PositiveFloat = 1.0
    """Divides the logits, in sampling and in training alike."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Samples from the likeliest tokens that together have this probability."""
    top_k: NonNegativeInt = 0
    """Samples from this many of the likeliest tokens; 0: from all."""
    stop_token_ids: list[NonNegativeInt] = Field(default_factory=list)
    """Tokens that end a response, beside the model's own."""
    stop_strings: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    """Text that ends a response. It stays in the response."""
    max_staleness: Literal["auto"] | NonNegativeInt = "auto"
    """The most versions by which a vLLM group may lag the learner. `auto`: 2 for vLLM on its own devices, else 0."""
    memory_gb: PositiveFloat | None = None
    """GiB for the local engine's cache and logits, or vLLM's on a CPU. Default: 1, or half of a GPU's free memory."""
    num_generations_eval: PositiveInt = 1
    """Responses per held-out prompt."""
    eval_temperature: NonNegativeFloat | None = None
    """The temperature for held-out prompts; 0 is greedy. Default: `temperature`."""
    vllm: VllmConfig = Field(default_factory=VllmConfig)
    """The vLLM servers."""


def _words(item: Any) -> list[Any]:
    if not isinstance(item, str) or not re.match(r"--?[\w.-]+\s+\S", item):
        return [item]
    flag, value = item.split(maxsplit=1)
    return [flag, value] if value.startswith(("{", "[")) else shlex.split(item)  # a shell would strip JSON's quotes
