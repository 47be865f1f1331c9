"""One broadcast to several servers, with gloo for NCCL. test_engine.py has the same against a real server."""

import asyncio
import json
import threading
from collections import Counter
from contextlib import contextmanager

import pytest
import torch

from grpo.models.export import Export
from grpo.models.weights import Weights
from grpo.rollout.config import VllmConfig
from grpo.rollout.engines.fleet import Fleet
from grpo.rollout.engines.replica import Replica
from grpo.rollout.engines.vllm.nccl import NcclDelivery
from grpo.runtime.errors import RunError
from grpo.runtime.event_loop import BackgroundLoop
from tests import tiny
from tests.servers import GlooGroup
from tests.vllm_worker.gloo_for_nccl import GlooCommunicator

WORKERS = (1, 2, 1)  # of each server


class Receiver(Replica):
    """Stands for a server on GPUs. Its workers, which are threads, join and receive as vLLM's do."""

    def __init__(self, number):
        super().__init__(VllmConfig())
        self.name = f"server {number}"
        self.url = "unix:/none"
        self.held = [{} for _ in range(WORKERS[number])]
        self.dies_at = None  # a route
        self._groups = {}
        self._is_updating = False

    async def get(self, route):
        assert route == "/get_world_size"
        return json.dumps({"world_size": len(self.held)})

    async def post(self, route, **body):
        if route == self.dies_at:
            raise self.lose("it died")
        if route in ("/start_weight_update", "/finish_weight_update"):
            assert self._is_updating == (route == "/finish_weight_update")
            self._is_updating = not self._is_updating
            return
        work = {"/init_weight_transfer_engine": self._join, "/update_weights": self._receive}[route]
        calls = [on_thread(work, worker, **body) for worker in range(len(self.held))]
        await self._unless_lost(asyncio.gather(*calls), route)

    def _join(self, worker, init_info):
        rank = init_info["rank_offset"] + worker
        place = init_info["master_address"], init_info["master_port"]
        self._groups[worker] = GlooCommunicator(*place, rank, init_info["world_size"])

    def _receive(self, worker, update_info):
        assert self._is_updating
        for name, dtype, shape in zip(*map(update_info.get, ("names", "dtype_names", "shapes")), strict=True):
            self.held[worker][name] = torch.empty(shape, dtype=getattr(torch, dtype))
            self._groups[worker].broadcast(self.held[worker][name], src=0)

    async def start(self):
        await asyncio.sleep(0.05 * len(self.held))
        return self.facts

    async def pause(self):
        if self.dies_at == "/pause":
            raise self.lose("it died")

    async def resume(self, label, version):
        assert not self._is_updating

    async def end(self):
        return ""

    async def generate(self, request): ...

    async def abort(self): ...

    async def progress(self): ...


def on_thread(work, *arguments, **options):
    """Like NCCL, and unlike gloo, it never returns if a peer has gone."""
    loop = asyncio.get_running_loop()
    done = asyncio.Event()

    def run():
        try:
            work(*arguments, **options)
        except RuntimeError:
            return
        loop.call_soon_threadsafe(done.set)

    threading.Thread(target=run, daemon=True).start()
    return done.wait()


class TrustingProbe:
    async def check(self, replica, likely_fault):
        return 0.0


class CountedWeights(Weights):
    def __init__(self, policy):
        super().__init__(policy)
        self.gathers = Counter()

    def gather(self, weights):
        self.gathers.update(weights.keys())
        return super().gather(weights)


@contextmanager
def three_servers(monkeypatch):
    monkeypatch.setattr("grpo.rollout.engines.vllm.nccl.NcclGroup", GlooGroup)
    weights = CountedWeights(tiny.make_policy(tiny.make_model(tie_word_embeddings=False)))
    with BackgroundLoop() as loop:
        delivery = NcclDelivery(Export(weights), torch.device("cpu"), loop, timeout=300)
        makers = [lambda number=number: Receiver(number) for number in range(3)]
        fleet = Fleet(makers, VllmConfig(), weights, delivery, TrustingProbe(), loop)
        loop.run(fleet.update(0))
        yield loop, fleet, weights


def update(loop, fleet, weights, version):
    """Changes the weights, and checks that every worker of three servers comes to hold them."""

    async def all_have_it():
        await fleet.update(version)
        while [server.version for server in fleet.replicas if server.is_open] != [version] * 3:
            await asyncio.sleep(0.01)

    loop.run(fleet.release())
    tiny.shake(weights.policy.model, 0.1)
    loop.run(asyncio.wait_for(all_have_it(), 30))
    for server in fleet.replicas:
        for held in server.held:
            torch.testing.assert_close(held, dict(weights.policy.model.state_dict()), rtol=0, atol=0)


def test_each_weight_is_gathered_and_broadcast_once_for_all_servers(monkeypatch):
    sent = []
    broadcast = GlooGroup.broadcast
    monkeypatch.setattr(
        GlooGroup, "broadcast", lambda group, tensors: (sent.extend(tensors), broadcast(group, tensors))
    )
    with three_servers(monkeypatch) as (loop, fleet, weights):
        update(loop, fleet, weights, 1)
    names = weights.policy.model.state_dict()
    assert weights.gathers == dict.fromkeys(names, 2)  # versions 0 and 1
    assert len(sent) == 2 * len(names)


@pytest.mark.parametrize(("route", "restarts"), [("/pause", 1), ("/start_weight_update", 1), ("/update_weights", 3)])
def test_a_lost_server_hangs_nobody_and_its_replacement_joins(monkeypatch, route, restarts):
    """Only one that dies inside a broadcast takes the others with it."""
    with three_servers(monkeypatch) as (loop, fleet, weights):
        fleet.replicas[1].dies_at = route
        update(loop, fleet, weights, 1)
        update(loop, fleet, weights, 2)
        assert fleet.take_metrics()["vllm/restarts"] == restarts


def test_a_weight_that_is_left_out_is_named_and_no_server_goes_on(monkeypatch):
    pieces = Export.pieces
    with three_servers(monkeypatch) as (loop, fleet, _):
        monkeypatch.setattr(Export, "pieces", lambda export: iter(list(pieces(export))[:-1]))
        with pytest.raises(RunError, match=r"lm_head\.weight is missing"):
            loop.run(fleet.update(1))
        assert not any(server.is_open for server in fleet.replicas)


def test_the_delivery_is_closed_once_the_servers_have_ended(monkeypatch):
    closed = []
    monkeypatch.setattr(NcclDelivery, "close", lambda delivery: closed.append(list(fleet.replicas)))
    with three_servers(monkeypatch) as (_, fleet, _):
        assert not closed
    assert closed == [[]]
