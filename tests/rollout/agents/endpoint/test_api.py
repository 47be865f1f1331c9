"""The endpoint as OpenAI's own client sees it."""

import json
import os
import socket
from urllib.parse import urlsplit

import httpx
import openai
import psutil
import pytest
from openai import OpenAI
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.rollout.agents.endpoint.serving import (
    QUESTION,
    TOOLS,
    SayingEngine,
    ask,
    assistant,
    play,
    play_all,
    trained,
    user,
)
from tests.tiny import make_tokenizer

TWO_CALLS = 'So<call>{"name": "add", "arguments": {"a": 1}}</call><call>{"name": "add"}</call><end>'


def with_client(test, engine=None, **settings):
    """Runs `test(client)` as an episode's agent, and then makes a call that must be answered."""

    def agent(base_url, api_key):
        client = OpenAI(base_url=base_url, api_key=api_key)
        test(client)
        ask(client, QUESTION)

    return play(agent, engine, **settings)


def post(client, path="chat/completions", **options):
    return httpx.post(f"{client.base_url}{path}", headers={"Authorization": f"Bearer {client.api_key}"}, **options)


def test_a_completion_has_the_clients_own_types_and_counts_its_tokens():
    def test(client):
        body = {"model": "gpt-5", "messages": QUESTION, "tools": TOOLS, "user": "me", "n": 1, "logprobs": None}
        completion = ChatCompletion.model_validate(post(client, json=body).json())
        (choice,) = completion.choices
        assert (completion.model, choice.finish_reason, choice.message.content) == ("gpt-5", "tool_calls", "So")
        assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == [{"a": 1}, {}]
        assert completion.usage.prompt_tokens == 1 + len("tools:add") + 1 + len("user:Q") + 1 + len("assistant:")
        assert completion.usage.completion_tokens == len(TWO_CALLS) - len("<end>") + 1
        assert [model.id for model in client.models.list()] == ["policy"]
        assert client.models.retrieve("policy").id == "policy"

    with_client(test, SayingEngine(TWO_CALLS))


def test_a_stream_gives_the_same_message_and_keeps_the_control_tokens_to_train_on():
    def agent(prompt, base_url, api_key):
        client = OpenAI(base_url=base_url, api_key=api_key)
        options = {"model": "any", "messages": prompt, "tools": TOOLS, "stream_options": {"include_usage": True}}
        with client.chat.completions.stream(**options) as stream:
            final = stream.get_final_completion()
        message = final.choices[0].message
        assert (message.content, len(message.tool_calls), final.choices[0].finish_reason) == ("So", 2, "tool_calls")
        assert final.usage.completion_tokens == len(TWO_CALLS) - len("<end>") + 2
        prompt += [message, *({"role": "tool", "tool_call_id": call.id, "content": "1"} for call in message.tool_calls)]
        *events, done = post(
            client, json=options | {"stream": True, "messages": [*QUESTION, message.model_dump(), *prompt[2:]]}
        ).text.split("\n\n")[:-1]
        chunks = [ChatCompletionChunk.model_validate_json(event.removeprefix("data: ")) for event in events]
        assert (done, chunks[1].choices[0].delta.content, chunks[-1].choices) == ("data: [DONE]", "Done", [])

    (text,) = trained(play(agent, SayingEngine(f"<pad>{TWO_CALLS}", "Done</s>")))
    assert text.endswith(f"assistant:[<pad>{TWO_CALLS}]tool:1<end>tool:1<end>assistant:[Done</s>]")


@pytest.mark.parametrize(
    ("reply", "options", "content", "calls", "reason"),
    [
        ("abcdef<end>", {"max_tokens": 2}, "ab", 0, "length"),
        ("abcdef<end>", {"max_completion_tokens": 3}, "abc", 0, "length"),
        ("abcdef<end>", {"max_tokens": 10**9}, "abcdef", 0, "stop"),
        ("abcdef<end>", {"stop": ["", "ef", "cd"]}, "ab", 0, "stop"),
        ("abcdef<end>", {"stop": "a"}, "", 0, "stop"),
        ("aé€b<end>", {"stop": "€"}, "aé", 0, "stop"),
        (TWO_CALLS, {"tools": TOOLS, "parallel_tool_calls": False}, "So", 1, "tool_calls"),
        (TWO_CALLS, {"tools": TOOLS, "tool_choice": "none"}, TWO_CALLS.removesuffix("<end>"), 0, "stop"),
        ("<call>{oops</call><end>", {"tools": TOOLS}, "<call>{oops</call>", 0, "stop"),
    ],
)
def test_a_calls_own_settings_are_honoured(reply, options, content, calls, reason):
    def test(client):
        (choice,) = client.chat.completions.create(model="any", messages=QUESTION, **options).choices
        assert (choice.message.content, len(choice.message.tool_calls or []), choice.finish_reason) == (
            content,
            calls,
            reason,
        )

    with_client(test, SayingEngine(reply))


def test_the_runs_distribution_holds_and_that_is_said_once(capsys):
    def agent(prompt, base_url, api_key):
        client = OpenAI(base_url=base_url, api_key=api_key)
        ask(client, prompt, temperature=0.7, top_p=1, presence_penalty=0)
        ask(client, prompt, temperature=0, seed=0)

    engine = SayingEngine()
    play_all(agent, engine, 3)
    assert {(request.sampling.temperature, request.sampling.top_p) for request in engine.requests} == {(0.7, 1)}
    assert len({request.seed for request in engine.requests}) == 6
    said = capsys.readouterr().out
    assert (said.count("own temperature"), said.count("own seed"), said.count("asks for")) == (1, 1, 2)


def image(url):
    return user([{"type": "image_url", "image_url": {"url": url}}])


def called(arguments):
    return assistant(None) | {"tool_calls": [{"id": "a", "function": {"name": "add", "arguments": arguments}}]}


REFUSED = [
    ({"n": 2}, "a call for each reply"),
    ({"guided_choice": ["a"]}, "guided_choice"),
    ({"logprobs": True}, "logprobs"),
    ({"tools": TOOLS, "tool_choice": "required"}, "tool_choice"),
    ({"response_format": {"type": "json_object"}}, "ask for the format in the prompt"),
    ({"tools": [{"type": "web_search"}]}, "tools.0"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"stop": ["x"] * 17}, "stop"),
    ({"stop": "x" * 257}, "stop"),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "not a template's variable"),
    ({"messages": []}, "messages"),
    ({"messages": QUESTION * 10_001}, "10000"),
    ({"messages": [{"role": "robot", "content": "Q"}]}, "messages.0.role"),
    ({"messages": [user(None)]}, "no content"),
    ({"messages": [user([{"type": "input_audio"}])]}, "input_audio"),
    ({"messages": [{"role": "tool", "tool_call_id": "a", "content": "1"}]}, "no earlier call"),
    ({"messages": [*QUESTION, called("{oops")]}, "JSON object"),
    ({"messages": [*QUESTION, called("[" * 100_000)]}, "JSON object"),
    ({"messages": [image("http://127.0.0.1:1/cat.png")]}, "nothing is fetched"),
    ({"messages": [image("cat.png")]}, "nothing is fetched"),
    ({"messages": [image("data:image/png;base64,AAAA")]}, "cannot see images: it is a text model"),
    ({"messages": [user("x" * 5000)]}, "maximum context length is 4000"),
    ({"messages": [user("x" * 20_000_000)]}, "maximum context length is 4000"),
]


def test_what_cannot_be_served_gets_an_error_in_openais_shape_and_the_episode_goes_on(capsys):
    def test(client):
        for fields, cause in REFUSED:
            response = post(client, json={"messages": QUESTION} | fields)
            error = response.json()["error"]
            assert (response.status_code, error.keys()) == (400, {"message", "type", "param", "code"})
            assert cause in error["message"]
        for body in (b"", b"{oops", b"[]", b"\xff\xfe", b"[" * 100_000):
            assert post(client, content=body).json()["error"]["message"].startswith("The body")
        assert post(client, content=b" " * (64 * 2**20 + 1)).json()["error"]["code"] == "request_too_large"
        with pytest.raises(openai.NotFoundError, match="OpenAIChatCompletionsModel"):
            client.responses.create(model="any", input="Q")

    trajectory = with_client(test)
    assert (len(trajectory.messages), trajectory.extras["end"]) == (1, "done")
    assert "A call of the agent's was refused. n = 2" in capsys.readouterr().out


def test_what_the_template_has_no_place_for_is_refused():
    tokenizer = make_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template.replace("in messages", "in messages if turn.role != 'system'")

    def test(client):
        with pytest.raises(openai.BadRequestError, match="no place for tools"):
            ask(client, QUESTION, tools=TOOLS)
        with pytest.raises(openai.BadRequestError, match="leaves out the message whose role is"):
            ask(client, [{"role": "system", "content": "Be brief."}, *QUESTION])

    with_client(test, SayingEngine(tokenizer=tokenizer))


def test_a_wrong_key_anothers_key_and_a_key_after_its_episode_are_refused():
    clients = []

    def agent(prompt, base_url, api_key):
        client = OpenAI(base_url=base_url, api_key=api_key)
        wrong = [client.with_options(api_key="sk-wrong")]
        wrong += [client.with_options(api_key=earlier.api_key) for earlier in clients] + clients
        for other in wrong:
            with pytest.raises(openai.AuthenticationError):
                ask(other, prompt)
            with pytest.raises(openai.AuthenticationError):
                other.models.list()
        assert httpx.post(f"{base_url}/chat/completions", json={"messages": prompt}).status_code == 401
        ask(client, prompt)
        clients.append(client)

    engine = SayingEngine()
    assert [result.failure for result in play_all(agent, engine, 2, pool_size=1)] == [None, None]
    assert len(engine.requests) == 2
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", clients[0].base_url.port))


def test_it_listens_on_loopback_and_no_call_goes_through_a_proxy(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        proxy.setblocking(False)
        monkeypatch.setattr(
            os, "environ", {"HTTP_PROXY": f"http://127.0.0.1:{proxy.getsockname()[1]}", "NO_PROXY": "a.test"}
        )

        def test(client):
            port = urlsplit(str(client.base_url)).port
            listening = [one.laddr for one in psutil.Process().net_connections() if one.status == "LISTEN"]
            assert [address.ip for address in listening if address.port == port] == ["127.0.0.1"]
            ask(client.with_options(timeout=5, max_retries=0), QUESTION)

        with_client(test)
        assert os.environ["NO_PROXY"] == "a.test,127.0.0.1"
        with pytest.raises(BlockingIOError):
            proxy.accept()
