"""What an agent passes between a task, its requests and its sequence: images and routing."""

import asyncio
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import AsyncMock

import numpy as np

from grpo.envs.config import EpisodesConfig
from grpo.records import Image, Task
from grpo.rollout.agents.choice import plan_agent
from grpo.rollout.agents.interface import AgentContext
from grpo.rollout.agents.single_turn import SingleTurnAgent
from grpo.rollout.engines.interface import Generation, SamplingParams
from grpo.rollout.worker import RolloutWorker
from grpo.runtime.event_loop import BackgroundLoop
from tests.envs.toys import Chatter
from tests.rollout.agents.test_tools import FORMS, tool_tokenizer
from tests.tiny import EOS, make_tokenizer

QUESTION = [{"role": "user", "content": "Why?"}]


def attempt(agent, task, finish_reasons):
    """The sequence and the requests. Each call samples two tokens, and routes all that it reads to its own number."""
    requests = []

    async def generate(request):
        read = len(request.prompt_ids) + len(request.generated) + 1
        routing = np.full((read, 1, 1), len(requests), np.int16)
        requests.append(request)
        two = np.ones(2, np.int32)
        return Generation(70 * two, two.astype(np.float32), two, finish_reasons[len(requests) - 1], routing)

    with closing(agent):
        worker = RolloutWorker(SimpleNamespace(generate=generate), agent)
        (trajectory,) = asyncio.run(worker.run(task, SamplingParams(200), seeds=[0]))
    return trajectory.sequences[0], requests


def test_a_response_that_is_aborted_keeps_its_images_and_each_tokens_first_routing():
    task = Task(0, "", np.arange(3, dtype=np.int32), {}, images=(Image(b"file", np.array([1])),))
    sequence, requests = attempt(SingleTurnAgent(make_tokenizer()), task, ["abort", "stop"])
    assert [request.images for request in requests] == [task.images] * 2
    sample = sequence.to_sample()
    assert sample.images == task.images
    assert sample.routing.ravel().tolist() == [0, 0, 0, 0, 1, 1]


def test_in_an_episode_a_reply_has_the_routing_of_the_turn_that_read_it():
    tokenizer = make_tokenizer()
    context = AgentContext(tokenizer, stop_ids={EOS}, engine_is_local=False, processes=0)
    agent = plan_agent(EpisodesConfig(max_turns=2), Chatter).agent_factory()(context)
    ids = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True).input_ids
    sequence, requests = attempt(agent, Task(0, QUESTION, np.array(ids, np.int32), {}), ["stop", "stop"])
    first_turn = len(sequence.prompt_ids) + 1
    assert sequence.routing.ravel().tolist() == [0] * first_turn + [1] * (len(sequence.ids) - 2)
    assert [request.routed_tokens for request in requests] == [0, first_turn]


def look() -> str:
    """Looks."""
    return "A cat."


def test_each_turn_with_a_tool_has_the_prompts_images():
    tokenizer = tool_tokenizer(FORMS["between tags"])
    call = '<call>\n{"name": "look", "arguments": {}}\n</call>'
    ids = np.array(tokenizer.encode(call, add_special_tokens=False), np.int32)
    engine = AsyncMock()
    engine.generate.return_value = Generation(ids, ids, ids, "stop")
    task = Task(0, QUESTION, np.arange(3, dtype=np.int32), {}, images=(Image(b"file", np.array([1])),))
    context = AgentContext(tokenizer, stop_ids={EOS}, engine_is_local=False, processes=0)
    agent = plan_agent(EpisodesConfig(max_turns=2), tools=[look]).agent_factory()(context)
    with closing(agent), BackgroundLoop() as loop:
        (trajectory,) = loop.run(RolloutWorker(engine, agent).run(task, SamplingParams(500), seeds=[0]))
    assert trajectory.messages[1]["content"] == "A cat."
    assert [call.args[0].images for call in engine.generate.call_args_list] == [task.images] * 2
    assert trajectory.sequences[0].images == task.images
