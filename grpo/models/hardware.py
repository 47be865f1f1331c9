"""What the machine offers: its best precision, its cores and GPUs, and its free memory."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from threading import Barrier
from typing import Literal

import psutil
import torch

from grpo.runtime.host_memory import available_host_bytes
from grpo.runtime.processes import is_launched

Precision = Literal["fp32", "bf16", "fp16"]
DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# MKL picks its kernels for exp, cos and the like at the first such call. If several threads make that call at once, one
# may take a kernel that is 1e-4 off. A single element is computed by one thread.
torch.zeros(1, device="cpu").exp()


@dataclass(frozen=True)
class Card:
    """The bytes of a GPU."""

    total: int
    usable: int  # less what other processes and this one's CUDA context hold
    host: int = 0  # free in the machine's own memory, for each GPU that needs some


def best_precision(device: torch.device) -> Precision:
    """The precision that `auto` stands for. It is bf16 only where that is native: emulated, it is slower than fp32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    native = device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
    return "bf16" if native else "fp32"


def precision_of(dtype: object) -> Precision:
    """The precision of a torch dtype, or of its name in a config. Any other counts as fp32."""
    name = str(dtype).removeprefix("torch.")
    return next((precision for precision, own in DTYPES.items() if str(own) == f"torch.{name}"), "fp32")


def cpu_cores() -> int:
    """How many physical cores this process may use."""
    cores = psutil.cpu_count(logical=False) or 1
    return min(cores, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else cores


def visible_gpus() -> list[str]:
    """The GPUs that this process sees, as CUDA_VISIBLE_DEVICES names them."""
    count = torch.cuda.device_count()
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    if named:
        return [name.strip() for name in named.split(",")][:count]
    return [str(index) for index in range(count)]


def learner_gpus(device: torch.device, local_ranks: int) -> list[int]:
    """Which of the visible GPUs this machine's ranks have."""
    if device.type != "cuda":
        return []
    return list(range(local_ranks)) if local_ranks > 1 else [device.index or 0]


def shared_card(device: torch.device, sharers: int = 1) -> Card:
    """This process's GPU. `sharers` ranks divide the host's memory, and theirs are taken to be like it."""
    free, total = torch.cuda.mem_get_info(device)
    return Card(total, free + torch.cuda.memory_reserved(device), available_host_bytes() // sharers)


def own_card(gpus: list[str]) -> Card:
    """The smallest of these visible GPUs. What is free is not asked, which would leave a CUDA context on each."""
    visible = visible_gpus()
    total = min(torch.cuda.get_device_properties(visible.index(gpu)).total_memory for gpu in gpus)
    return Card(total, usable=total)


def set_cpu_threads(threads: int | None, local_ranks: int = 1) -> None:
    """Sets torch's threads. Under `accelerate launch`, None gives each rank its share of the cores.

    The launcher sets OMP_NUM_THREADS to 1, which suits a GPU and would leave all but one core idle.
    """
    if threads is None and os.environ.get("OMP_NUM_THREADS") == "1" and is_launched():
        threads = max(1, cpu_cores() // local_ranks)
    if threads:
        torch.set_num_threads(threads)


def cpu_lanes(count: int) -> ThreadPoolExecutor:
    """A pool of `count` threads, or lanes, that each compute with an equal share of this thread's cores."""
    threads = torch.get_num_threads()
    lanes = ThreadPoolExecutor(count, "grpo-lane")
    all_started = Barrier(count)

    def narrow(_: int) -> None:
        torch.get_num_threads()  # a thread's first call sets its count, and would undo ours
        torch.set_num_threads(threads // count)
        all_started.wait()

    if count > 1:
        list(lanes.map(narrow, range(count)))
        torch.set_num_threads(threads)  # the count is each thread's own, but the last one set is what new threads take
    return lanes


def working_memory(device: torch.device, spoken_for: int = 0, on_cpu: int = 2**30) -> int:
    """Bytes for the engine's cache or for a micro-batch's activations, which are never held at the same time.

    `spoken_for` is memory that is free now and will be needed beside them.
    """
    if device.type != "cuda":
        return on_cpu  # more gains little on a CPU, and a constant keeps runs repeatable
    unused_by_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free, _ = torch.cuda.mem_get_info(device)
    return max(0, free + unused_by_torch - spoken_for) // 2
