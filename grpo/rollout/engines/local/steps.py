"""Decoding steps on the device. They run in bursts, and the host waits only once, for the tokens of a whole burst."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from grpo.models.experts.products import decoding_step
from grpo.models.mixing.interface import Mixing
from grpo.models.policy import Policy
from grpo.rollout.engines.interface import SamplingParams
from grpo.rollout.engines.local.attention import AttentionMetadata, decode_attention
from grpo.rollout.engines.local.graphs import StepGraphs
from grpo.rollout.engines.local.kv_cache import OWN, PROMPTS, KVCache
from grpo.rollout.engines.local.recurrent_states import RecurrentStates
from grpo.rollout.engines.local.sampling import BYTES_PER_LOGIT, sample

# A row that stops within a burst runs on as padding until its end. A CPU has no wait to save.
BURST_TOKENS = {"cuda": 16}
# A CUDA graph has a fixed number of rows, so a batch is padded to one of these sizes, or to a multiple of the step.
_SMALL_BUCKETS = (16, 64)
_BUCKET_STEP = 128


class RowState(NamedTuple):
    """What the device must know of one row at the start of a burst."""

    token: int  # sampled, and not yet read
    prompt: int  # its sequence in the prompts' tier
    prompt_length: int
    own_length: int
    position_shift: int = 0  # an image may take fewer positions than it has tokens


class StepRunner:
    """Runs a batch's decoding steps. All that they read and write is allocated once, so that graphs can replay it."""

    def __init__(
        self, policy: Policy, cache: KVCache, states: RecurrentStates, sampling: SamplingParams, most_readers: int
    ) -> None:
        """`most_readers` bounds the rows that share one prompt."""
        device = policy.device
        rows = cache.tiers[OWN].sequences
        self.longest_burst = BURST_TOKENS.get(device.type, 1)
        self._policy = policy
        self._cache = cache
        self._recurrent_states = states
        self._sampling = sampling
        scratch_bytes = rows * policy.text_config.vocab_size * BYTES_PER_LOGIT
        self._graphs = StepGraphs(device, scratch_bytes) if policy.kernels.cuda_graphs else None
        # The fields of `RowState`, and each row's place among its prompt's readers.
        self._state = torch.zeros(len(RowState._fields) + 1, rows, dtype=torch.long, device=device)
        self._readers = torch.zeros(cache.tiers[PROMPTS].sequences, most_readers, dtype=torch.long, device=device)
        self._step_index = torch.zeros(1, dtype=torch.long, device=device)  # steps taken in this burst
        self._draws = torch.zeros(self.longest_burst, rows, dtype=torch.float64, device=device)
        # Each step's tokens and log-probs, in one tensor so that one copy brings both to the host.
        self._sampled = torch.zeros(self.longest_burst, 2, rows, dtype=torch.float64, device=device)

    def run(self, rows: Sequence[RowState], draws: NDArray[np.float64]) -> tuple[list[list[int]], list[list[float]]]:
        """Takes a step for each column of `draws`, which is [rows, steps]. Returns each row's tokens and log-probs."""
        steps = draws.shape[1]
        self._upload(rows, draws)
        if self._graphs:
            padded = self._padded_metadata(len(rows))
            step = partial(self._graphs.run, partial(self._step, padded), len(padded.prompts))
        else:
            step = partial(self._step, self._exact_metadata(rows, steps))
        for _ in range(steps):
            step()
        tokens, logprobs = self._sampled.cpu().numpy()[:steps, :, : len(rows)].transpose(1, 2, 0)
        return tokens.astype(np.int64).tolist(), logprobs.tolist()

    def _step(self, metadata: AttentionMetadata) -> None:
        """Reads each row's last token, and samples the next in its place."""
        count = len(metadata.prompts)
        last_tokens = self._state[0, :count]
        attend = decode_attention(self._cache, metadata, self._policy.kernels)
        positions = attend.positions + metadata.position_shifts
        mixing = Mixing(attend, self._recurrent_states.one_step())
        with decoding_step():
            hidden = self._policy.hidden_states(last_tokens, positions[None], mixing)
        draws = self._draws.index_select(0, self._step_index)[0, :count]
        tokens, logprobs = sample(self._policy.logits(hidden), self._sampling, draws)
        sampled = torch.stack([tokens.double(), logprobs.double()])
        self._sampled[:, :, :count].index_copy_(0, self._step_index, sampled[None])
        last_tokens.copy_(tokens)
        metadata.own_lengths.add_(1)
        self._step_index.add_(1)

    def _upload(self, rows: Sequence[RowState], draws: NDArray[np.float64]) -> None:
        """Copies a burst's inputs to the device. Rows past the last are padding, and write to unused cache rows."""
        state = np.zeros(self._state.shape, np.int64)
        readers = np.zeros(self._readers.shape, np.int64)
        taken: Counter[int] = Counter()
        for number, row in enumerate(rows):
            state[:, number] = *row, taken[row.prompt]
            readers[row.prompt, taken[row.prompt]] = number
            taken[row.prompt] += 1
        all_draws = np.zeros(self._draws.shape)
        all_draws[: draws.shape[1], : len(rows)] = draws.T
        for tensor, array in ((self._state, state), (self._readers, readers), (self._draws, all_draws)):
            tensor.copy_(torch.from_numpy(array), non_blocking=True)
        self._step_index.zero_()

    def _exact_metadata(self, rows: Sequence[RowState], steps: int) -> AttentionMetadata:
        """The metadata of these rows alone, with bounds that hold for this burst."""
        _, prompts, prompt_lengths, own_lengths, position_shifts, reader_places = self._state[:, : len(rows)]
        readers = Counter(row.prompt for row in rows)
        return AttentionMetadata(
            prompts=prompts,
            prompt_lengths=prompt_lengths,
            own_lengths=own_lengths,
            position_shifts=position_shifts,
            readers=self._readers[: max(readers) + 1, : max(readers.values())],
            reader_places=reader_places,
            longest_prompt=max(row.prompt_length for row in rows),
            longest_own=max(row.own_length for row in rows) + steps,
        )

    def _padded_metadata(self, count: int) -> AttentionMetadata:
        """The metadata of `count` rows padded to a bucket, with bounds that hold for as long as the batch lasts."""
        rounded_up = count + -count % _BUCKET_STEP
        bucket = next((size for size in _SMALL_BUCKETS if count <= size), rounded_up)
        _, prompts, prompt_lengths, own_lengths, position_shifts, reader_places = self._state[:, :bucket]
        return AttentionMetadata(
            prompts=prompts,
            prompt_lengths=prompt_lengths,
            own_lengths=own_lengths,
            position_shifts=position_shifts,
            readers=self._readers,
            reader_places=reader_places,
            longest_prompt=self._cache.tiers[PROMPTS].length,
            longest_own=self._cache.tiers[OWN].length,
        )
