"""The device's side of decoding: from each row's last token to its next ones, with one wait for the host at the end."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from grpo.models.policy import Policy
from grpo.rollout.engines.interface import Sampling
from grpo.rollout.engines.local.attention import Rows, decode_attention
from grpo.rollout.engines.local.cache import OWN, PROMPTS, BatchCache
from grpo.rollout.engines.local.graphs import StepGraphs
from grpo.rollout.engines.local.sampling import BYTES_PER_LOGIT, sample

# A row that stops within a burst runs on as padding until its end. A CPU has no wait to save.
BURST_TOKENS = {"cuda": 16}
_SMALL_BUCKETS = (16, 64)
_BUCKET_STEP = 128


class RowState(NamedTuple):
    token: int  # sampled, and not yet read
    prompt: int  # its sequence in the prompts' tier
    prompt_length: int
    own_length: int


class Steps:
    """All that a step reads and writes is allocated here, once, so that a graph of it can be replayed."""

    def __init__(self, policy: Policy, cache: BatchCache, sampling: Sampling, most_readers: int) -> None:
        """`most_readers` bounds the rows that share one prompt."""
        device = policy.device
        rows = cache.tiers[OWN].sequences
        self.longest_burst = BURST_TOKENS.get(device.type, 1)
        self._policy = policy
        self._cache = cache
        self._sampling = sampling
        scratch_bytes = rows * policy.text_config.vocab_size * BYTES_PER_LOGIT
        self._graphs = StepGraphs(device, scratch_bytes) if policy.kernels.cuda_graphs else None
        # The fields of `RowState`, and each row's place among its prompt's readers.
        self._state = torch.zeros(len(RowState._fields) + 1, rows, dtype=torch.long, device=device)
        self._readers = torch.zeros(cache.tiers[PROMPTS].sequences, most_readers, dtype=torch.long, device=device)
        self._clock = torch.zeros(1, dtype=torch.long, device=device)  # steps taken in this burst
        self._draws = torch.zeros(self.longest_burst, rows, dtype=torch.float64, device=device)
        self._sampled = torch.zeros(self.longest_burst, 2, rows, dtype=torch.float64, device=device)

    def run(self, rows: Sequence[RowState], draws: NDArray[np.float64]) -> tuple[list[list[int]], list[list[float]]]:
        """Takes a step for each column of `draws`, which is [rows, steps]. Returns each row's tokens and log-probs."""
        steps = draws.shape[1]
        self._upload(rows, draws)
        if self._graphs:
            padded = self._padded_rows(len(rows))
            step = partial(self._graphs.run, partial(self._step, padded), len(padded.prompts))
        else:
            step = partial(self._step, self._exact_rows(rows, steps))
        for _ in range(steps):
            step()
        tokens, logprobs = self._sampled.cpu().numpy()[:steps, :, : len(rows)].transpose(1, 2, 0)
        return tokens.astype(np.int64).tolist(), logprobs.tolist()

    def _step(self, rows: Rows) -> None:
        count = len(rows.prompts)
        last_tokens = self._state[0, :count]
        attend = decode_attention(self._cache, rows, self._policy.kernels)
        hidden = self._policy.hidden_states(last_tokens, attend.positions, attend)
        draws = self._draws.index_select(0, self._clock)[0, :count]
        tokens, logprobs = sample(self._policy.logits(hidden), self._sampling, draws)
        self._sampled[:, :, :count].index_copy_(0, self._clock, torch.stack([tokens.double(), logprobs.double()])[None])
        last_tokens.copy_(tokens)
        rows.own_lengths.add_(1)
        self._clock.add_(1)

    def _upload(self, rows: Sequence[RowState], draws: NDArray[np.float64]) -> None:
        """Rows past the last are padding, which writes to their own vacant part of the cache."""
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
        self._clock.zero_()

    def _exact_rows(self, rows: Sequence[RowState], steps: int) -> Rows:
        _, prompts, prompt_lengths, own_lengths, reader_places = self._state[:, : len(rows)]
        readers = Counter(row.prompt for row in rows)
        return Rows(
            prompts,
            prompt_lengths,
            own_lengths,
            self._readers[: max(readers) + 1, : max(readers.values())],
            reader_places,
            longest_prompt=max(row.prompt_length for row in rows),
            longest_own=max(row.own_length for row in rows) + steps,
        )

    def _padded_rows(self, count: int) -> Rows:
        """A bucket of rows, with bounds that hold for as long as the batch lasts."""
        bucket = next((size for size in _SMALL_BUCKETS if count <= size), count + -count % _BUCKET_STEP)
        _, prompts, prompt_lengths, own_lengths, reader_places = self._state[:, :bucket]
        tiers = self._cache.tiers
        return Rows(
            prompts, prompt_lengths, own_lengths, self._readers, reader_places, tiers[PROMPTS].length, tiers[OWN].length
        )
