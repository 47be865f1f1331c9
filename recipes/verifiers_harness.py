"""A verifiers harness that chats and calls the task's tools, in this process.

It does the work of verifiers' `null` harness, which downloads its packages and starts a Python for every turn.
"""

import json
from contextlib import AsyncExitStack

import verifiers.v1 as vf
from openai import APIStatusError, AsyncOpenAI, omit
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.utils.compaction import bound_tool_message, is_context_overflow
from verifiers.v1.harnesses.utils.mcp import call_mcp, connect_mcp

__all__ = ["ChatHarness"]  # where verifiers looks for a plugin


class ChatHarness(vf.Harness[vf.HarnessConfig]):
    APPENDS_SYSTEM_PROMPT = True
    SUPPORTS_MCP = True
    SUPPORTS_RESUME = True
    EXECUTES_CODE = False
    NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data) -> vf.ProgramResult:
        """Goes on until a reply calls no tool, or the episode reaches a limit."""
        opening = [vf.SystemMessage(content=data.system_prompt)] if data.system_prompt else []
        opening += [vf.UserMessage(content=data.prompt)] if isinstance(data.prompt, str) else data.prompt
        messages = [message_to_wire(message) for message in opening]
        specs = {name: {"url": url, "timeout": self.config.tool_timeout} for name, url in mcp_urls.items()}
        async with AsyncOpenAI(base_url=endpoint, api_key=secret, timeout=None) as client, AsyncExitStack() as stack:
            tools, dispatch, servers = await connect_mcp({"mcpServers": specs}, stack)
            while True:
                try:
                    reply = await client.chat.completions.create(
                        model=ctx.model, messages=messages, tools=tools or omit
                    )
                except APIStatusError as error:
                    if "episode_limit" in str(error) or is_context_overflow(error):
                        break  # and the task scores what has happened so far
                    raise vf.HarnessError(str(error)) from error
                message = reply.choices[0].message
                if not message.tool_calls:
                    break
                messages.append(message.model_dump(exclude_none=True))
                for call in message.tool_calls:
                    result = {"role": "tool", "tool_call_id": call.id, "name": call.function.name}
                    result["content"] = await run_tool(call.function, dispatch, servers)
                    messages.append(bound_tool_message(result))
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")


async def run_tool(function, dispatch: dict, servers: dict) -> str | list[dict]:
    """The tool's result. A bad call is the policy's mistake, so it gets a reply and the episode goes on."""
    if function.name not in dispatch:
        return f"error: unknown tool {function.name!r}"
    try:
        arguments = json.loads(function.arguments or "{}")
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        return "error: the arguments must be a JSON object"
    return await call_mcp(servers, dispatch, function.name, arguments)
