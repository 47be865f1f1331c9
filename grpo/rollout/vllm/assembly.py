"""Builds the vLLM engine from a plan."""

import copy
import os
import resource
import shutil
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from grpo.models.export import Export
from grpo.models.policy import Policy
from grpo.rollout.vllm.delivery import AdapterDelivery, Delivery, FileDelivery
from grpo.rollout.vllm.engine import VllmEngine
from grpo.rollout.vllm.hosts import Attached, Host, Managed, serve_command, serve_environment
from grpo.rollout.vllm.nccl import NcclDelivery
from grpo.rollout.vllm.plan import Plan
from grpo.rollout.vllm.probe import Probe
from grpo.runtime.seeds import derive_seed

_HEADLESS_IN_VLLM = ("gemma2", "gemma3n_text")  # it refuses a tensor for their output head
_OWN_GPU_SHARE = 0.9
_SHARED_GPU_MARGIN = 0.15  # for what stays on the GPU beside the learner's tensors, and for the probe


@contextmanager
def scratch_folder(plan: Plan, run_folder: Path) -> Iterator[Path]:
    """Named after the run, so that a resume clears what a kill left."""
    root = Path(plan.config.weights_dir or run_folder).expanduser().resolve()
    folder = root / f".vllm-{derive_seed(str(run_folder.resolve())):x}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def make_engine(
    plan: Plan, policy: Policy, tokenizer: Any, compute: Executor, scratch: Path, logs: Path, spoken_for: int = 0
) -> VllmEngine:
    """`spoken_for` is GPU memory that the learner has yet to take and will then keep."""
    _allow_more_sockets()
    hosts: list[Host] = [Attached(url) for url in plan.config.urls]
    if plan.gpus:
        _export(policy, tokenizer, scratch / "model", with_weights=plan.needs_export)
        share = plan.config.gpu_memory_utilization or _gpu_share(plan, policy.device, spoken_for)
        for number, gpus in enumerate(plan.gpus):
            name = f"vLLM server {number}" + (f" (GPU {', '.join(gpus)})" if gpus else "")
            command = serve_command(plan, gpus, scratch / "model", share)
            hosts.append(Managed(name, command, serve_environment(plan, gpus), logs / f"vllm-{number}.log"))
    probe = Probe(policy, min(len(tokenizer), policy.text_config.vocab_size), plan, compute)
    return VllmEngine(plan, hosts, _delivery(plan, policy, compute, scratch), probe, tokenizer.decode, compute)


def _delivery(plan: Plan, policy: Policy, compute: Executor, scratch: Path) -> Delivery:
    if plan.delivery == "lora":
        return AdapterDelivery(policy, scratch)
    # On a CPU vLLM keeps a packed copy of a tied head, which goes stale unless it is sent under its own name.
    weights = Export(policy, policy.device.type == "cpu" and policy.text_config.model_type not in _HEADLESS_IN_VLLM)
    if plan.delivery == "files":
        return FileDelivery(weights, scratch)
    if plan.gpus:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # as for our servers; NCCL would listen on the network
    return NcclDelivery(weights, policy.device, compute, plan.config.timeout)


def _export(policy: Policy, tokenizer: Any, folder: Path, with_weights: bool) -> None:
    config = copy.deepcopy(policy.language_model.config)
    config.architectures = [type(policy.language_model).__name__]
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if with_weights:
        Export(policy).write(folder)


def _gpu_share(plan: Plan, device: torch.device, spoken_for: int) -> float:
    if not plan.shares_gpu:
        return _OWN_GPU_SHARE
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return max(0.05, (free - spoken_for) / total - _SHARED_GPU_MARGIN)


def _allow_more_sockets() -> None:
    """Each request in flight has one, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS reports a hard limit that it will not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
