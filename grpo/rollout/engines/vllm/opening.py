"""Builds the vLLM engine from a plan."""

from concurrent.futures import Executor
from functools import partial
from pathlib import Path
from typing import Any

from grpo.models.offload import Offload, Tenant
from grpo.models.weights import Weights
from grpo.rollout.engines.fleet import Fleet, Turns
from grpo.rollout.engines.probe import Probe
from grpo.rollout.engines.vllm.hosts import Attached, Host, Managed, serve_command, serve_environment
from grpo.rollout.engines.vllm.plan import VllmPlan
from grpo.rollout.engines.vllm.sending import export_model, make_delivery
from grpo.rollout.engines.vllm.server import Server
from grpo.runtime.processes import allow_more_sockets


def make_engine(
    plan: VllmPlan,
    weights: Weights,
    tokenizer: Any,
    compute: Executor,
    scratch: Path,
    logs: Path,
    tenant: Tenant | None = None,
) -> Fleet:
    """A fleet of the plan's servers, which start at its first `update`.

    `scratch` takes the weights in transit. `tenant` makes room on a shared GPU, by default by moving the policy alone.
    """
    allow_more_sockets()
    hosts: list[Host] = [Attached(url) for url in plan.config.urls]
    if plan.gpus:
        export_model(plan, weights, tokenizer, scratch / "model")
        hosts += [managed_host(plan, number, scratch / "model", logs) for number in range(len(plan.gpus))]
    makers = [partial(Server, host, plan, tokenizer.decode) for host in hosts]
    delivery = make_delivery(plan, weights, compute, scratch, on_cpu=weights.policy.device.type == "cpu")
    probe = Probe(weights, len(tokenizer), plan.rollout.temperature, compute, plan.processor)
    turns = Turns(tenant or Offload(weights.policy), plan.room) if plan.shares_gpu else None
    return Fleet(makers, plan.config, weights, delivery, probe, compute, turns)


def managed_host(plan: VllmPlan, number: int, exported: Path, logs: Path) -> Managed:
    """The host that starts the plan's server `number`. `exported` is the folder that `export_model` wrote."""
    allow_more_sockets()
    gpus = plan.gpus[number]
    name = f"vLLM server {number}"
    if gpus:
        name += f" (GPU {', '.join(gpus)})"
    command = serve_command(plan, gpus, exported, plan.gpu_share)
    return Managed(name, command, serve_environment(plan, gpus), logs / f"vllm-{number}.log")
