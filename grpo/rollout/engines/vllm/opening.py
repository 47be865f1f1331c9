"""Builds the vLLM engine from a plan."""

import copy
import os
from concurrent.futures import Executor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.dynamic_module_utils import custom_object_save

from grpo.models.export import Export
from grpo.models.weights import Weights, write_pieces
from grpo.rollout.engines.delivery import Delivery
from grpo.rollout.engines.fleet import Fleet
from grpo.rollout.engines.probe import Probe
from grpo.rollout.engines.vllm.delivery import AdapterDelivery, FileDelivery
from grpo.rollout.engines.vllm.hosts import Attached, Host, Managed, serve_command, serve_environment
from grpo.rollout.engines.vllm.merged import MergedWeights
from grpo.rollout.engines.vllm.nccl import NcclDelivery
from grpo.rollout.engines.vllm.plan import OWN_GPU_SHARE, SHARED_GPU_MARGIN, VllmPlan
from grpo.rollout.engines.vllm.server import Server
from grpo.runtime.processes import allow_more_sockets

_HEADLESS_IN_VLLM = ("gemma2", "gemma3n_text")  # it refuses a tensor for their output head


def make_engine(
    plan: VllmPlan, weights: Weights, tokenizer: Any, compute: Executor, scratch: Path, logs: Path, spoken_for: int = 0
) -> Fleet:
    """A fleet of the plan's servers, which start at its first `update`.

    `scratch` takes the weights in transit. `spoken_for` is GPU memory that the learner has yet to take and will keep.
    """
    allow_more_sockets()
    hosts: list[Host] = [Attached(url) for url in plan.config.urls]
    if plan.gpus:
        export_model(plan, weights, tokenizer, scratch / "model")
        share = _free_share(weights, spoken_for) if plan.shares_gpu else OWN_GPU_SHARE
        hosts += [managed_host(plan, number, scratch / "model", logs, share) for number in range(len(plan.gpus))]
    makers = [partial(Server, host, plan, tokenizer.decode) for host in hosts]
    delivery = make_delivery(plan, weights, compute, scratch, on_cpu=weights.policy.device.type == "cpu")
    probe = Probe(weights, len(tokenizer), plan.rollout.temperature, compute, plan.processor)
    return Fleet(makers, plan.config, weights, delivery, probe, compute, shares_gpu=plan.shares_gpu)


def managed_host(plan: VllmPlan, number: int, exported: Path, logs: Path, gpu_share: float = OWN_GPU_SHARE) -> Managed:
    """The host that starts the plan's server `number`. `exported` is the folder that `export_model` wrote."""
    allow_more_sockets()
    gpus = plan.gpus[number]
    name = f"vLLM server {number}"
    if gpus:
        name += f" (GPU {', '.join(gpus)})"
    command = serve_command(plan, gpus, exported, plan.config.gpu_memory_utilization or gpu_share)
    return Managed(name, command, serve_environment(plan, gpus), logs / f"vllm-{number}.log")


def make_delivery(plan: VllmPlan, weights: Weights, compute: Executor, scratch: Path, on_cpu: bool) -> Delivery:
    """The delivery that the plan chose. `on_cpu` says where the servers run."""
    if plan.delivery == "lora":
        return AdapterDelivery(weights, scratch, has_experts=plan.adapts_experts)
    if plan.merges_adapter:
        weights = MergedWeights(weights)
    # On a CPU vLLM keeps a packed copy of a tied head, which goes stale unless it is sent under its own name.
    takes_head = weights.policy.text_config.model_type not in _HEADLESS_IN_VLLM
    export = Export(weights, with_tied_head=on_cpu and takes_head)
    if plan.delivery == "files":
        return FileDelivery(export, scratch, has_experts=bool(plan.architecture.expert_layers))
    if plan.gpus and "WORLD_SIZE" not in os.environ:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # as for our servers; NCCL would listen on the network
    return NcclDelivery(export, weights.policy.device, compute, plan.config.timeout)


def export_model(plan: VllmPlan, weights: Weights, tokenizer: Any, folder: Path) -> None:
    """Writes what a server starts from: the config, tokenizer and processor, and weights that are nowhere else."""
    model = weights.policy.language_model
    folder.mkdir(exist_ok=True)
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if plan.processor:
        plan.processor.save(folder)
    tokenizer.save_pretrained(folder)
    if plan.needs_export:
        write_pieces(Export(weights).pieces(), folder)


def _free_share(weights: Weights, spoken_for: int) -> float:
    """The share of the learner's GPU that a server beside it may take."""
    weights.free_memory()
    free, total = torch.cuda.mem_get_info(weights.policy.device)
    return max(0.05, (free - spoken_for) / total - SHARED_GPU_MARGIN)
