"""The settings of generation: sampling, the engine, vLLM's servers and Ray's workers."""

import json
import re
import shlex
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from grpo.rewards.config import FunctionName
from grpo.runtime.config import Section


class FleetConfig(Section):
    """How vLLM servers, or workers on Ray, are kept working."""

    key: ClassVar[str]

    max_requests: PositiveInt = 1024
    """Responses in flight on each. The rest wait in the trainer, oldest group first."""
    timeout: PositiveFloat = 300.0
    """Seconds that one may take to answer, or go without writing a token, before it counts as hung."""
    start_timeout: PositiveFloat = 1800.0
    """Seconds that one may take to start."""
    max_restarts: NonNegativeInt = 3
    """Times in a row that a lost one is replaced before the run saves and stops."""
    probe_tolerance: PositiveFloat | None = None
    """The most that its log-probs may differ from the learner's after a delivery. Default: by precision."""


class RayConfig(FleetConfig):
    key: ClassVar[str] = "rollout.ray"

    workers: NonNegativeInt = 0
    """Rollout workers on Ray, each with an engine and the rewards; 0: the trainer generates and scores."""
    address: str | None = None
    """Your cluster, as HOST:PORT or `auto`. Default: $RAY_ADDRESS, or else a Ray on loopback that ends with the run."""
    cpus: PositiveInt = 1
    """CPU cores for each worker."""
    gpus: NonNegativeInt | None = None
    """GPUs for each worker. Default: `vllm.tensor_parallel_size` if the learner is on a GPU, else 0."""
    resources: dict[str, PositiveFloat] = Field(default_factory=dict)
    """Custom resources that each worker needs, to place it. As a flag: '{"rollout": 1}'."""
    delivery: Literal["auto", "object_store"] = "auto"
    """`auto` sends weights over NCCL or through a shared folder where it can, and else through the object store."""


class VllmConfig(FleetConfig):
    key: ClassVar[str] = "rollout.vllm"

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
    """The share of a GPU that a server takes. Default: 0.9, or on the learner's GPU what the memory plan gives it."""
    urls: list[str] = Field(default_factory=list)
    """Servers that you run, as http://HOST:PORT or unix:///PATH. The trainer starts none, and sets their weights."""
    delivery: Literal["auto", "memory", "files", "nccl"] = "auto"
    """How weights reach the servers. `auto`: NCCL between separate GPUs, shared memory on one machine, else files."""
    merge_adapter: Literal["auto"] | bool = "auto"
    """Whether to send all the weights with the adapter added in. `auto`: where vLLM would not run all of it."""
    routing_replay: Literal["auto"] | bool = "auto"
    """Whether the learner repeats the servers' choice of experts. `auto`: where they are known to report it."""
    weights_dir: str | None = None
    """Where files for servers and Ray workers go, in place of shared memory too. Default: the run folder."""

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
        urls = [_root_url(url.strip()) for url in given]
        for url in urls:
            if not re.fullmatch(r"https?://[^\s/@?#,]+(/[^\s?#,]*)?|(?-i:unix):///.+", url, re.IGNORECASE):
                raise ValueError("give each as http://HOST:PORT or unix:///PATH, and a key in VLLM_API_KEY")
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


class GenerationConfig(Section):
    """What training and evaluation share."""

    engine: Literal["auto", "local", "vllm"] = "auto"
    """What generates responses. `auto` takes vLLM if it is installed and there is a GPU, or if `vllm.urls` is set."""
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
    memory_gb: PositiveFloat | None = None
    """GiB for the local engine's caches and logits (default: 2, or half a GPU's free memory), or a CPU vLLM's (1)."""
    vllm: VllmConfig = Field(default_factory=VllmConfig)
    """The vLLM servers."""

    @property
    def memory_bytes(self) -> int | None:
        return int(self.memory_gb * 2**30) if self.memory_gb else None


class RolloutConfig(GenerationConfig):
    group_size: int = Field(default=8, ge=2)
    """Responses per prompt (G)."""
    prompts_per_step: PositiveInt = 4
    """Groups in each step's batch."""
    max_staleness: Literal["auto"] | NonNegativeInt = "auto"
    """The most versions by which a group may lag the learner. `auto`: 2 for Ray or vLLM on its own GPUs, else 0."""
    group_filter: Literal["none", "not_flat"] | FunctionName = "none"
    """Groups that fail it are replaced. `not_flat` needs rewards that differ; or your own, as file.py:function."""
    group_filter_reward: str | None = None
    """The name of the one reward that the filter reads. Default: the total."""
    max_resamples: NonNegativeInt | None = None
    """The most groups that the filter rejects in a step; the rest are trained on. Default: 4 x `prompts_per_step`."""
    num_generations_eval: PositiveInt = 1
    """Responses per held-out prompt."""
    eval_temperature: NonNegativeFloat | None = None
    """The temperature for held-out prompts; 0 is greedy. Default: `temperature`."""
    ray: RayConfig = Field(default_factory=RayConfig)
    """Rollout workers on Ray."""

    @model_validator(mode="after")
    def _check_who_places_them(self) -> Self:
        if self.ray.address and not self.ray.workers:
            raise ValueError("ray.address is set, so set ray.workers too")
        if self.ray.workers and (self.vllm.urls or self.vllm.servers or self.vllm.gpus):
            raise ValueError("each Ray worker starts its own engine: leave out vllm.urls, vllm.servers and vllm.gpus")
        return self


def _root_url(url: str) -> str:
    if "://" not in url:
        url = f"http://{url}"
    return url.rstrip("/").removesuffix("/v1")


def _words(item: Any) -> list[Any]:
    """Splits an item that holds a flag and its value."""
    if not isinstance(item, str) or not re.match(r"--?[\w.-]+\s+\S", item):
        return [item]
    flag, value = item.split(maxsplit=1)
    return [flag, value] if value.startswith(("{", "[")) else shlex.split(item)  # a shell would strip JSON's quotes
