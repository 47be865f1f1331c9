"""Builds what a plan chose for the weights: the folder that a server starts from, and the delivery."""

import copy
import os
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import custom_object_save

from grpo.models.dequantized import DequantizedWeights
from grpo.models.export import Export
from grpo.models.weights import Weights, write_pieces
from grpo.rollout.engines.delivery import Delivery
from grpo.rollout.engines.vllm.delivery import AdapterDelivery, FileDelivery
from grpo.rollout.engines.vllm.merged import MergedWeights
from grpo.rollout.engines.vllm.nccl import NcclDelivery
from grpo.rollout.engines.vllm.plan import VllmPlan
from grpo.rollout.engines.vllm.shared_memory import SharedMemoryDelivery
from grpo.rollout.engines.vllm.transit import FolderTransit, MemoryTransit

_HEADLESS_IN_VLLM = ("gemma2", "gemma3n_text")  # it refuses a tensor for their output head


def make_delivery(plan: VllmPlan, weights: Weights, compute: Executor, scratch: Path, on_cpu: bool) -> Delivery:
    """The delivery that the plan chose. `on_cpu` says where the servers run."""
    if plan.delivery == "lora":
        transit = MemoryTransit() if plan.shares_memory else FolderTransit(scratch)
        return AdapterDelivery(weights, transit, has_experts=plan.adapts_experts)
    weights = DequantizedWeights(weights)
    if plan.merges_adapter:
        weights = MergedWeights(weights)
    # On a CPU vLLM keeps a packed copy of a tied head, which goes stale unless it is sent under its own name.
    takes_head = weights.policy.text_config.model_type not in _HEADLESS_IN_VLLM
    export = Export(weights, with_tied_head=on_cpu and takes_head)
    has_experts = bool(plan.architecture.expert_layers)
    if plan.delivery == "memory":
        return SharedMemoryDelivery(export, compute, has_experts)
    if plan.delivery == "files":
        return FileDelivery(export, scratch, has_experts)
    if plan.gpus and "WORLD_SIZE" not in os.environ:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # as for our servers; NCCL would listen on the network
    return NcclDelivery(export, weights.policy.device, compute, plan.config.timeout)


def export_model(plan: VllmPlan, weights: Weights, tokenizer: Any, folder: Path) -> None:
    """Writes what a server starts from: the config, tokenizer and processor, and weights that are nowhere else."""
    model = weights.policy.language_model
    folder.mkdir(exist_ok=True)
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    if weights.policy.quantized:  # the server gets their values
        for part in (config, config.get_text_config()):
            vars(part).pop("quantization_config", None)
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if plan.processor:
        plan.processor.save(folder)
    tokenizer.save_pretrained(folder)
    if plan.needs_export:
        write_pieces(Export(DequantizedWeights(weights)).pieces(), folder)
