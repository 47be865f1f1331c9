"""The calls of one episode, as a tree: which stored ids a new call goes on from, and what there is to train on.

Two invariants hold, whatever the agent does with its messages:

1. A reply is trained on after exactly the ids that it was sampled after, since each `Call` keeps its whole context.
2. It is trained on once, since each call is in one sequence. In any other, its ids are part of the prompt.

So matching messages decides only what the policy reads, and how much is shared. A miss cannot corrupt the gradient.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from grpo.records import Ids, Image, Message, Routing, TokenSequence
from grpo.rollout.agents.endpoint.messages import ChatMessage
from grpo.rollout.engines.interface import Generation


@dataclass(frozen=True, eq=False)
class Context:
    """What the policy reads for one call."""

    ids: Ids
    images: tuple[Image, ...]
    parent: "Call | None" = None  # the call whose stored ids it begins with
    shared: int = 0  # how many of that call's ids, its reply's included

    @property
    def routed_tokens(self) -> int:
        """How many of its first tokens earlier calls have the routing of. Nothing has read a reply's last token."""
        if self.parent is None or self.parent.reply.routing is None:
            return 0
        return min(self.shared, self.parent.length - 1)


@dataclass(frozen=True, eq=False)
class Call:
    """A call whose reply reached the agent."""

    context: Context
    reply: Generation  # its routing starts after the context's `routed_tokens`
    message: ChatMessage  # the reply, as the agent got it
    message_ids: list[int] | None  # the reply's, less a stop string. None if they hold more that the agent did not get

    @property
    def length(self) -> int:
        return len(self.context.ids) + len(self.reply.ids)


@dataclass(eq=False)
class _Node:
    """A message, after those on the path to it."""

    following: dict[Hashable, "_Node"] = field(default_factory=dict)  # by their keys
    calls: list[Call] = field(default_factory=list)  # in which the policy wrote it here


class History:
    """An episode's calls. `prompt` is the first one's messages, and `messages` all that followed."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.prompt: list[Message] = []
        self.messages: list[Message] = []
        self._roots: dict[str, _Node] = {}  # by setting, since other tools change a context from its start
        self._keys_seen: set[Hashable] = set()
        self._continued: set[Call] = set()
        self._latest: _Node | None = None  # the last message of the last call

    def find_parent(self, setting: str, messages: Sequence[ChatMessage]) -> tuple[Call | None, int]:
        """The call whose messages and reply begin `messages` for longest, and how many of them it accounts for."""
        calls: list[Call] = []
        matched = 0
        node = self._roots.get(setting)
        for count, message in enumerate(messages, 1):
            node = node and node.following.get(message.key)
            if node is None:
                break
            if node.calls:
                calls = node.calls
                matched = count
        if not calls:
            return None, 0
        parent = max(calls, key=lambda call: self._likeness(call, messages[matched - 1]))
        self._continued.add(parent)
        return parent, matched

    def add(self, setting: str, messages: Sequence[ChatMessage], call: Call) -> None:
        """Stores a call that was made with these messages. Its reply has the routing of its whole context."""
        if call.reply.routing is not None:  # or memory would grow with the square of the turns
            own_rows = call.reply.routing[call.context.routed_tokens :].copy()
            call = replace(call, reply=replace(call.reply, routing=own_rows))
        node = self._roots.setdefault(setting, _Node())
        known = 0
        for message in messages:
            known += message.key in node.following
            node = node.following.setdefault(message.key, _Node())
        if call.message_ids is not None:
            node.following.setdefault(call.message.key, _Node()).calls.append(call)
        if not self.calls:
            self.prompt = [message.as_message() for message in messages]
        elif node is not self._latest:  # or it is a sibling of the last call
            self.messages += [message.as_message() for message in self._news(messages, known)]
        self._latest = node
        self._keys_seen.update(message.key for message in messages[known:])
        self.messages.append(call.message.as_message())
        self.calls.append(call)

    def sequences(self) -> tuple[TokenSequence, ...]:
        """One for each branch. The first call to go on from the whole of another is in the same sequence."""
        chains: list[list[Call]] = []
        ending_in: dict[Call | None, list[Call]] = {}
        for call in self.calls:
            if not len(call.reply.ids):
                continue
            parent = call.context.parent
            if parent and parent in ending_in and call.context.shared == parent.length:
                chain = ending_in.pop(parent)
            else:
                chain = []
                chains.append(chain)
            chain.append(call)
            ending_in[call] = chain
        return tuple(map(_sequence, chains))

    def _likeness(self, call: Call, returned: ChatMessage) -> tuple[bool, ...]:
        """Ranks siblings whose replies say the same, and may hold different thoughts, as the source of a message."""
        has_its_ids = [one.id for one in call.message.calls] == [one.id for one in returned.calls]
        return has_its_ids, call.message.text == returned.text, call not in self._continued

    def _news(self, messages: Sequence[ChatMessage], known: int) -> list[ChatMessage]:
        """What a call says for the first time, and what it asks. Its first `known` messages began an earlier call.

        A history that was edited repeats old messages, and has turns of the assistant's that the policy never wrote.
        """
        last = len(messages) - 1
        asked_from = max((place + 1 for place, one in enumerate(messages) if one.role == "assistant"), default=last)
        start = min(known, last)
        return [
            message
            for place, message in enumerate(messages[start:], start)
            if message.role != "assistant" and (place >= asked_from or message.key not in self._keys_seen)
        ]


def _sequence(chain: Sequence[Call]) -> TokenSequence:
    """The sequence of calls that each go on from the one before."""
    first = chain[0]
    last = chain[-1]
    start = len(first.context.ids)
    ids = np.concatenate([last.context.ids[start:], last.reply.ids])
    logprobs = np.zeros(len(ids), np.float32)
    versions = np.zeros(len(ids), np.int32)
    loss_mask = np.zeros(len(ids), np.bool_)
    for call in chain:
        written = slice(len(call.context.ids) - start, call.length - start)
        logprobs[written] = call.reply.logprobs
        versions[written] = call.reply.versions
        loss_mask[written] = True
    return TokenSequence(
        prompt_ids=first.context.ids,
        ids=ids,
        logprobs=logprobs,
        versions=np.maximum.accumulate(versions),  # what nothing sampled takes the version before it
        loss_mask=loss_mask,
        images=last.context.images,
        routing=_routing(last),
    )


def _routing(call: Call) -> Routing | None:
    """The routing of a call's whole context and reply, from its own rows and its ancestors'."""
    pieces = []
    end = call.length - 1
    holder: Call | None = call
    while holder and holder.reply.routing is not None and end:
        start = holder.context.routed_tokens
        pieces.append(holder.reply.routing[: end - start])
        end = start
        holder = holder.context.parent
    return np.concatenate(pieces[::-1]) if pieces else None
