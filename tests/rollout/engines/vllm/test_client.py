"""The client, against a server whose replies are broken."""

import asyncio
import gzip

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
