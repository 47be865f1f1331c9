"""Code that runs inside a vLLM server. This folder goes on its path, since `grpo` may not be installed beside it."""

from pathlib import Path

FOLDER = str(Path(__file__).parent)
CPU_EXPERTS = "grpo_cpu_experts.ExpertReloading"
SHARED_MEMORY = "grpo_shared_memory.SharedMemoryLoading"  # it has the other's method too
