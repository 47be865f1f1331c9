"""An episode's limits and ends, lost replies, and agents that fail."""

import asyncio
import os
import signal
import sys
import threading
import time

import httpx
import numpy as np
import openai
import pytest
import torch
from openai import AsyncOpenAI, OpenAI

from grpo.runtime.errors import RunError
from tests.rollout.agents.endpoint.serving import SayingEngine, ask, failure_of, play, play_all, trained, user
from tests.rollout.agents.endpoint.test_history import NUMBERED, OPENING, chat
from tests.runs import is_alive


class StuckEngine(SayingEngine):
    """Never finishes its first `stuck` replies."""

    stuck = 1

    async def before_reply(self, number):
        if number <= self.stuck:
            await asyncio.Event().wait()


def one_call(prompt, base_url, api_key):
    ask(OpenAI(base_url=base_url, api_key=api_key), prompt)


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_the_client_gave_up_on_is_not_trained_on_and_takes_no_turn(stream):
    def agent(prompt, base_url, api_key):
        client = OpenAI(base_url=base_url, api_key=api_key, timeout=1)
        if stream:
            with client.chat.completions.create(model="any", messages=prompt, stream=True) as chunks:
                assert not next(chunks).choices[0].delta.content
            time.sleep(0.2)
        assert ask(client, prompt).content == "A2"

    assert trained(play(agent, StuckEngine(*NUMBERED), max_turns=1)) == [f"{OPENING}[A2<end>]"]


def test_a_reply_that_was_lost_on_its_way_is_sent_again_to_the_clients_retry():
    def agent(prompt, base_url, api_key):
        lost = []

        def lose_the_first(response):
            if not lost:
                lost.append(response.read())
                raise httpx.ReadError("the connection broke")

        http_client = httpx.Client(event_hooks={"response": [lose_the_first]})
        client = OpenAI(base_url=base_url, api_key=api_key, http_client=http_client)
        assert [ask(client, prompt).content for _ in range(2)] == ["A1", "A2"]
        assert lost

    assert trained(play(agent, SayingEngine(*NUMBERED))) == [f"{OPENING}[A1<end>]", f"{OPENING}[A2<end>]"]


def test_a_call_that_the_agent_did_not_wait_for_is_dropped():
    engine = StuckEngine(*NUMBERED)

    def agent(prompt, base_url, api_key):
        def unwanted():
            with pytest.raises(openai.APIConnectionError):
                ask(OpenAI(base_url=base_url, api_key=api_key, max_retries=0), [user("Other")])

        threading.Thread(target=unwanted).start()
        while not engine.requests:
            time.sleep(0.01)
        one_call(prompt, base_url, api_key)

    assert trained(play(agent, engine)) == [f"{OPENING}[A2<end>]"]


def test_a_client_that_gives_up_on_every_call_is_stopped():
    engine = StuckEngine()
    engine.stuck = 10**6

    def agent(prompt, base_url, api_key):
        client = OpenAI(base_url=base_url, api_key=api_key)
        while True:
            client.chat.completions.create(model="any", messages=prompt, stream=True).close()

    assert "gave up on 64 calls in a row" in failure_of(agent, engine, max_turns=100)


@pytest.mark.parametrize(
    ("settings", "end", "replies"),
    [
        ({"max_turns": 2}, "turns", ["So.", "So."]),
        ({"max_turns": 2, "max_turn_length": 1}, "turns", ["S", "S"]),
        ({"max_tokens": 6}, "tokens", ["So.", "So"]),
        ({"max_context": 45}, "tokens", ["So.", "So."]),
    ],
)
@pytest.mark.parametrize("catches", [True, False])
def test_an_episode_at_a_limit_is_cut_off_and_has_not_failed(settings, end, replies, catches):
    def agent(prompt, base_url, api_key):
        try:
            chat(100)(prompt, base_url, api_key)
        except openai.BadRequestError:
            if not catches:
                raise
            return -1

    trajectory = play(agent, **settings)
    assert [message["content"] for message in trajectory.messages[::2]] == replies
    assert trajectory.extras == {"env_reward": -1 if catches else None, "end": end}
    assert trajectory.finish_reason == "length"


def by_plain_http(prompt, base_url, api_key):
    while True:
        headers = {"Authorization": f"Bearer {api_key}"}
        httpx.post(f"{base_url}/chat/completions", json={"messages": prompt}, headers=headers).raise_for_status()


def wrapping(prompt, base_url, api_key):
    try:
        chat(100)(prompt, base_url, api_key)
    except openai.BadRequestError as error:
        raise ExceptionGroup("a framework's", [error]) from None


@pytest.mark.parametrize("agent", [chat(100), by_plain_http, wrapping])
def test_with_no_number_an_episode_at_a_limit_is_scored_only_if_the_rewards_need_none(agent):
    assert play(agent).extras == {"env_reward": None, "end": "turns"}
    (result,) = play_all(agent, SayingEngine(), 1, needs_number=True)
    assert result.trajectory.extras == {"env_reward": None, "end": "turns"}
    assert "episodes.max_turns = 8 calls. To give such an episode a reward, catch" in result.failure.cause


def test_a_fault_in_the_code_that_handles_a_limit_is_a_failure():
    def agent(prompt, base_url, api_key):
        try:
            chat(100)(prompt, base_url, api_key)
        except openai.BadRequestError:
            return {}["penalty"]

    assert "KeyError: 'penalty'" in failure_of(agent)


def test_a_refusal_that_is_raised_after_another_call_still_cuts_the_episode_off():
    def agent(prompt, base_url, api_key):
        client = OpenAI(base_url=base_url, api_key=api_key)
        try:
            ask(client, [user("x" * 100)])
        finally:
            ask(client, prompt)

    assert play(agent, max_context=100).extras["end"] == "tokens"


def test_no_call_starts_after_max_seconds_and_the_wait_for_the_engine_is_no_hang():
    class SlowEngine(SayingEngine):
        async def before_reply(self, number):
            await asyncio.sleep(2.5)

    trajectory = play(chat(100), SlowEngine(), max_seconds=2)
    assert (len(trajectory.messages), trajectory.extras["end"]) == (1, "time")


def test_an_agent_that_shortens_a_history_which_was_too_long_goes_on():
    def agent(prompt, base_url, api_key):
        client = OpenAI(base_url=base_url, api_key=api_key)
        with pytest.raises(openai.BadRequestError) as refused:
            ask(client, [user("x" * 100)])
        assert refused.value.code == "context_length_exceeded"
        ask(client, prompt)

    assert play(agent, max_context=100).extras["end"] == "done"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("settings", "tokens", "refused"), [({"max_turns": 2}, [4, 4], 2), ({"max_tokens": 6}, [4, 2], 0)]
)
def test_calls_that_overlap_share_the_limits(settings, tokens, refused, stream):
    class WaitingEngine(SayingEngine):
        async def before_reply(self, number):
            await asyncio.sleep(0.5)

    async def agent(prompt, base_url, api_key):
        async def call():
            reply = await client.chat.completions.create(model="", messages=prompt, stream=stream)
            return [chunk async for chunk in reply] if stream else reply

        client = AsyncOpenAI(base_url=base_url, api_key=api_key)
        results = await asyncio.gather(*(call() for _ in range(4)), return_exceptions=True)
        assert [type(result) for result in results if isinstance(result, Exception)] == [
            openai.BadRequestError
        ] * refused

    assert [len(sequence.ids) for sequence in play(agent, WaitingEngine(), **settings).sequences] == tokens


@pytest.mark.parametrize(
    ("returned", "reward"),
    [(2, 2), (True, 1), (np.float32(0.5), 0.5), (torch.tensor(3), 3), ("42", None), (np.ones(2), None), ({}, None)],
)
def test_only_a_number_that_it_returns_is_a_reward(returned, reward):
    def agent(prompt, base_url, api_key):
        one_call(prompt, base_url, api_key)
        return returned

    assert play(agent).extras == {"env_reward": reward, "end": "done"}
    (result,) = play_all(agent, SayingEngine(), 1, needs_number=True)
    assert (reward is None) == bool(result.failure and f"returned a {type(returned).__name__}" in result.failure.cause)


def cancel_itself():
    raise asyncio.CancelledError


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (lambda: {}["door"], "KeyError: 'door'"),
        (lambda: sys.exit(3), "SystemExit: 3"),
        (cancel_itself, "CancelledError"),
        (lambda: float("nan"), "it returned nan"),
    ],
)
def test_an_agent_that_raises_has_failed(ending, cause, is_async):
    def plain(prompt, base_url, api_key):
        one_call(prompt, base_url, api_key)
        return ending()

    async def coroutine(prompt, base_url, api_key):
        return plain(prompt, base_url, api_key)

    assert cause in failure_of(coroutine if is_async else plain)


def test_an_agent_that_hangs_has_failed_and_its_line_is_shown():
    released = threading.Event()

    def plain(base_url, api_key):
        released.wait()

    async def coroutine(base_url, api_key):
        try:
            await asyncio.sleep(1000)
        finally:
            released.set()

    assert "released.wait()" in failure_of(plain, timeout=0.3)
    cause = failure_of(coroutine, max_seconds=0.3)
    assert "no call for episodes.max_seconds = 0.3 s" in cause and "asyncio.sleep(1000)" in cause
    assert released.wait(30)


def test_an_agent_that_blocks_the_shared_loop_is_named_as_the_cause_in_every_episode():
    released = threading.Event()

    async def agent(base_url, api_key):
        released.wait(60)

    try:
        results = play_all(agent, SayingEngine(), 2, timeout=0.3)
    finally:
        released.set()
    assert all(
        "episodes.processes" in one.failure.cause and "released.wait(60)" in one.failure.cause for one in results
    )


def test_an_agent_that_goes_on_calling_past_a_limit_hangs():
    def agent(prompt, base_url, api_key):
        client = OpenAI(base_url=base_url, api_key=api_key)
        while True:
            try:
                ask(client, prompt)
            except openai.BadRequestError:
                continue

    assert "episodes.timeout = 2 s" in failure_of(agent, timeout=2)


def test_an_agent_with_no_answered_call_has_failed_whatever_it_returns():
    def swallowing(prompt, base_url, api_key):
        with pytest.raises(openai.BadRequestError):
            ask(OpenAI(base_url=base_url, api_key=api_key), prompt, n=2)
        return 0

    assert "made no call" in failure_of(lambda base_url, api_key: 1)
    assert "n = 2" in failure_of(swallowing)


def test_an_error_of_the_engines_ends_the_run_and_is_not_the_agents():
    class BrokenEngine(SayingEngine):
        async def before_reply(self, number):
            raise RunError("The server is gone.")

    with pytest.raises(RunError, match="The server is gone"):
        play(one_call, BrokenEngine())


def test_a_process_has_signals_is_used_again_and_is_killed_if_it_hangs_or_crashes():
    def agent(number, prompt, base_url, api_key):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        headers = {"Authorization": f"Bearer {api_key}"}
        httpx.post(
            f"{base_url}/chat/completions",
            json={"messages": [{"role": "user", "content": str(os.getpid())}]},
            headers=headers,
        )
        if number == 1:
            time.sleep(1000)
        if number == 2:
            os._exit(7)
        return number

    results = play_all(agent, SayingEngine(), 4, processes=True, pool_size=1, timeout=3)
    assert [result.trajectory.extras["env_reward"] for result in results] == [0, None, None, 3]
    assert "status 7" in results[2].failure.cause
    pids = [int(result.trajectory.prompt[0]["content"]) for result in results]
    assert pids[0] == pids[1] and len(set(pids)) == 3
    assert not any(map(is_alive, pids))
