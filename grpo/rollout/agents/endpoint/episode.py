"""One episode of a user's agent: answers its calls within the limits, and keeps those whose replies reached it."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count

from xxhash import xxh3_128_hexdigest

from grpo.envs.config import EpisodesConfig
from grpo.rollout.agents.endpoint.chat import Chat
from grpo.rollout.agents.endpoint.history import Call, Context, History
from grpo.rollout.agents.endpoint.messages import ChatMessage
from grpo.rollout.agents.endpoint.requests import ChatRequest
from grpo.rollout.agents.endpoint.responses import AT_LIMIT, TOO_LONG, ApiError, Reply
from grpo.rollout.agents.interface import Attempt, generate_to_end
from grpo.rollout.agents.tool_calls import ToolCall
from grpo.rollout.engines.interface import Generation, Request
from grpo.runtime.seeds import derive_seed

MAX_LOST_REPLIES_IN_A_ROW = 64
_MAX_CHARACTERS_PER_TOKEN = 32  # on average. A longer text is refused before it is tokenized.


@dataclass(frozen=True)
class Delivery:
    """How a call came: what tells it from the episode's others, and whether its client says it has sent it before."""

    digest: str
    is_retry: bool


class Episode:
    """The endpoint's side of an episode. Its calls may overlap.

    The server cancels a call whose client has gone, and a call is stored in the step that ends its wait for the engine.
    So a reply is stored only if it is sent. If it is lost on the way, the client's retry gets the same reply.
    """

    def __init__(
        self, attempt: Attempt, chat: Chat, config: EpisodesConfig, max_context: int, warn_once: Callable[[str], None]
    ) -> None:
        self.history = History()
        self.last_refusal = ""
        self.broken: asyncio.Future[None] = asyncio.get_running_loop().create_future()  # by a fault of ours
        self._attempt = attempt
        self._chat = chat
        self._config = config
        self._max_context = max_context
        self._warn_once = warn_once
        self._limit_reached = ""  # turns, tokens or time, after which no call is taken
        self._is_context_full = False  # in its latest call, which a shorter one may follow
        self._began = time.monotonic()
        self._quiet_since = self._began
        self._tokens_left = attempt.sampling.max_tokens
        self._in_flight: set[asyncio.Task[object]] = set()
        self._call_numbers = count()  # for the ids of tool calls
        self._times_read: Counter[str] = Counter()  # by a context's digest
        self._sent: dict[str, Reply] = {}  # by a delivery's digest
        self._known_lost: Counter[str] = Counter()  # the same
        self._lost_in_a_row = 0

    @property
    def limit(self) -> str:
        """The limit that it stands at: turns, tokens or time. Empty if there is none."""
        return self._limit_reached or ("tokens" if self._is_context_full else "")

    async def answer(self, request: ChatRequest, delivery: Delivery, accept: Callable[[], Awaitable[None]]) -> Reply:
        """The reply to a call, which must be sent at once. `accept` is awaited when only sampling is left to do."""
        if delivery.is_retry and self._known_lost[delivery.digest]:
            self._known_lost[delivery.digest] -= 1
        elif delivery.is_retry and delivery.digest in self._sent:
            await accept()
            return self._sent[delivery.digest]

        self._check_limits()
        self._note_ignored(request)
        context = self._context(request)
        with self._waiting(delivery):
            await accept()
            generation = await generate_to_end(self._attempt.engine, self._engine_request(request, context))
        self._sent[delivery.digest] = self._store(request, context, generation)
        return self._sent[delivery.digest]

    def note_refusal(self, error: ApiError) -> None:
        """Tells the user of a call that cannot be served, since an agent may swallow the error."""
        self.last_refusal = str(error)
        if error.code not in (AT_LIMIT, TOO_LONG):
            self._warn_once(f"A call of the agent's was refused. {error}")

    async def quiet_for(self, seconds: float) -> None:
        """Returns once the agent has gone that long with no call being answered. One that is refused does not count."""
        while True:
            quiet = 0 if self._in_flight else time.monotonic() - self._quiet_since
            if quiet >= seconds:
                return
            await asyncio.sleep(seconds - quiet)

    def end(self) -> None:
        """Drops the calls that the agent did not wait for."""
        for task in self._in_flight:
            task.cancel()

    def _check_limits(self) -> None:
        config = self._config
        if len(self.history.calls) + len(self._in_flight) >= config.max_turns:
            raise self._at_limit("turns", f"episodes.max_turns = {config.max_turns} calls")
        if not self._tokens_left:
            max_tokens = self._attempt.sampling.max_tokens
            raise self._at_limit("tokens", f"rollout.max_completion_length = {max_tokens} tokens")
        if config.max_seconds and time.monotonic() - self._began > config.max_seconds:
            raise self._at_limit("time", f"episodes.max_seconds = {config.max_seconds:g}")
        if self._lost_in_a_row >= MAX_LOST_REPLIES_IN_A_ROW:
            raise ApiError(f"Its client gave up on {self._lost_in_a_row} calls in a row. Give it a longer timeout.")

    def _at_limit(self, limit: str, setting: str) -> ApiError:
        self._limit_reached = limit
        return ApiError(f"The episode has reached {setting}.", AT_LIMIT)

    def _note_ignored(self, request: ChatRequest) -> None:
        sampling = self._attempt.sampling
        runs = {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k}
        for name, value in request.sampling.items():
            if value != runs.get(name):
                holds = f"rollout.{name} holds" if name in runs else "that is ignored"
                self._warn_once(f"The agent asks for its own {name}, and {holds}, since the loss depends on it.")

    def _context(self, request: ChatRequest) -> Context:
        """An agent whose call is too long may shorten its history, and go on."""
        parent, matched = self.history.find_parent(request.setting, request.messages)
        new = request.messages[matched:]
        characters = len(request.setting) + sum(len(one.text) + len(str(one.calls or "")) for one in new)
        if characters <= _MAX_CHARACTERS_PER_TOKEN * self._max_context:
            context = self._chat.context(request, parent, matched)
            if len(context.ids) < self._max_context:
                self._is_context_full = False
                return context
        self._is_context_full = True
        raise ApiError(
            f"This model's maximum context length is {self._max_context} tokens (episodes.max_context_length), "
            "and the messages leave no room for a reply.",
            TOO_LONG,
            param="messages",
        )

    @contextmanager
    def _waiting(self, delivery: Delivery) -> Iterator[None]:
        task = asyncio.current_task()
        assert task
        self._in_flight.add(task)
        try:
            yield
            self._lost_in_a_row = 0
        except (asyncio.CancelledError, ConnectionError):
            self._known_lost[delivery.digest] += 1
            self._lost_in_a_row += 1
            raise
        finally:
            self._in_flight.remove(task)
            self._quiet_since = time.monotonic()

    def _engine_request(self, request: ChatRequest, context: Context) -> Request:
        """Its seed follows from its context, and not from the order in which overlapping calls arrive."""
        attempt = self._attempt
        digest = xxh3_128_hexdigest(context.ids.tobytes())
        self._times_read[digest] += 1
        limits = [request.max_tokens, self._config.max_turn_length, self._room(context)]
        sampling = replace(
            attempt.sampling,
            max_tokens=min(limit for limit in limits if limit is not None),
            stop_token_ids=attempt.sampling.stop_token_ids | self._chat.template(request).stop_ids,
            stop_strings=(*attempt.sampling.stop_strings, *request.stop_strings),
        )
        return Request(
            prompt_ids=context.ids,
            sampling=sampling,
            seed=derive_seed(attempt.seed, digest, self._times_read[digest]),
            group=attempt.group,
            conversation=attempt.seed,
            images=context.images,
            routed_tokens=context.routed_tokens,
        )

    def _room(self, context: Context) -> int:
        """The most tokens that the episode's limits leave for a reply."""
        return min(self._tokens_left, self._max_context - len(context.ids))

    def _store(self, request: ChatRequest, context: Context, generation: Generation) -> Reply:
        """Calls that overlap may each write all the tokens that were left, so the later ones are cut here."""
        room = self._room(context)
        if len(generation.ids) > room:
            generation = generation.cut(room, "length")
        is_cut_off = generation.finish_reason == "length"
        self._tokens_left -= len(generation.ids)
        if is_cut_off and not self._tokens_left:
            self._limit_reached = "tokens"
        elif is_cut_off and len(generation.ids) == room:
            self._is_context_full = True

        ids = self._chat.shown_ids(request, generation.ids.tolist())
        words, written_calls = self._chat.read(request, ids)
        takes_several = request.takes_several_calls and self._chat.template(request).takes_several_calls
        calls = written_calls if takes_several else written_calls[:1]
        message = ChatMessage("assistant", (words,), tuple(map(self._with_id, calls)))
        message_ids = ids if len(generation.ids) and calls == written_calls else None
        self.history.add(request.setting, request.messages, Call(context, generation, message, message_ids))
        return Reply(message, is_cut_off, prompt_tokens=len(context.ids), completion_tokens=len(generation.ids))

    def _with_id(self, call: ToolCall) -> ToolCall:
        """Nine letters and digits, as Mistral's template wants. Frameworks take a repeated id for a repeated call."""
        return call._replace(id=call.id or f"call{next(self._call_numbers):05d}")
