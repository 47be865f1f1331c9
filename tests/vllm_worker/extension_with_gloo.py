"""The worker extension of the tests' shared server: ours, and NCCL over gloo."""

from gloo_for_nccl import replace_nccl_in_worker
from grpo_shared_memory import SharedMemoryLoading


class WithGloo(SharedMemoryLoading):
    def use_gloo(self):
        replace_nccl_in_worker()
