"""Plays one episode of an agent through the real endpoint, over an engine that says what it is told to."""

import asyncio
from contextlib import closing
from itertools import cycle

import numpy as np

from grpo.data.config import DataConfig
from grpo.data.encoders import TextEncoder
from grpo.envs.config import EpisodesConfig
from grpo.records import Task
from grpo.rollout.agents.endpoint.agent import EndpointAgent
from grpo.rollout.agents.endpoint.programs import Program
from grpo.rollout.agents.interface import AgentContext, Attempt
from grpo.rollout.engines.interface import NOTHING, Generation, SamplingParams
from tests.rollout.agents.test_tools import FORMS, STOPS, tool_tokenizer

QUESTION = [{"role": "user", "content": "Q"}]
TOKENIZER = tool_tokenizer(FORMS["between tags"])
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}]


class SayingEngine:
    """Writes these replies in turn, each as text or as ids, as far as a request's limits let it."""

    def __init__(self, *replies, tokenizer=TOKENIZER):
        self.requests = []
        self.tokenizer = tokenizer
        self._replies = cycle(replies or ["So.<end>"])

    async def before_reply(self, number):
        """For a test that holds a reply back."""

    async def generate(self, request):
        self.requests.append(request)
        reply = next(self._replies)
        await self.before_reply(len(self.requests))
        ids = self.tokenizer.encode(reply, add_special_tokens=False) if isinstance(reply, str) else reply
        sampling = request.sampling
        for length in range(1, len(ids) + 1):
            stops = ids[length - 1] in sampling.stop_token_ids
            stops |= any(stop in self.tokenizer.decode(ids[:length]) for stop in sampling.stop_strings)
            if stops or length == sampling.max_tokens:
                break
        logprobs = np.full(length, -len(self.requests), np.float32)
        return Generation(
            np.array(ids[:length], np.int32), logprobs, np.zeros(length, np.int32), "stop" if stops else "length"
        )

    @property
    def contexts(self):
        return [self.tokenizer.decode(request.prompt_ids) for request in self.requests]


def play_all(
    function, engine, count, stop_ids=STOPS, max_tokens=1000, max_context=4000, needs_number=False, **episodes
):
    """The results of `count` episodes at once. Each row's `number` says which it is."""
    context = AgentContext(engine.tokenizer, stop_ids, engine_is_local=False, processes=None)
    encoder = TextEncoder(engine.tokenizer)
    agent = EndpointAgent(
        context, EpisodesConfig(**episodes), Program(function), encoder, DataConfig(), max_context, needs_number
    )
    sampling = SamplingParams(max_tokens, temperature=0.7, stop_token_ids=frozenset(stop_ids))

    async def run():
        tasks = [Task(number, QUESTION, np.arange(3, dtype=np.int32), {"number": number}) for number in range(count)]
        attempts = [Attempt(engine, task, sampling, task.prompt_id, 0, 0, NOTHING, lambda _: None) for task in tasks]
        return await asyncio.gather(*map(agent.run, attempts))

    with closing(agent):
        return asyncio.run(run())


def play(function, engine=None, **settings):
    """The trajectory of an episode that must not fail, so an agent may hold a test's assertions."""
    (result,) = play_all(function, engine or SayingEngine(), 1, **settings)
    assert not result.failure, result.failure.cause
    return result.trajectory


def failure_of(function, engine=None, **settings):
    (result,) = play_all(function, engine or SayingEngine(), 1, **settings)
    assert result.trajectory.extras == {"env_reward": None, "end": "crash"}
    return result.failure.cause


def trained(trajectory, tokenizer=TOKENIZER):
    """Each sequence as text, with brackets around what has a loss."""
    texts = []
    for sequence in trajectory.sequences:
        edges = np.flatnonzero(np.diff(sequence.loss_mask)) + 1
        spans = zip(np.split(sequence.ids, edges), np.split(sequence.loss_mask, edges), strict=True)
        pieces = [f"[{tokenizer.decode(ids)}]" if mask.any() else tokenizer.decode(ids) for ids, mask in spans]
        texts.append(tokenizer.decode(sequence.prompt_ids) + "".join(pieces))
    return texts


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def ask(client, messages, **options):
    return client.chat.completions.create(model="any", messages=messages, **options).choices[0].message
