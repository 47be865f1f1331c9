"""Decides, before any weights load, what a server starts from, and in what form and by what way it gets new weights."""

import re
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Literal

from grpo.models.hardware import Precision
from grpo.models.quantization import is_bitsandbytes, quantization_of
from grpo.models.source import ModelSource
from grpo.rollout.config import RolloutConfig, VllmConfig
from grpo.rollout.engines.vllm.adapters import RANK_LIMITS, AdapterOutline, adapter_obstacle
from grpo.rollout.engines.vllm.architecture import Architecture
from grpo.rollout.engines.vllm.unsuited import Unsuited, refuse
from grpo.runtime.errors import UserError

# With one of these, a server's workers may lack our extension, or run on another machine.
_AGAINST_SHARED_MEMORY = re.compile(
    r"--(worker-extension-cls|config(=|$)|nnodes|distributed-executor-backend|data-parallel-(address|backend))"
)


@dataclass(frozen=True)
class DeliveryPlan:
    """What the servers start from, and how new weights reach them. A `VllmPlan` has these fields too."""

    needs_export: bool  # the learner's model is not the one that vLLM would make of the base
    delivery: Literal["lora", "memory", "files", "nccl"]
    shares_memory: bool  # with the servers, so that an adapter's files are never on a disk
    reason_to_merge: str | None  # why the adapter is merged into all the weights, if it is
    lora_rank: int  # the least limit on ranks that vLLM offers and the adapter fits
    adapts_experts: bool  # the adapter that vLLM loads covers fused experts

    @property
    def merges_adapter(self) -> bool:
        return bool(self.reason_to_merge)


def check_weights(config: VllmConfig, source: ModelSource, adapter: Any) -> None:
    """Raises `Unsuited` if the settings alone show that no server could hold the policy that is trained."""
    if config.urls and is_bitsandbytes(quantization_of(source.config)):
        raise Unsuited(
            "a server of yours would hold this checkpoint quantised, and could not take the learner's values"
        )
    if config.urls and source.is_resized:
        raise Unsuited("a server of yours has no room for the new tokens")
    if adapter and config.urls and source.is_part_of_checkpoint:
        raise Unsuited("a server of yours runs all of this checkpoint, and would ignore an adapter for its text model")
    if adapter:
        refuse(adapter_obstacle(adapter))


def plan_delivery(
    rollout: RolloutConfig,
    source: ModelSource,
    outline: AdapterOutline | None,
    architecture: Architecture,
    precision: Precision,
    on_gpu: bool,
    learner_on_gpu: bool,
    shares_gpu: bool,
) -> DeliveryPlan:
    """The plan for servers that are `on_gpu` or not. `outline` is the adapter's, if one is trained."""
    config = rollout.vllm
    reason_to_merge = _reason_to_merge(config, source, outline, architecture, on_gpu) if outline else None
    sent = None if reason_to_merge else outline
    if sent and on_gpu and precision == "fp32" and not config.urls:
        raise Unsuited("on a GPU it runs adapters in half precision only, and `precision` is fp32")
    if architecture.kind == "gpt_oss" and not sent:  # its loader writes them where a reload does not look
        raise Unsuited("when it is sent all of gpt-oss's weights, it keeps the old experts")
    can_broadcast = on_gpu and learner_on_gpu and not shares_gpu and rollout.ray.delivery == "auto"
    shares_memory = _shares_memory(rollout)
    return DeliveryPlan(
        needs_export=_needs_export(source, outline),
        delivery="lora" if sent else _full_delivery(config, can_broadcast, shares_memory),
        shares_memory=shares_memory,
        reason_to_merge=reason_to_merge,
        lora_rank=next(limit for limit in RANK_LIMITS if limit >= sent.rank) if sent else 0,
        adapts_experts=bool(sent and sent.adapts_parameters),
    )


def _needs_export(source: ModelSource, adapter: AdapterOutline | None) -> bool:
    if not isinstance(source.model, str) or is_bitsandbytes(source.quantization):
        return True
    if source.adapter and adapter and adapter.trains_embeddings:  # the saved ones may have more rows than the base
        return True
    return source.is_part_of_checkpoint or source.is_resized or bool(source.base_revision)


def _shares_memory(rollout: RolloutConfig) -> bool:
    """Whether what does not go over NCCL goes through shared memory, and not through a folder."""
    config = rollout.vllm
    is_ruled_out = any(_AGAINST_SHARED_MEMORY.match(word.replace("_", "-")) for word in config.extra_args)
    possible = sys.platform == "linux" and not (config.urls or rollout.ray.workers or is_ruled_out)
    if config.delivery == "memory" and not possible:
        raise UserError(
            "rollout.vllm.delivery = memory needs Linux, and servers that the trainer itself starts on this machine, "
            "with no --worker-extension-cls or --config of yours. Use `files`."
        )
    return config.delivery == "memory" or (possible and config.delivery != "files" and not config.weights_dir)


def _full_delivery(config: VllmConfig, can_broadcast: bool, shares_memory: bool) -> Literal["memory", "files", "nccl"]:
    """The way that weights reach the servers when all of them are trained."""
    possible = can_broadcast and find_spec("vllm") is not None
    if config.delivery == "nccl" and not possible:
        raise UserError(
            "rollout.vllm.delivery = nccl needs the learner and the servers on different GPUs, "
            "and vLLM installed in the trainer's own environment. Use `auto`."
        )
    if possible and config.delivery in ("auto", "nccl"):
        return "nccl"
    return "memory" if shares_memory else "files"


def _reason_to_merge(
    config: VllmConfig, source: ModelSource, adapter: AdapterOutline, architecture: Architecture, on_gpu: bool
) -> str | None:
    """Why the adapter is to be sent merged into all the weights, if it is."""
    reason = adapter.reason_to_merge(architecture, on_gpu)
    if config.urls and is_bitsandbytes(source.quantization):
        reason = "a server of yours has the base as it was before quantisation"
    if reason and config.merge_adapter is False:
        raise Unsuited(f"{reason}, and rollout.vllm.merge_adapter is false")
    if config.merge_adapter is True:
        reason = "rollout.vllm.merge_adapter is true"
    if reason and adapter.obstacle_to_merging():
        raise Unsuited(f"{reason}, and {adapter.obstacle_to_merging()}")
    return reason
