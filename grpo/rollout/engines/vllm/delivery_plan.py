"""Decides, before any weights load, what a server starts from, and in what form and by what way it gets new weights."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Literal

from grpo.models.hardware import Precision
from grpo.models.quantization import is_bitsandbytes
from grpo.models.source import ModelSource
from grpo.rollout.config import RolloutConfig, VllmConfig
from grpo.rollout.engines.vllm.adapters import RANK_LIMITS, AdapterOutline, adapter_obstacle
from grpo.rollout.engines.vllm.architecture import Architecture
from grpo.rollout.engines.vllm.unsuited import Unsuited, refuse
from grpo.runtime.errors import UserError


@dataclass(frozen=True)
class DeliveryPlan:
    """What the servers start from, and how new weights reach them. A `VllmPlan` has these fields too."""

    needs_export: bool  # the learner's model is not the one that vLLM would make of the base
    delivery: Literal["lora", "files", "nccl"]
    reason_to_merge: str | None  # why the adapter is merged into all the weights, if it is
    lora_rank: int  # the least limit on ranks that vLLM offers and the adapter fits
    adapts_experts: bool  # the adapter that vLLM loads covers fused experts

    @property
    def merges_adapter(self) -> bool:
        return bool(self.reason_to_merge)


def check_weights(config: VllmConfig, source: ModelSource, adapter: Any, precision: Precision, on_gpu: bool) -> None:
    """Raises `Unsuited` if the settings alone show that no server could hold the policy that is trained."""
    if is_bitsandbytes(source.quantization):
        raise Unsuited("it would not sample from the quantised weights that the learner has")
    if config.urls and source.is_resized:
        raise Unsuited("a server of yours has no room for the new tokens")
    if adapter:
        refuse(_adapter_obstacle(adapter, source, config, is_fp32_on_gpu=on_gpu and precision == "fp32"))


def plan_delivery(
    rollout: RolloutConfig,
    source: ModelSource,
    outline: AdapterOutline | None,
    architecture: Architecture,
    on_gpu: bool,
    learner_on_gpu: bool,
    shares_gpu: bool,
) -> DeliveryPlan:
    """The plan for servers that are `on_gpu` or not. `outline` is the adapter's, if one is trained."""
    config = rollout.vllm
    reason_to_merge = _reason_to_merge(config, outline, architecture, on_gpu) if outline else None
    sent = None if reason_to_merge else outline
    if architecture.kind == "gpt_oss" and not sent:  # its loader writes them where a reload does not look
        raise Unsuited("when it is sent all of gpt-oss's weights, it keeps the old experts")
    can_broadcast = on_gpu and learner_on_gpu and not shares_gpu and rollout.ray.delivery == "auto"
    is_changed = source.is_part_of_checkpoint or source.is_resized or bool(source.base_revision)
    return DeliveryPlan(
        needs_export=not isinstance(source.model, str) or is_changed,
        delivery="lora" if sent else _full_delivery(config, can_broadcast),
        reason_to_merge=reason_to_merge,
        lora_rank=next(limit for limit in RANK_LIMITS if limit >= sent.rank) if sent else 0,
        adapts_experts=bool(sent and sent.adapts_parameters),
    )


def _full_delivery(config: VllmConfig, can_broadcast: bool) -> Literal["files", "nccl"]:
    """The way that weights reach the servers when all of them are trained."""
    possible = can_broadcast and find_spec("vllm") is not None
    if config.delivery == "nccl" and not possible:
        raise UserError(
            "rollout.vllm.delivery = nccl needs the learner and the servers on different GPUs, "
            "and vLLM installed in the trainer's own environment. Use `files`."
        )
    return "nccl" if possible and config.delivery != "files" else "files"


def _adapter_obstacle(adapter: Any, source: ModelSource, config: VllmConfig, is_fp32_on_gpu: bool) -> str | None:
    """Why vLLM cannot serve this adapter, if there is a reason."""
    if source.new_tokens:
        return "it does not load the embeddings of new tokens with an adapter"
    if is_fp32_on_gpu and not config.urls and config.merge_adapter is not True:
        return "on a GPU it runs adapters in half precision only, and `precision` is fp32"
    if config.urls and source.is_part_of_checkpoint:
        return "a server of yours runs all of this checkpoint, and would ignore an adapter for its text model"
    return adapter_obstacle(adapter)


def _reason_to_merge(
    config: VllmConfig, adapter: AdapterOutline, architecture: Architecture, on_gpu: bool
) -> str | None:
    """Why the adapter is to be sent merged into all the weights, if it is."""
    reason = adapter.reason_to_merge(architecture, on_gpu)
    if reason and config.merge_adapter is False:
        raise Unsuited(f"{reason}, and rollout.vllm.merge_adapter is false")
    if config.merge_adapter is True:
        reason = "rollout.vllm.merge_adapter is true"
    if reason and adapter.adapts_tied_weights:
        raise Unsuited(f"{reason}, and an adapter on tied embeddings cannot be merged")
    return reason
