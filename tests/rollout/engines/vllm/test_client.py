"""The client, against a server whose replies are broken."""

import asyncio
import base64
import gzip
import io
from contextlib import aclosing

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from grpo.rollout.config import VllmConfig
from grpo.rollout.engines.interface import Request, SamplingParams
from grpo.rollout.engines.replica import Lost
from grpo.rollout.engines.vllm.client import Client


async def endless(request):
    response = web.StreamResponse()
    await response.prepare(request)
    while True:
        await response.write(b" " * 65536)


async def packed(_):
    return web.Response(body=gzip.compress(b" " * 1_000_000), headers={"Content-Encoding": "gzip"})


async def page(_):
    return web.Response(text="<html>")


def sample(client):
    return client.sample(Request(np.arange(3), SamplingParams(max_tokens=7), seed=0), "label", 0)


@pytest.mark.parametrize(
    ("handler", "call", "message"),
    [
        (endless, sample, "limit of 110,000 bytes"),
        (packed, sample, "limit of 110,000 bytes"),
        (endless, Client.token_counters, "limit of 16,000,000 bytes"),
        (page, sample, "cannot be read"),
    ],
)
def test_a_reply_that_is_too_long_or_unreadable_loses_the_server(handler, call, message):
    async def ask():
        async with RawTestServer(handler) as server:
            client = Client(VllmConfig(), f"http://127.0.0.1:{server.port}")
            try:
                await call(client)
            finally:
                await client.aclose()

    with pytest.raises(Lost, match=message):
        asyncio.run(ask())


def routed(experts):
    """A handler whose two new tokens come with these routed experts, encoded as vLLM's `numpy2base64` does."""
    file = io.BytesIO()
    np.save(file, np.asarray(experts, np.uint8))
    choice = {
        "token_ids": [7, 8],
        "logprobs": {"content": [{"logprob": -1.0}] * 2},
        "finish_reason": "stop",
        "weight_versions": [{"version": "label"}],
        "routed_experts": base64.b64encode(file.getvalue()).decode(),
    }

    async def handler(request):
        handler.parameters = (await request.json())["sampling_params"]
        return web.json_response({"choices": [choice]})

    return handler


def routing_from(handler, **fields):
    """For a prompt of 3 tokens, and a model whose first layer of three is dense."""

    async def ask():
        request = Request(np.arange(3), SamplingParams(max_tokens=7), seed=0, **fields)
        async with (
            RawTestServer(handler) as server,
            aclosing(Client(VllmConfig(), f"http://127.0.0.1:{server.port}")) as client,
        ):
            client.expert_layers = (1, 2)
            return (await client.sample(request, "label", 0)).routing

    return asyncio.run(ask())


def test_routing_has_a_row_for_each_token_read_and_no_dense_layers():
    token = [[0, 0], [200, 1], [2, 3]]
    routing = routing_from(routed([token] * 4))
    assert routing.dtype == np.int16
    assert routing.tolist() == [token[1:]] * 4

    going_on = routed([token] * 2)
    assert routing_from(going_on, generated=(5, 6)).tolist() == [[[-1, -1]] * 2] * 4 + [token[1:]] * 2
    assert going_on.parameters["routed_experts_prompt_start"] == 4

    next_turn = routed([token] * 3)
    assert routing_from(next_turn, routed_tokens=1).tolist() == [[[-1, -1]] * 2] + [token[1:]] * 3
    assert next_turn.parameters["routed_experts_prompt_start"] == 1

    with pytest.raises(Lost, match=r"shape \(3, 3, 2\), for 4 tokens"):
        routing_from(routed([token] * 3))
