"""Weights through shared memory, and sockets in private folders. test_engine.py has both against a real server."""

import asyncio
import json
import os
import socket
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing
from pathlib import Path

import pytest
import safetensors.torch
import torch
from aiohttp import web
from peft import LoraConfig

from grpo.models.export import Export
from grpo.models.policy import Policy
from grpo.models.weights import Weights
from grpo.rollout.config import VllmConfig
from grpo.rollout.engines.delivery import new_version_folder
from grpo.rollout.engines.replica import Facts
from grpo.rollout.engines.vllm import extension
from grpo.rollout.engines.vllm.client import Client
from grpo.rollout.engines.vllm.shared_memory import SharedMemoryDelivery
from grpo.rollout.engines.vllm.transit import MemoryFile, MemoryTransit
from grpo.runtime.errors import UserError
from grpo.runtime.private_folder import PrivateFolder
from tests import tiny
from tests.runs import wait_for
from tests.servers import make_plan

# Like vLLM's loader by layers, it keeps each tensor while later ones arrive.
WORKER = """
import sys, safetensors.torch, torch
from grpo_shared_memory import SharedMemoryLoading

class Worker(SharedMemoryLoading):
    device = torch.device(sys.argv[1])

    def reload_weights(self, weights_iterator):
        weights = dict(weights_iterator)
        assert {weight.device.type for weight in weights.values()} == {self.device.type}
        safetensors.torch.save_file(weights, sys.argv[2])

Worker().reload_from_memory(*sys.argv[3:])
"""


class Workers(Client):
    """Stands for a server, whose workers are plain processes with our extension. Each saves what it got."""

    facts = Facts("bf16", is_on_gpu=True, library_versions={})

    def __init__(self, device, files):
        super().__init__(VllmConfig())
        self._device = str(device)
        self._files = files

    async def get(self, route):
        return json.dumps({"world_size": len(self._files)})

    async def call_workers(self, name, socket_path, memory_path, method):
        environment = os.environ | {"PYTHONPATH": extension.FOLDER}
        workers = [
            await asyncio.create_subprocess_exec(
                sys.executable, "-c", WORKER, self._device, file, socket_path, memory_path, method, env=environment
            )
            for file in self._files
        ]
        if any([await worker.wait() for worker in workers]):
            raise self.lose("a worker failed")


class Faulty(Workers):
    """Its worker connects, and then either dies or reads nothing."""

    def __init__(self, fault):
        super().__init__("cpu", [None])
        self._fault = fault

    async def call_workers(self, name, socket_path, memory_path, method):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(socket_path)
            if self._fault == "hangs":
                self.config = VllmConfig(timeout=0.5)
                await asyncio.Event().wait()
            await asyncio.sleep(0.1)
        raise self.lose("it died")


def test_every_worker_gets_every_weight_though_other_servers_die_or_hang(tmp_path, device):
    """The memory holds one piece, and each piece is gathered once."""
    model = tiny.make_model(tie_word_embeddings=False).to(device, torch.bfloat16)
    model.model.norm.float()
    files = [tmp_path / "first", tmp_path / "second"]
    export = Export(Weights(Policy(model, "bf16")))
    sizes = [sum(weight.nbytes for weight in piece.values()) for piece in export.pieces()]

    async def deliver():
        servers = [Faulty("dies"), Workers(device, files), Faulty("hangs")]
        with ThreadPoolExecutor(1) as compute, closing(SharedMemoryDelivery(export, compute)) as delivery:
            await delivery.deliver(servers, "grpo-0")
            assert max(sizes) == Path(delivery._file.path).stat().st_size < sum(sizes)
        return [server.lost.result() if server.lost.done() else None for server in servers]

    died, lost, hung = asyncio.run(deliver())
    assert (died, lost) == ("it died", None)
    assert "did not answer a piece of the weights" in hung
    expected = {name: weight.cpu() for name, weight in model.state_dict().items()}
    for file in files:
        torch.testing.assert_close(safetensors.torch.load_file(file), expected, rtol=0, atol=0)


def test_a_file_in_memory_works_in_condas_python_and_is_not_inherited(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with closing(MemoryFile(b"weights")) as file:
        assert subprocess.check_output(["cat", file.path]) == b"weights"
        assert not os.get_inheritable(int(Path(file.path).name))


def test_an_adapter_in_memory_is_freed_with_its_version():
    def open_files():
        links = (link for link in Path("/proc/self/fd").iterdir() if link.exists())
        return sum("grpo-weights" in str(link.readlink()) for link in links)

    before = open_files()
    with closing(MemoryTransit()) as transit:
        for version in range(4):
            path = new_version_folder(transit.folder, f"grpo-{version}", keep=1) / "adapter"
            transit.save({"A": torch.full([3], version)}, path)
        held = {path.parent.name: safetensors.torch.load_file(path)["A"][0] for path in transit.folder.glob("*/*")}
        assert held == {"grpo-2": 2, "grpo-3": 3}
        assert open_files() == before + 2
    assert open_files() == before
    assert not transit.folder.exists()


@pytest.mark.parametrize(
    ("vllm", "expected"),
    [
        ({}, "memory"),
        ({"delivery": "files"}, "files"),
        ({"weights_dir": "weights"}, "files"),
        ({"weights_dir": "weights", "delivery": "memory"}, "memory"),
        ({"urls": ["unix:///run/vllm.sock"]}, "files"),
        ({"extra_args": ["--worker_extension_cls", "mine.Mine"]}, "files"),
    ],
)
def test_memory_is_for_our_own_servers_unless_a_folder_is_asked_for(tiny_model, vllm, expected):
    assert make_plan(tiny_model, vllm=vllm).delivery == expected
    assert make_plan(tiny_model, LoraConfig(), vllm=vllm).shares_memory == (expected == "memory")


def test_memory_is_refused_for_a_server_of_the_users(tiny_model):
    with pytest.raises(UserError, match="servers that the trainer itself starts"):
        make_plan(tiny_model, vllm={"urls": ["unix:///run/vllm.sock"], "delivery": "memory"})


def test_a_private_folder_takes_sockets_under_a_long_tmpdir_and_ends_with_a_killed_process(tmp_path):
    long = tmp_path / ("x" * 120)
    long.mkdir()
    script = "from grpo.runtime.private_folder import *; f = PrivateFolder(for_sockets=True); print(f.path); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-uc", script], env=os.environ | {"TMPDIR": str(long)}, **pipes) as process:
        folder = Path(process.stdout.readline().strip())
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(folder / ("x" * 36)))
        process.kill()
    wait_for(lambda: not folder.exists(), 20)


def test_requests_wait_while_a_sockets_queue_is_full():
    async def hello(request):
        return web.Response(text="hello")

    async def ask_many(path):
        runner = web.ServerRunner(web.Server(hello))
        await runner.setup()
        await web.UnixSite(runner, path, backlog=2).start()
        async with aclosing(Client(VllmConfig(), f"unix://{path}")) as client:
            replies = await asyncio.gather(*(client.post("/", number=number) for number in range(30)))
        await runner.cleanup()
        return replies

    with closing(PrivateFolder(for_sockets=True)) as folder:
        assert asyncio.run(ask_many(str(folder.path / "socket"))) == ["hello"] * 30
