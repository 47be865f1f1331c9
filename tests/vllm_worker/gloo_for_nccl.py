"""Gloo in the place of NCCL, for the learner and for a server's workers. It imports nothing of ours."""

import socket
from datetime import timedelta

import torch.distributed as dist

_PATIENCE = timedelta(seconds=20)
_GROUPS = []  # freeing one blocks every thread until its broadcasts have timed out


class GlooCommunicator:
    """Has the methods of vLLM's `PyNcclCommunicator` that a transfer of weights uses."""

    def __init__(self, address, port, rank, size):
        listener = socket.create_server((address, port)).detach() if rank == 0 else None
        self._store = dist.TCPStore(
            address, port, size, rank == 0, _PATIENCE, master_listen_fd=listener, use_libuv=False
        )
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = _PATIENCE
        self._group = dist.ProcessGroupGloo(self._store, rank, size, options)
        _GROUPS.append(self._group)

    def start_broadcast(self, tensor):
        return self._group.broadcast(tensor, 0)

    def broadcast(self, tensor, src, stream=None):
        assert src == 0
        self.start_broadcast(tensor).wait()

    def destroy(self):
        pass


def replace_nccl_in_worker():
    """Has vLLM's own NCCL engine, in the process of a worker, join and receive over gloo."""
    import torch
    from vllm.distributed.weight_transfer import nccl_common

    nccl_common.stateless_init_process_group = lambda *place, device: GlooCommunicator(*place)
    torch.accelerator.current_device_index = lambda: 0
    torch.cuda.current_stream = lambda: None
    torch.accelerator.synchronize = lambda: None
