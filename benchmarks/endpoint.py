"""What the endpoint adds to an agent's call with 256 episodes in flight, beside a server that only waits and answers.

The engine stands for a GPU: it waits 1 to 2 s for a reply of 30 tokens. A call's delay is its time at the client, less
that wait. The agents share the endpoint's process, as they do in a run, so the client's own work is in both delays.
"""

import argparse
import asyncio
import json
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from functools import partial
from typing import Any

import aiohttp
import numpy as np
from aiohttp import web
from openai import AsyncOpenAI, DefaultAsyncHttpxClient
from transformers import AutoTokenizer

from benchmarks.workloads import MODEL
from grpo.data.config import DataConfig
from grpo.data.encoders import TextEncoder
from grpo.envs.config import EpisodesConfig
from grpo.records import Task
from grpo.rollout.agents.endpoint.agent import EndpointAgent
from grpo.rollout.agents.endpoint.programs import Program
from grpo.rollout.agents.interface import AgentContext, Attempt
from grpo.rollout.engines.interface import NOTHING, Generation, Request, SamplingParams
from grpo.runtime.event_loop import on_users_loop

EPISODES = 256
TURNS = 10
WORDS = ["door", "key", "north", "open", "the", "lamp", "table", "under", "take", "look", "red", "box"]

Ask = Callable[[list[dict[str, str]]], Awaitable[str]]


def words(count: int) -> str:
    """Text of about a token for each word."""
    return " ".join(random.choices(WORDS, k=count))


async def wait_and_reply() -> str:
    """A reply that starts with how long it was to take, in milliseconds."""
    milliseconds = random.randrange(1000, 2000)
    await asyncio.sleep(milliseconds / 1000)
    return f"{milliseconds} {words(25)}"


class WaitingEngine:
    """An `Engine` that takes no processor time."""

    def __init__(self, tokenizer: Any) -> None:
        self._end = tokenizer.eos_token_id
        self._ids = {word: tokenizer.encode(f" {word}") for word in WORDS}
        self._ids |= {str(number): tokenizer.encode(str(number)) for number in range(1000, 2000)}

    async def generate(self, request: Request) -> Generation:
        ids = [*(token for word in (await wait_and_reply()).split() for token in self._ids[word]), self._end]
        return Generation(np.array(ids, np.int32), np.zeros(len(ids), np.float32), np.zeros(len(ids), np.int32), "stop")


@asynccontextmanager
async def official_client(base_url: str, api_key: str) -> AsyncIterator[Ask]:
    async def ask(messages: Any) -> str:
        completion = await client.chat.completions.create(model="policy", messages=messages)
        return completion.choices[0].message.content or ""

    # Without `verify`, making each client would read the machine's certificates, and stall the others' calls.
    async with AsyncOpenAI(
        base_url=base_url, api_key=api_key, http_client=DefaultAsyncHttpxClient(verify=False)
    ) as client:
        yield ask


@asynccontextmanager
async def light_client(base_url: str, api_key: str) -> AsyncIterator[Ask]:
    async def ask(messages: Any) -> str:
        async with session.post(f"{base_url}/chat/completions", json={"messages": messages}) as response:
            return (await response.json())["choices"][0]["message"]["content"]

    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {api_key}"}) as session:
        yield ask


async def play(client: Any, delays: list[float], base_url: str, api_key: str) -> None:
    """Ten turns after a prompt of 200 tokens, with 50 replied to each. Episodes start over 1.5 s, as in a long run."""
    messages = [{"role": "system", "content": words(150)}, {"role": "user", "content": words(50)}]
    async with client(base_url, api_key) as ask:
        await asyncio.sleep(1 + 1.5 * random.random())
        for _ in range(TURNS):
            began = time.perf_counter()
            reply = await ask(messages)
            delays.append(1000 * (time.perf_counter() - began) - int(reply.split()[0]))
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": words(50)}]


async def through_endpoint(program: Callable[..., Any], tokenizer: Any) -> None:
    stop_ids = frozenset([tokenizer.eos_token_id])
    context = AgentContext(tokenizer, stop_ids, engine_is_local=False, processes=None)
    config = EpisodesConfig(max_turns=TURNS, pool_size=EPISODES)
    engine: Any = WaitingEngine(tokenizer)
    task = Task(0, "", np.zeros(1, np.int32), {})
    sampling = SamplingParams(1000, stop_token_ids=stop_ids)
    attempts = [Attempt(engine, task, sampling, seed, 0, 0, NOTHING, lambda _: None) for seed in range(EPISODES)]
    with closing(EndpointAgent(context, config, Program(program), TextEncoder(tokenizer), DataConfig(), 8192)) as agent:
        results = await asyncio.gather(*map(agent.run, attempts))
    for result in results:
        if result.failure or len(result.trajectory.sequences) > 1:
            raise SystemExit(f"An episode failed or branched: {result.failure}")


async def through_bare_server(program: Callable[..., Any]) -> None:
    async def complete(request: web.Request) -> web.Response:
        await request.read()
        return web.json_response({"choices": [{"message": {"role": "assistant", "content": await wait_and_reply()}}]})

    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
    base_url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    await asyncio.gather(*(on_users_loop(program(base_url=base_url, api_key="none")) for _ in range(EPISODES)))
    await runner.cleanup()


def measure(serve: Callable[..., Any], client: Any) -> dict[str, float]:
    """In milliseconds. `cpu` is the whole process's, for each call."""
    delays: list[float] = []
    began = time.process_time()
    asyncio.run(serve(partial(play, client, delays)))
    cpu = 1000 * (time.process_time() - began) / len(delays)
    figures = {"mean": np.mean(delays), "median": np.median(delays), "p99": np.percentile(delays, 99), "cpu": cpu}
    return {name: round(float(value), 2) for name, value in figures.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    tokenizer = AutoTokenizer.from_pretrained(parser.parse_args().model)
    random.seed(0)
    for client in (light_client, official_client):
        bare = measure(through_bare_server, client)
        ours = measure(partial(through_endpoint, tokenizer=tokenizer), client)
        added = {name: round(ours[name] - bare[name], 2) for name in ours}
        print(json.dumps({"client": client.__name__, "bare": bare, "endpoint": ours, "added": added}))
