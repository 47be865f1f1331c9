"""The local engine's queue of requests in one process, which it advances a step at a time within a memory budget."""

import gc
from collections import deque
from typing import Any, Protocol

import numpy as np
import torch

from grpo.models.hardware import working_memory
from grpo.models.kernels import Kernels
from grpo.models.memory import is_out_of_memory
from grpo.models.policy import Policy
from grpo.rollout.engines.interface import Generation, Request
from grpo.rollout.engines.local.checks import decoding_kernels
from grpo.rollout.engines.local.plain import PlainDecoder
from grpo.rollout.engines.local.plain_batch import Batching
from grpo.rollout.engines.local.plain_check import choose_batching
from grpo.rollout.engines.local.request_state import RequestState, requeue
from grpo.rollout.engines.local.shared import SharedPrefixDecoder
from grpo.runtime.console import warn
from grpo.runtime.errors import RunError, UserError, brief

_CPU_MEMORY = 2**31


class Decoder(Protocol):
    """Writes tokens for a queue of requests: `SharedPrefixDecoder` on the fast path, and else `PlainDecoder`."""

    memory: int  # its budget, in bytes
    tokens_computed: int

    @property
    def running(self) -> list[RequestState]:
        """The requests that it has taken from the queue."""

    @property
    def bytes_needed(self) -> int:
        """The least memory that would allow its present batch."""

    def step(self) -> None:
        """Takes requests from the queue and extends them."""


class Decoding:
    """The requests in flight in this process, each known by the number that the engine gave it.

    Its decoder, with the caches and a snapshot of the weights, lasts until `forget`. A step that runs out of memory
    loses nothing: the budget is lowered, and the requests go on in smaller batches.
    """

    def __init__(self, policy: Policy, tokenizer: Any, memory: int | None = None) -> None:
        self.policy = policy
        self.kernels: Kernels | None = None  # checked at the first request
        self.batching: Batching | None = None  # the same, on the plain path
        self.tokens_computed = 0
        self.is_interrupted = False  # set from another thread, to end a long step early
        self._tokenizer = tokenizer
        self._memory = memory
        self._states: dict[int, RequestState] = {}
        self._waiting: deque[RequestState] = deque()
        self._decoder: Decoder | None = None
        self._has_just_failed = False

    def __len__(self) -> int:
        return len(self._states)

    @property
    def tokens_in_flight(self) -> int:
        return sum(len(state.ids) for state in list(self._states.values()))  # a copy, for callers on other threads

    def advance(self, arrived: dict[int, Request], version: int) -> dict[int, Generation]:
        """Queues the requests that have arrived, and takes one step. Returns those that are finished."""
        for request in arrived.values():
            self._check_length(request)
        new = {number: RequestState(request, self._tokenizer.decode) for number, request in arrived.items()}
        self._states |= new
        self._waiting.extend(state for state in new.values() if not state.finish_reason)
        if not all(state.finish_reason for state in self._states.values()):
            self._step_within_memory()
        finished = [number for number, state in self._states.items() if state.finish_reason]
        return self._take(finished, version)

    def stop(self, version: int) -> dict[int, Generation]:
        """Ends every request, and returns each as far as it got."""
        self.forget()
        self._waiting.clear()
        return self._take(list(self._states), version)

    def forget(self) -> None:
        """Frees all that was computed from the present weights. A request in flight goes on from its ids."""
        if self._decoder:
            requeue(self._decoder.running, self._waiting)
        self._decoder = None

    def _check_length(self, request: Request) -> None:
        """Refuses a request that is too long for the fast path, which was chosen for the prompts known at the start."""
        switch = self.policy.rope_switch
        length = len(request.prompt_ids) + request.sampling.max_tokens
        if self.policy.fast and switch and length > switch:
            raise UserError(
                f"A prompt and its response can take {length} tokens, and this model's position encoding (LongRoPE) "
                f"changes past {switch}. Give such prompts when the trainer is made, or set data.max_prompt_length."
            )

    def _step_within_memory(self) -> None:
        try:
            return self._step()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            cause = brief(error)
        # Outside the handler, whose traceback holds the failed step's tensors.
        self._lower_memory(cause)
        self.forget()
        gc.collect()
        torch.cuda.empty_cache()

    def _step(self) -> None:
        self._decoder = self._decoder or self._new_decoder()
        before = self._decoder.tokens_computed
        self._decoder.step()
        self.tokens_computed += self._decoder.tokens_computed - before
        self._has_just_failed = False

    def _budget(self) -> int:
        return self._memory or working_memory(self.policy.device, on_cpu=_CPU_MEMORY)

    def _new_decoder(self) -> Decoder:
        if not self.policy.fast:
            self.batching = self.batching or choose_batching(self.policy, self._waiting)
            return PlainDecoder(self.policy, self.batching, self._waiting, self._budget(), lambda: self.is_interrupted)
        self.kernels = self.kernels or decoding_kernels(self.policy, self._budget())
        return SharedPrefixDecoder(self.policy, self.kernels, self._waiting, self._budget())

    def _lower_memory(self, cause: str) -> None:
        """Halves the budget. If the step after that fails too, lowers it to half of what the batch needed."""
        decoder = self._decoder
        failed = decoder.memory if decoder else self._budget()
        if self._has_just_failed and decoder and decoder.running:
            failed = min(failed, decoder.bytes_needed)
        if self._has_just_failed and (not decoder or len(decoder.running) <= 1):
            raise RunError(
                "Generation ran out of memory with one response in its batch. To fit, train an adapter (lora.rank), "
                f"or lower rollout.max_completion_length or data.max_prompt_length. {cause}"
            )
        self._has_just_failed = True
        self._memory = max(1, failed // 2)
        warn(
            "Generation ran out of memory, and goes on from where it was in smaller batches. "
            f"From now on rollout.memory_gb is {self._memory / 2**30:.3g}."
        )

    def _take(self, numbers: list[int], version: int) -> dict[int, Generation]:
        """Removes these requests, and returns what each has written."""
        generations = {}
        for number in numbers:
            state = self._states.pop(number)
            generations[number] = Generation(
                ids=np.array(state.ids, np.int32),
                logprobs=np.array(state.logprobs, np.float32),
                versions=np.full(len(state.ids), version, np.int32),
                finish_reason=state.finish_reason or "abort",
            )
        return generations
