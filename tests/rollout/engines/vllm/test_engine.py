"""The engine, attached to one real server, against plain transformers."""

import asyncio
import copy
import json
import math
from dataclasses import replace

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM

from grpo.models.config import LoadingConfig
from grpo.models.export import Export
from grpo.models.inspection import inspect_model
from grpo.models.loading import load_model
from grpo.rollout.config import VllmConfig
from grpo.rollout.engines.interface import Request
from grpo.rollout.engines.vllm.client import Client
from grpo.rollout.engines.vllm.delivery import FileDelivery
from grpo.rollout.engines.vllm.server import Server
from grpo.runtime.errors import RunError
from tests import tiny
from tests.runs import wait_for
from tests.servers import (
    CONTEXT,
    SAMPLING,
    GlooGroup,
    assert_updates_arrive,
    gap,
    generate_all,
    long_requests,
    make_plan,
    running,
    server_processes,
)

TOKENIZER = tiny.make_tokenizer()
ENDLESS = replace(SAMPLING, max_tokens=CONTEXT - 300)


@pytest.fixture
def model(served_model):
    return AutoModelForCausalLM.from_pretrained(served_model)


@pytest.fixture
def attach(served_model, server, model, tmp_path):
    def attach(shares_gpu=False, delivery="files", **vllm):
        plan = make_plan(served_model, vllm={"urls": [server], **vllm})
        return running(replace(plan, shares_gpu=shares_gpu, delivery=delivery), model, tmp_path)

    return attach


async def ask(url, route, **body):
    """As somebody else who reaches the server."""
    other = Client(VllmConfig(), url)
    try:
        return await (other.post(route, **body) if body else other.get(route))
    finally:
        await other.aclose()


def wait_for_tokens(loop, url):
    def written():
        lines = loop.run(ask(url, "/metrics")).splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith("vllm:generation_tokens_total"))

    before = written()
    wait_for(lambda: written() > before + 20)


@pytest.mark.parametrize("delivery", ["files", "memory", "nccl"])
def test_after_a_large_update_it_samples_the_new_weights_and_not_the_old(attach, model, server, monkeypatch, delivery):
    """vLLM's own NCCL engine receives the broadcast, over gloo."""
    assert model.lm_head.weight is model.model.embed_tokens.weight
    if delivery == "nccl":
        monkeypatch.setattr("grpo.rollout.engines.vllm.nccl.NcclGroup", GlooGroup)
        asyncio.run(ask(server, "/collective_rpc", method="use_gloo"))
    requests = long_requests()
    with attach(delivery=delivery) as (loop, engine):
        assert gap(model, requests, loop.run(generate_all(engine, requests))) < 1e-4
        old = copy.deepcopy(model)
        tiny.shake(model, 0.1)
        loop.run(engine.update(7))
        results = loop.run(generate_all(engine, requests))
    assert gap(model, requests, results) < 1e-4
    assert gap(old, requests, results) > 0.5
    assert [result.versions.tolist() for result in results] == [[7] * 12] * 4
    assert len({tuple(result.ids) for result in results}) == 4


def test_a_response_in_flight_comes_back_and_goes_on_under_the_new_weights(attach, model, server):
    requests, old = long_requests(ENDLESS), copy.deepcopy(model)
    with attach() as (loop, engine):
        under_way = loop.start(generate_all(engine, requests))
        wait_for_tokens(loop, server)
        tiny.shake(model, 0.1)
        loop.run(engine.update(1))
        starts = under_way.result(60)
        assert all(start.finish_reason == "abort" and set(start.versions) == {0} for start in starts)
        assert gap(old, requests, starts) < 1e-4
        continued = [
            replace(one, generated=tuple(start.ids.tolist()), sampling=replace(SAMPLING, max_tokens=len(start.ids) + 5))
            for one, start in zip(requests, starts, strict=True)
        ]
        rests = loop.run(generate_all(engine, continued))
    assert [(rest.versions.tolist(), rest.finish_reason) for rest in rests] == [([1] * 5, "length")] * 4
    assert gap(model, continued, rests) < 1e-4


def test_the_rest_of_a_response_has_random_numbers_of_its_own(attach):
    """So hot that the random numbers alone choose the token. Used again, they would repeat the first one."""
    first = [Request(np.array([1], np.int32), replace(SAMPLING, max_tokens=1, temperature=2.0), n) for n in range(40)]
    with attach() as (loop, engine):
        results = loop.run(generate_all(engine, first))
        again = loop.run(generate_all(engine, first))
        # The same context as before, but reached by an interrupted response.
        empty, longer = np.empty(0, np.int32), replace(first[0].sampling, max_tokens=2)
        rests = loop.run(generate_all(engine, [Request(empty, longer, one.seed, (1,)) for one in first]))
    assert [one.ids[0] for one in results] == [one.ids[0] for one in again]
    assert sum(one.ids[0] == rest.ids[0] for one, rest in zip(results, rests, strict=True)) < 10


def test_stopping(attach):
    (request,) = long_requests(replace(SAMPLING, temperature=0), 1, 1)
    with attach() as (loop, engine):

        def generate(generated=(), **sampling):
            result = loop.run(
                engine.generate(
                    replace(request, sampling=replace(request.sampling, **sampling), generated=tuple(generated))
                )
            )
            return result.ids.tolist(), result.finish_reason

        free, _ = generate(max_tokens=200)
        is_letter = [TOKENIZER.decode(token).isascii() for token in free]
        pair = next(place for place in range(1, 199) if is_letter[place] and is_letter[place + 1])
        text = {"stop_strings": (TOKENIZER.decode(free[pair : pair + 2]),), "max_tokens": 200}
        assert generate(**text) == (free[: pair + 2], "stop")
        assert generate(free[: pair + 1], **text) == (free[pair + 1 : pair + 2], "stop")  # begun before an interrupt
        last = next(place for place in range(1, 200) if free[place] not in free[:place])
        assert generate(max_tokens=last + 1, stop_token_ids=frozenset([free[last]])) == (free[: last + 1], "stop")
        assert generate(free[:12]) == ([], "length")
        with pytest.raises(RunError, match="cut a response short"):
            loop.run(engine.generate(replace(request, prompt_ids=np.ones(CONTEXT - 3, np.int32))))


def test_only_our_stop_tokens_stop(attach, model):
    model.model.norm.weight.data.zero_()  # every token is as likely as any other
    requests = long_requests(replace(SAMPLING, max_tokens=120), 1, 16)
    with attach() as (loop, engine):
        results = loop.run(generate_all(engine, requests))
    assert any(tiny.EOS in result.ids for result in results)
    assert {len(result.ids) for result in results} == {120}


def without(name):
    return lambda tensors, path: safetensors.torch.save_file({k: v for k, v in tensors.items() if k != name}, path)


def test_a_tensor_left_out_of_the_files_is_named(attach, monkeypatch):
    monkeypatch.setattr("grpo.models.weights.save_file", without("model.layers.1.self_attn.k_proj.weight"))
    with pytest.raises(RunError, match=r"layers\.1\.self_attn\.k_proj\.weight is missing"), attach():
        pass


@pytest.mark.parametrize("skipped", ["lm_head.weight", "model.layers.0.mlp.down_proj.weight"])
def test_a_tensor_that_the_server_does_not_get_fails_the_probe(attach, model, monkeypatch, skipped):
    send = FileDelivery.send

    async def lossy(self, server, label):
        for path in (self._folder / label).iterdir():
            without(skipped)(safetensors.torch.load(path.read_bytes()), path)
        await send(self, server, label)

    with attach() as (loop, engine):
        monkeypatch.setattr(FileDelivery, "send", lossy)
        tiny.shake(model, 0.01)
        with pytest.raises(RunError, match="is not running version 1 of the weights"):
            loop.run(engine.update(1))


def test_a_stale_prefix_cache_fails_the_probe(attach, model, monkeypatch):
    post = Server.post
    with attach() as (loop, engine):
        monkeypatch.setattr(
            Server, "post", lambda self, route, **body: post(self, route.replace("=true", "=false"), **body)
        )
        tiny.shake(model, 0.01)
        with pytest.raises(RunError, match="is not running version 1 of the weights"):
            loop.run(engine.update(1))


@pytest.mark.parametrize("noisy_responses", [1, math.inf])
def test_a_probe_that_fails_by_noise_is_repeated_on_more_tokens(attach, monkeypatch, noisy_responses):
    """The noise is four times what a CPU may have in fp32. It passes in one response, and not in all."""
    generate = Server.generate
    seeds = []

    async def noisy(self, request):
        seeds.append(request.seed)
        noise = 2e-3 if len(seeds) <= noisy_responses else 0
        result = await generate(self, request)
        return replace(result, logprobs=result.logprobs + noise)

    with attach() as (loop, engine):
        monkeypatch.setattr(Server, "generate", noisy)
        if noisy_responses == 1:
            loop.run(engine.update(1))
            assert engine.take_metrics()["sampling/probe_gap"] == pytest.approx(2e-3 / 16, rel=0.1)
            loop.run(engine.update(2))  # which passes at once
            assert seeds == [*range(16), 0]
        else:
            with pytest.raises(RunError, match=r"by 0\.002 over 128 tokens"):
                loop.run(engine.update(1))


def test_a_delivery_through_memory_that_the_server_fails_is_made_again(attach, model, monkeypatch):
    """It is sent a tensor that it has no place for, between two pieces."""
    pieces = Export.pieces
    faults = [{"model.no_such.weight": torch.zeros(3)}]

    def with_a_fault(export):
        first, *rest = pieces(export)
        return iter([first, *([faults.pop()] if faults else []), *rest])

    requests = long_requests()
    with attach(delivery="memory") as (loop, engine):
        monkeypatch.setattr(Export, "pieces", with_a_fault)
        tiny.shake(model, 0.1)
        loop.run(engine.update(1))
        assert gap(model, requests, loop.run(generate_all(engine, requests))) < 1e-4
        assert engine.take_metrics()["vllm/restarts"] == 1


@pytest.mark.parametrize("kind", ["qlora", "dora", "qdora", "new rows", "whole modules"])
def test_an_adapter_that_vllm_cannot_load_arrives_merged(served_model, server, tmp_path, kind):
    """On a server of the user's. test_managed.py has QLoRA's adapter over an exported base, and a larger vocabulary."""
    quantization = "nf4" if kind in ("qlora", "qdora") else "none"
    source = inspect_model(served_model, loading=LoadingConfig(quantization=quantization))
    settings = {
        "dora": {"use_dora": True},
        "qdora": {"use_dora": True},
        "new rows": {"trainable_token_indices": list(range(0, 200, 2))},
        "whole modules": {"modules_to_save": ["model.norm", "lm_head"], "ensure_weight_tying": True},
    }
    adapter = peft.LoraConfig(target_modules="all-linear", **settings.get(kind, {}))
    plan = make_plan(source, adapter, vllm={"urls": [server]})
    assert plan.merges_adapter
    assert_updates_arrive(replace(plan, delivery="memory"), load_model(source, adapter, "fp32"), tmp_path)


def test_weights_that_are_not_finite_are_named_as_the_cause(attach, model):
    with attach() as (loop, engine):
        model.model.norm.weight.data.fill_(math.nan)
        with pytest.raises(RunError, match="learner's weights are not finite"):
            loop.run(engine.update(1))


def test_a_server_whose_weights_somebody_changed_gets_ours_again(attach, model, server, served_model):
    tiny.shake(model, 0.1)
    requests = long_requests()
    with attach() as (loop, engine):
        loop.run(ask(server, "/collective_rpc", method="reload_weights", kwargs={"weights_path": served_model}))
        loop.run(ask(server, "/update_weight_version", new_version="theirs"))
        assert not any(len(result.ids) for result in loop.run(generate_all(engine, requests)))
        assert gap(model, requests, loop.run(generate_all(engine, requests))) < 1e-4
        assert engine.take_metrics()["vllm/restarts"] == 1


def test_a_hang_is_noticed_though_the_server_says_it_is_healthy(attach, server):
    (core,) = (one for one in server_processes(server) if "EngineCor" in one.name())
    with attach(timeout=10, max_restarts=0) as (loop, engine):
        core.suspend()
        try:
            assert loop.run(ask(server, "/health")) == ""
            assert loop.run(engine.generate(long_requests()[0])).finish_reason == "abort"
            with pytest.raises(RunError, match="wrote no token for 10 s"):
                loop.run(asyncio.wait_for(engine.generate(long_requests()[0]), 60))
        finally:
            core.resume()


def test_the_calls_that_share_a_gpu(attach, model, server):
    """A CPU server takes them and stops scheduling, but frees no memory."""
    requests = long_requests()
    with attach(shares_gpu=True, delivery="memory") as (loop, engine):
        loop.run(engine.release())
        assert json.loads(loop.run(ask(server, "/is_sleeping"))) == {"is_sleeping": True}
        waiting = loop.start(generate_all(engine, requests))
        tiny.shake(model, 0.1)
        loop.run(engine.update(1))
        assert gap(model, requests, waiting.result(60)) < 1e-4
        assert json.loads(loop.run(ask(server, "/is_sleeping"))) == {"is_sleeping": False}


def test_a_server_that_fails_a_delivery_gets_it_again(attach, model, monkeypatch):
    """It answers 500 and stays healthy, as after running out of memory."""
    post, faults = Server.post, ["no_such_method"]

    def failing_once(self, route, **body):
        return post(self, route, **body | ({"method": faults.pop()} if "method" in body and faults else {}))

    requests = long_requests()
    with attach() as (loop, engine):
        monkeypatch.setattr(Server, "post", failing_once)
        tiny.shake(model, 0.1)
        loop.run(engine.update(1))
        assert gap(model, requests, loop.run(generate_all(engine, requests))) < 1e-4
        assert engine.take_metrics()["vllm/restarts"] == 1


def test_a_replacement_that_is_lost_as_it_falls_asleep_does_not_hold_the_learner(attach, monkeypatch):
    start, releases = Server.start, []

    async def start_as_the_batch_completes(self):
        releases.append(asyncio.create_task(engine.release()))
        return await start(self)

    async def die(self):
        raise self.lose("it died")

    with attach(shares_gpu=True) as (loop, engine):
        monkeypatch.setattr(Server, "start", start_as_the_batch_completes)
        monkeypatch.setattr(Server, "sleep", die)
        loop.call(lambda: engine.replicas[0].lose("it died"))

        async def released():
            while not releases:
                await asyncio.sleep(0.02)
            await releases[0]

        loop.run(asyncio.wait_for(released(), 30))
        assert engine.take_metrics()["vllm/restarts"] == 2
