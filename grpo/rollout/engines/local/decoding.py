"""The requests that the local engine has in flight in this process."""

import gc
from collections import deque
from collections.abc import Callable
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
from grpo.rollout.engines.local.sampling import Draft, requeue
from grpo.rollout.engines.local.shared import SharedPrefixDecoder
from grpo.runtime.console import warn
from grpo.runtime.errors import RunError, UserError, brief

_CPU_MEMORY = 2**31


class Decoder(Protocol):
    memory: int  # its budget
    tokens_computed: int

    @property
    def running(self) -> list[Draft]:
        """Those that it has taken from the queue."""

    @property
    def bytes_needed(self) -> int:
        """The least memory that would allow its present batch."""

    def step(self) -> None:
        """Takes drafts from the queue and extends them."""


class Decoding:
    """Requests go by number. A decoder, with its caches and its snapshot of the weights, lasts until `forget`."""

    def __init__(self, policy: Policy, tokenizer: Any, memory: int | None = None) -> None:
        self.policy = policy
        self.kernels: Kernels | None = None  # checked at the first request
        self.tokens_computed = 0
        self.is_interrupted = False  # set from another thread, to end a long step early
        self._tokenizer = tokenizer
        self._memory = memory
        self._drafts: dict[int, Draft] = {}
        self._waiting: deque[Draft] = deque()
        self._decoder: Decoder | None = None
        self._has_just_failed = False

    def __len__(self) -> int:
        return len(self._drafts)

    @property
    def tokens_in_flight(self) -> int:
        return sum(len(draft.ids) for draft in list(self._drafts.values()))

    def advance(self, arrived: dict[int, Request], version: int) -> dict[int, Generation]:
        """Takes one step, and returns what it finished."""
        for request in arrived.values():
            self._check_length(request)
        drafts = {number: Draft(request, self._tokenizer.decode) for number, request in arrived.items()}
        self._drafts |= drafts
        self._waiting.extend(draft for draft in drafts.values() if not draft.finish_reason)
        if not all(draft.finish_reason for draft in self._drafts.values()):
            self._step_within_memory()
        return self._take(lambda draft: bool(draft.finish_reason), version)

    def stop(self, version: int) -> dict[int, Generation]:
        """Returns all the rest, as far as they got."""
        self.forget()
        self._waiting.clear()
        return self._take(lambda _: True, version)

    def forget(self) -> None:
        """Frees all that was computed from the present weights. A draft in flight goes on from its ids."""
        if self._decoder:
            requeue(self._decoder.running, self._waiting)
        self._decoder = None

    def _check_length(self, request: Request) -> None:
        """The fast path was chosen for the prompts known at the start. A later one may be longer."""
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
            return PlainDecoder(self.policy, self._waiting, self._budget(), lambda: self.is_interrupted)
        self.kernels = self.kernels or decoding_kernels(self.policy, self._budget())
        return SharedPrefixDecoder(self.policy, self.kernels, self._waiting, self._budget())

    def _lower_memory(self, cause: str) -> None:
        """To half of the budget, and if that fails at once too, to half of what the batch needed."""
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

    def _take(self, is_due: Callable[[Draft], bool], version: int) -> dict[int, Generation]:
        due = {number: self._drafts.pop(number) for number, draft in list(self._drafts.items()) if is_due(draft)}
        return {
            number: Generation(
                np.array(draft.ids, np.int32),
                np.array(draft.logprobs, np.float32),
                np.full(len(draft.ids), version, np.int32),
                draft.finish_reason or "abort",
            )
            for number, draft in due.items()
        }
