"""Decoding on the plain path: one batch after another, through the model's own forward pass."""

from collections import deque
from collections.abc import Callable, Sequence

from grpo.models.policy import Policy
from grpo.rollout.engines.local.plain_batch import Batching, ImageInputs, PlainBatch, image_inputs, layout
from grpo.rollout.engines.local.request_state import RequestState, requeue
from grpo.rollout.engines.local.sampling import BYTES_PER_LOGIT
from grpo.runtime.phases import phase

_PREFILL_BYTES_PER_UNIT = 128  # an allowance for one layer's activations, for each token and hidden unit


class PlainDecoder:
    """The `Decoder` for any model. A batch is the first waiting request, and those nearest to it in length."""

    def __init__(
        self,
        policy: Policy,
        batching: Batching,
        waiting: deque[RequestState],
        memory: int,
        interrupted: Callable[[], bool],
    ) -> None:
        self._policy = policy
        self._batching = batching
        self._waiting = waiting
        self.memory = memory
        self._interrupted = interrupted
        self._cache_bytes_per_token = policy.cache_bytes_per_token
        self.running: list[RequestState] = []
        self.bytes_needed = 0
        self.tokens_computed = 0

    def step(self) -> None:
        """Runs one batch. A request that it leaves unfinished, as at LongRoPE's switch, is read again as a prompt."""
        inputs = self._take_batch()
        batch = PlainBatch(self._policy, self._batching, self.running)
        with phase("decode"):
            batch.run(inputs, self._interrupted)
        self.tokens_computed += batch.tokens_computed
        requeue(self.running, self._waiting)
        self.running = []

    def _take_batch(self) -> list[ImageInputs]:
        """Moves requests from the queue to `running`. Returns their image inputs."""
        first = self._waiting[0]
        batch = [first]
        inputs = [image_inputs(self._policy, first)]
        for request in self._candidates(first):
            if self._bytes([*batch, request]) > self.memory:
                break
            if not (self._batching.is_padded or _can_join_unpadded(batch, request)):
                continue
            own = image_inputs(self._policy, request)
            if layout(own, len(request.context)) == layout(inputs[0], len(first.context)):
                batch.append(request)
                inputs.append(own)
        for request in batch:
            self._waiting.remove(request)
        self.running = batch
        self.bytes_needed = self._bytes(batch)
        return inputs

    def _candidates(self, first: RequestState) -> list[RequestState]:
        """The other requests that sample as `first` does, on its side of LongRoPE's switch, the nearest first."""
        if self._batching.is_alone:
            return []
        switch = self._policy.rope_switch or 0

        def kind(request: RequestState) -> object:
            return request.distribution, len(request.context) <= switch, len(request.images)

        alike = [request for request in self._waiting if request is not first and kind(request) == kind(first)]
        return sorted(alike, key=lambda request: abs(len(request.context) - len(first.context)))

    def _bytes(self, batch: Sequence[RequestState]) -> int:
        """The memory of a batch. Every row is as long as the longest."""
        config = self._policy.text_config
        longest_context = max(len(request.context) for request in batch)
        longest_end = max(len(request.context) + request.tokens_left for request in batch)
        cache = longest_end * self._cache_bytes_per_token
        prefill = longest_context * getattr(config, "hidden_size", 0) * _PREFILL_BYTES_PER_UNIT
        return len(batch) * (cache + prefill + config.vocab_size * BYTES_PER_LOGIT)


def _can_join_unpadded(batch: Sequence[RequestState], request: RequestState) -> bool:
    """Whether it adds no more steps than its own batch would take, and prefill still reads past every image."""
    lengths = [len(one.context) for one in batch]
    length = len(request.context)
    added_steps = max(min(lengths) - length, length - max(lengths))
    last_image_place = max((one.images[-1].places[-1] for one in (*batch, request) if one.images), default=-1)
    return added_steps <= request.tokens_left and last_image_place + 1 < min(*lengths, length)
