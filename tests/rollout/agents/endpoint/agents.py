"""Three agents as people write them. Each knows nothing of training but where it gets its client."""

import asyncio
import json

from agents import Agent, OpenAIChatCompletionsModel, RunConfig, Runner, function_tool
from openai import AsyncOpenAI, OpenAI

ADD = {
    "name": "add",
    "description": "Adds.",
    "parameters": {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}},
}


def _score(text):
    return sum(text.encode()) % 11


def tool_loop(prompt, base_url, api_key, model):
    """Streams each reply, answers its calls, and asks a second question."""
    client = OpenAI(base_url=base_url, api_key=api_key)
    messages = []
    for question in (prompt, "Sure?"):
        messages.append({"role": "user", "content": question})
        while messages[-1]["role"] != "assistant":
            text = ""
            calls = {}
            tools = [{"type": "function", "function": ADD}]
            for chunk in client.chat.completions.create(model=model, messages=messages, tools=tools, stream=True):
                delta = chunk.choices[0].delta
                text += delta.content or ""
                for piece in delta.tool_calls or []:
                    function = {"name": piece.function.name, "arguments": ""}
                    call = calls.setdefault(piece.index, {"id": piece.id, "type": "function", "function": function})
                    call["function"]["arguments"] += piece.function.arguments
            messages.append({"role": "assistant", "content": text, "tool_calls": list(calls.values()) or None})
            for call in calls.values():
                total = sum(json.loads(call["function"]["arguments"]).values())
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": str(total)})
    return _score(str([message["content"] for message in messages]))


@function_tool
def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


async def on_agents_sdk(prompt, base_url, api_key, model):
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        agent = Agent("adder", instructions="Add.", tools=[add], model=OpenAIChatCompletionsModel(model, client))
        config = RunConfig(tracing_disabled=True)
        first = await Runner.run(agent, prompt, run_config=config)
        more = [*first.to_input_list(), {"role": "user", "content": "Sure?"}]
        second = Runner.run_streamed(agent, more, run_config=config)
        async for _ in second.stream_events():
            pass
    return _score(first.final_output + second.final_output)


async def forks_and_summarises(prompt, base_url, api_key, model):
    client = AsyncOpenAI(base_url=base_url, api_key=api_key)

    async def ask(messages, question):
        messages = [*messages, {"role": "user", "content": question}]
        completion = await client.chat.completions.create(model=model, messages=messages)
        return [*messages, {"role": "assistant", "content": completion.choices[0].message.content}]

    trunk = await ask([], prompt)
    forks = await asyncio.gather(ask(trunk, "One way?"), ask(trunk, "Another?"))
    without_thought = [one | {"content": one["content"].rpartition("</think>")[2]} for one in forks[1]]
    summary = await ask(without_thought, "Sum up.")
    fresh = await ask([{"role": "system", "content": summary[-1]["content"]}], "Go on.")
    final = await ask(fresh, "So?")
    return _score(forks[0][-1]["content"] + final[-1]["content"])


def chats(prompt, base_url, api_key, model, answer):
    """Three short turns, for any model."""
    client = OpenAI(base_url=base_url, api_key=api_key)
    messages = [{"role": "user", "content": prompt}]
    for _ in range(3):
        reply = client.chat.completions.create(model=model, messages=messages, max_tokens=5).choices[0].message
        messages += [reply, {"role": "user", "content": f"{answer} {_score(reply.content)}"}]
    return _score(reply.content)
