"""Builds the vLLM engine from a plan."""

from concurrent.futures import Executor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from grpo.models.weights import Weights
from grpo.rollout.engines.fleet import Fleet
from grpo.rollout.engines.probe import Probe
from grpo.rollout.engines.vllm.hosts import Attached, Host, Managed, serve_command, serve_environment
from grpo.rollout.engines.vllm.plan import OWN_GPU_SHARE, SHARED_GPU_MARGIN, VllmPlan
from grpo.rollout.engines.vllm.sending import export_model, make_delivery
from grpo.rollout.engines.vllm.server import Server
from grpo.runtime.processes import allow_more_sockets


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


def _free_share(weights: Weights, spoken_for: int) -> float:
    """The share of the learner's GPU that a server beside it may take."""
    weights.free_memory()
    free, total = torch.cuda.mem_get_info(weights.policy.device)
    return max(0.05, (free - spoken_for) / total - SHARED_GPU_MARGIN)
