"""Where a vLLM server comes from: a process that we start, or an address of the user's."""

import json
import os
import re
import shlex
import socket
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from grpo.models.hardware import DTYPES, cpu_cores
from grpo.rollout.engines.vllm import extension
from grpo.rollout.engines.vllm.connection import UNIX
from grpo.rollout.engines.vllm.inspection import EXPERT_LORA_FLAG, NCCL_FLAG, ROUTING_FLAG
from grpo.rollout.engines.vllm.plan import VllmPlan
from grpo.runtime.private_folder import PrivateFolder
from grpo.runtime.processes import Child
from grpo.runtime.secrets import masked, redact_log

# With these a server would take itself for one of the trainer's ranks, or wait on the launcher's store.
_LAUNCHER_VARIABLES = re.compile(r"(TORCHELASTIC|GROUP|ROLE|MASTER|ACCELERATE)_.*|(LOCAL_)?(RANK|WORLD_SIZE)")
# Not FastAPI's, which it logs for the empty request that `inspect_server` sends.
_EXCEPTION = re.compile(r"(^|[\])] )(?!fastapi)[\w.]+Error: ")
_EXIT_NOISE = re.compile(r"nanobind|^ - (leaked|\.\.\.)")  # Triton's, longer than the whole tail that we show
_SEQUENCES_ON_ANY_GPU = 256  # the logits of more may not fit a card that has no memory plan, such as a Ray worker's
_SECONDS_TO_EXIT = 8
_LOG_BYTES = 200_000
_LOG_LINES = 25


class Host(Protocol):
    """Starts and stops the process of one server, and of each of its replacements."""

    name: str

    def start(self) -> str:
        """Starts a server. Returns its URL, which may not answer yet."""

    def exit_status(self) -> int | None:
        """The status of a server that is known to have exited, and else None."""

    def stop(self) -> None:
        """Ends the server, if it is ours to end."""

    def log(self) -> list[str]:
        """The latest lines that the server has written since `start`."""

    def post_mortem(self) -> str:
        """What to show the user about a server that was lost."""


class Attached:
    """The `Host` of a server that the user runs. Only they can start it again, and we wait for that."""

    def __init__(self, url: str) -> None:
        self.name = f"The vLLM server at {url}"
        self._url = url

    def start(self) -> str:
        return self._url

    def exit_status(self) -> None:
        return None

    def stop(self) -> None:
        """Does nothing: the server outlives the run."""

    def log(self) -> list[str]:
        return []

    def post_mortem(self) -> str:
        return "Its log is wherever you started it."


class Managed:
    """The `Host` of a server that we run as a child process, with its output in the file `log`.

    It listens on a Unix socket in a private folder: whoever reaches a server can replace its weights, key or no key.
    """

    def __init__(self, name: str, command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        self.name = name
        self._command = command
        self._environment = environment
        self._log = log
        self._child: Child | None = None
        self._folder: PrivateFolder | None = None
        self._log_start = 0

    def start(self) -> str:
        self._folder = PrivateFolder(for_sockets=True)
        arguments, url = self._address(self._folder.path)
        command = [*self._command, *arguments]
        environment = {"VLLM_RPC_BASE_PATH": str(self._folder.path), **self._environment}  # for its own sockets
        self._log.parent.mkdir(parents=True, exist_ok=True)
        with self._log.open("a", encoding="utf-8") as log:
            print("$", shlex.join(masked(command)), file=log, flush=True)
            self._log_start = log.tell()
            self._child = Child(command, _SECONDS_TO_EXIT, stdout=log, stderr=subprocess.STDOUT, env=environment)
        return url

    def exit_status(self) -> int | None:
        return self._child.exit_status() if self._child else None

    def stop(self) -> None:
        child = self._child
        self._child = None
        if child:
            child.kill()
            redact_log(self._log)
        if self._folder:
            self._folder.close()

    def log(self) -> list[str]:
        redact_log(self._log)  # vLLM lists its arguments, and hides only some keys
        with self._log.open("rb") as log:
            size = log.seek(0, os.SEEK_END)
            log.seek(max(self._log_start, size - _LOG_BYTES))
            lines = log.read().decode(errors="replace").splitlines()
        return [line[:400] for line in lines if line.strip() and not _EXIT_NOISE.search(line)]

    def post_mortem(self) -> str:
        """The end of the log, and the first error before it: vLLM's last traceback often only points further up."""
        lines = self.log()
        first_error = [f"{line}\n[...]" for line in lines[:-_LOG_LINES] if _EXCEPTION.search(line)][:1]
        return "\n".join([f"The end of {self._log}:", *first_error, *lines[-_LOG_LINES:]])

    def _address(self, folder: Path) -> tuple[list[str], str]:
        """The arguments that say where the server listens, and its URL."""
        path = folder / "vllm.sock"
        return ["--uds", str(path)], f"{UNIX}{path}"


def free_port(address: str) -> int:
    with socket.create_server((address, 0)) as listener:
        return listener.getsockname()[1]


def serve_command(plan: VllmPlan, gpus: Sequence[str], exported: Path, gpu_share: float) -> list[str]:
    """The command line of a managed server. The user's `extra_args` come last, and so win.

    `exported` has the learner's tokenizer, and the model too if that is nowhere else.
    """
    model = str(exported) if plan.needs_export else plan.model
    command = [plan.executable, "serve", model, "--tokenizer", str(exported), "--host", "127.0.0.1"]
    command += ["--dtype", str(DTYPES[plan.precision]).removeprefix("torch."), "--max-model-len", str(plan.context)]
    command += ["--logprobs-mode", plan.logprobs_mode, "--generation-config", "vllm"]
    command += ["--enable-scale-out", "--disable-uvicorn-access-log"]
    if plan.memory or not gpus or plan.max_sequences <= _SEQUENCES_ON_ANY_GPU:  # or else vLLM's default for the card
        command += ["--max-num-seqs", str(plan.max_sequences)]
    if plan.trust_remote_code:
        command += ["--trust-remote-code"]
    command += _image_arguments(plan)
    if plan.delivery == "lora":
        command += ["--enable-lora", "--max-lora-rank", str(plan.lora_rank)]
    if plan.adapts_experts:
        command += [EXPERT_LORA_FLAG]
    if plan.replays_routing:
        command += [ROUTING_FLAG]
    if plan.delivery == "nccl":
        command += NCCL_FLAG
    worker_extension = _worker_extension(plan, gpus)
    if worker_extension:
        command += ["--worker-extension-cls", worker_extension]
    if plan.shares_gpu:
        command += ["--enable-sleep-mode"]
    if gpus:
        command += ["--tensor-parallel-size", str(len(gpus)), "--gpu-memory-utilization", f"{gpu_share:.3f}"]
    else:
        command += _cpu_arguments(plan)
    return [*command, *plan.config.extra_args]


def _worker_extension(plan: VllmPlan, gpus: Sequence[str]) -> str | None:
    """The class of ours that the server's workers need, if any."""
    if plan.delivery == "memory":
        return extension.SHARED_MEMORY
    return extension.CPU_EXPERTS if plan.architecture.expert_layers and not gpus else None


def _cpu_arguments(plan: VllmPlan) -> list[str]:
    """Arguments that keep clear of the faults of vLLM's CPU build."""
    architecture = plan.architecture
    arguments = ["--enforce-eager"]
    if not architecture.is_hybrid or architecture.has_mamba2:  # a hybrid's prefix cache needs chunks
        arguments += ["--no-enable-chunked-prefill"]  # chunks would cost us the seeds
    if architecture.kind in ("lfm2", "lfm2_moe"):  # the rotary kernel gets their queries wrong
        arguments += ["--compilation-config", json.dumps({"custom_ops": ["-rotary_embedding"]})]
    if architecture.has_mamba2:  # their scan fails when it is to leave a state in the prefix cache
        arguments += ["--no-enable-prefix-caching"]
    return arguments


def _image_arguments(plan: VllmPlan) -> list[str]:
    """Arguments that have a multimodal model read images as the learner does, and keep no memory for other media."""
    if not plan.architecture.has_tower:
        return []
    if not plan.processor:
        return ["--language-model-only"]
    arguments = ["--limit-mm-per-prompt", json.dumps({"video": 0, "audio": 0})]
    if plan.processor.arguments and not plan.needs_export:
        arguments += ["--mm-processor-kwargs", json.dumps(plan.processor.arguments)]
    return arguments


def serve_environment(plan: VllmPlan, gpus: Sequence[str]) -> dict[str, str]:
    """The environment of a managed server. The user's variables win over our defaults, but not over `fixed`."""
    defaults = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "PYTHONUNBUFFERED": "1"}
    if not plan.rollout.ray.workers:  # a worker's server may have to reach a learner on another machine
        defaults["NCCL_SOCKET_IFNAME"] = "lo"
    fixed = {
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1" if plan.delivery == "lora" else "0",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": ",".join(gpus),
        "PATH": os.pathsep.join([str(Path(plan.executable).parent), *os.get_exec_path()]),  # for its compilers
    }
    if _worker_extension(plan, gpus):
        fixed["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), extension.FOLDER]))
    if not gpus:
        defaults |= {
            "VLLM_CPU_KVCACHE_SPACE": str(max(1, round(plan.rollout.memory_gb or 1))),
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # a process fewer, which only thread binding needs
            "TORCH_COMPILE_DISABLE": "1",  # the first log-probs would compile for a minute, even when eager
            # With AVX-512, MKL's first call can spoil the rotary table: see models/hardware.py. Products use oneDNN.
            "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        }
        busy_processes = len(plan.gpus)  # one entry for each server
        if plan.max_staleness:  # the learner runs at the same time, and needs cores too
            busy_processes += 1
        fixed["OMP_NUM_THREADS"] = str(max(1, cpu_cores() // busy_processes))
    inherited = {name: value for name, value in os.environ.items() if not _LAUNCHER_VARIABLES.fullmatch(name)}
    return defaults | inherited | fixed
