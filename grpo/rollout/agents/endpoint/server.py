"""The HTTP server of a worker's episodes. It listens on loopback, and gives each episode a path and a key."""

import asyncio
import secrets
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import NamedTuple

from aiohttp import web
from xxhash import xxh3_128_hexdigest

from grpo.rollout.agents.endpoint.episode import Delivery, Episode
from grpo.rollout.agents.endpoint.requests import read_request
from grpo.rollout.agents.endpoint.responses import MODEL, ApiError, Completion, model_card
from grpo.runtime.processes import allow_more_sockets
from grpo.runtime.proxies import keep_from_proxies

MAX_REQUEST_BYTES = 64 * 2**20

_HOST = "127.0.0.1"
_BACKLOG = 4096
_BASE = "/episodes/{number}/v1"
_EPISODE = web.RequestKey("episode", Episode)

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class Access(NamedTuple):
    """What an episode's client needs."""

    base_url: str
    api_key: str


class EndpointServer:
    """Serves episodes on the event loop that runs them, from the first until that loop ends or `close` is called."""

    def __init__(self) -> None:
        allow_more_sockets()
        keep_from_proxies(_HOST)
        self._socket = socket.create_server((_HOST, 0), backlog=_BACKLOG)
        self._origin = f"http://{_HOST}:{self._socket.getsockname()[1]}"
        self._numbers = count()
        self._episodes: dict[str, tuple[str, Episode]] = {}  # by number, each with its key
        self._serving: asyncio.Task[None] | None = None

    @contextmanager
    def opened(self, episode: Episode) -> Iterator[Access]:
        """Inside, the episode's calls are answered."""
        self._serving = self._serving or asyncio.create_task(self._serve())
        number = str(next(self._numbers))
        key = f"sk-{secrets.token_hex(24)}"
        self._episodes[number] = (key, episode)
        try:
            yield Access(self._origin + _BASE.format(number=number), key)
        finally:
            del self._episodes[number]
            episode.end()

    def close(self) -> None:
        """May be called from any thread."""
        if self._serving and not self._serving.done():
            self._serving.get_loop().call_soon_threadsafe(self._serving.cancel)
        else:
            self._socket.close()

    async def _serve(self) -> None:
        app = web.Application(client_max_size=MAX_REQUEST_BYTES, middlewares=[self._guard])
        app.router.add_post(f"{_BASE}/chat/completions", self._complete)
        app.router.add_get(f"{_BASE}/models", _list_models)
        app.router.add_get(f"{_BASE}/models/{{name:.+}}", _show_model)
        app.router.add_route("*", f"{_BASE}/{{rest:.*}}", _refuse_path)
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.SockSite(runner, self._socket, backlog=_BACKLOG).start()
            await asyncio.Event().wait()
        finally:
            await runner.cleanup()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Checks the key before the body is read, and gives every refusal the shape of OpenAI's errors."""
        try:
            request[_EPISODE] = self._episode_of(request)
            return await handler(request)
        except ApiError as error:
            if _EPISODE in request:
                request[_EPISODE].note_refusal(error)
            # The code is the reason too, since a plain HTTP client's exception has no more than that.
            return web.json_response(error.body, status=error.status, reason=error.code)

    def _episode_of(self, request: web.Request) -> Episode:
        if "number" not in request.match_info:
            raise ApiError("There is nothing here. Use the episode's base_url as it is.", "not_found", status=404)
        if request.match_info["number"] not in self._episodes:
            raise ApiError("This episode has ended, and its key with it.", "invalid_api_key", status=401)
        key, episode = self._episodes[request.match_info["number"]]
        given = request.headers.get("Authorization", "").partition(" ")[2]
        if not secrets.compare_digest(given.encode(errors="replace"), key.encode()):
            raise ApiError("That is not this episode's api_key.", "invalid_api_key", status=401)
        return episode

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        body = await _read_body(request)
        episode = self._episode_of(request)  # again, since it may have ended meanwhile
        chat = read_request(body)
        completion = Completion(chat.model)
        is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"  # as OpenAI's clients mark one
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})

        async def accept() -> None:
            if chat.is_streamed:
                await stream.prepare(request)
                await stream.write(completion.opening())

        try:
            reply = await episode.answer(chat, Delivery(xxh3_128_hexdigest(body), is_retry), accept)
        except ApiError:
            raise
        except ConnectionResetError:  # the client left as its stream began
            return stream
        except Exception as error:  # the engine's or ours, which must end the run and not pass for the agent's
            if not episode.broken.done():
                episode.broken.set_exception(error)
            raise asyncio.CancelledError from None  # closes the connection
        if not chat.is_streamed:
            return web.json_response(completion.whole(reply))
        with suppress(ConnectionResetError):
            await stream.write_eof(completion.rest(reply, chat.streams_usage))
        return stream


async def _read_body(request: web.Request) -> bytes:
    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise ApiError(f"A request may have {MAX_REQUEST_BYTES:,} bytes.", "request_too_large", status=413) from None


async def _list_models(_: web.Request) -> web.StreamResponse:
    return web.json_response({"object": "list", "data": [model_card(MODEL)]})


async def _show_model(request: web.Request) -> web.StreamResponse:
    """Any name is the policy's, here as in a call."""
    return web.json_response(model_card(request.match_info["name"]))


async def _refuse_path(request: web.Request) -> web.StreamResponse:
    raise ApiError(
        f"{request.method} /{request.match_info['rest']:.60} is not served. Use POST /chat/completions: "
        "in the Agents SDK, through OpenAIChatCompletionsModel.",
        "not_found",
        status=404,
    )
