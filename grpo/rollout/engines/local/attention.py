"""Attention for one new token in each row of a batch, over the three tiers of its KV cache.

Nothing here reads a tensor's values on the host, so a step can be recorded as a CUDA graph.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from itertools import accumulate, count
from typing import NamedTuple

import torch
from torch import Tensor

from grpo.models.attention.blocks import block_kernel
from grpo.models.attention.interface import MASKED, AttentionOptions
from grpo.models.attention.selection import Index
from grpo.models.kernels import Kernels
from grpo.rollout.engines.local.kv_cache import LEAD, OWN, PROMPTS, KVCache, TieredTensor

# Flash attention gives each span one multiprocessor. With few rows, long spans are cut so that all have work.
_SPANS_TO_FILL_A_GPU = 256
_SHORTEST_SPAN = 256
_CUTS = (1, 2, 8)  # few, since the merge is compiled for each
# More rows would gain little, and a launch takes at most 65,535 spans: rows x tiers x key heads.
MOST_ROWS = 512
_MOST_KV_HEADS = 40


@dataclass(frozen=True, eq=False)
class AttentionMetadata:
    """Where each row's keys are in the KV cache. The tensors are on the device, and [rows] but for `readers`."""

    prompts: Tensor  # which sequence of the prompts' tier each reads
    prompt_lengths: Tensor  # without the lead
    own_lengths: Tensor  # before the new token
    readers: Tensor  # [prompts, most rows of one prompt], the rows that read each prompt; padded with any row
    reader_places: Tensor  # each row's column in `readers`
    longest_prompt: int  # a bound on `prompt_lengths` that the host knows
    longest_own: int  # the same for `own_lengths`, with the new token
    position_shifts: Tensor | int = 0  # what the position encoding adds to each token's index


class Spans(NamedTuple):
    """The keys of one tier that each row sees, as [rows]."""

    sequences: Tensor
    starts: Tensor
    stops: Tensor
    first_positions: Tensor  # of the sequences' first tokens


class DecodeAttention(ABC):
    """An `Attend` for one decoding step, which also writes each row's new key and value to the KV cache."""

    def __init__(self, cache: KVCache, metadata: AttentionMetadata, kernels: Kernels) -> None:
        self._cache = cache
        self._metadata = metadata
        self._kernels = kernels
        self._layer = count()
        self._attention_layers: list[tuple[TieredTensor, TieredTensor]] = []
        self._row_indices = torch.arange(len(metadata.prompts), device=metadata.prompts.device)
        self.positions = cache.tiers[LEAD].length + metadata.prompt_lengths + metadata.own_lengths

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if options.index:
            index_keys, _ = self._store(options.index.key, options.index.key[..., :0])
            options = replace(options, index=replace(options.index, key=index_keys.flat[:, None]))
        if options.keys_from is None:
            self._attention_layers.append(self._store(key, value))
        keys, values = self._attention_layers[-1 if options.keys_from is None else options.keys_from]
        grouped = query.unflatten(1, (key.shape[1], -1)).to(keys.flat.dtype)
        return self._attend(grouped, keys, values, options).flatten(1, 2).to(query.dtype)

    def _store(self, key: Tensor, value: Tensor) -> tuple[TieredTensor, TieredTensor]:
        """Writes to the cache's next layer, and returns that. An index's keys are a layer whose values are empty."""
        layer = self._cache.layers[next(self._layer)]
        for cached, new in zip(layer, (key, value), strict=True):
            cached.tiers[OWN][self._row_indices, :, self._metadata.own_lengths] = new.to(cached.flat.dtype)
        return layer

    @abstractmethod
    def _attend(self, query: Tensor, keys: TieredTensor, values: TieredTensor, options: AttentionOptions) -> Tensor:
        """Attends to the cached keys. `query` and the result are [rows, kv_heads, heads that share keys, D]."""

    def _spans(self, window: int | None) -> dict[int, Spans]:
        """The keys that each row sees through this sliding window, for each tier that has tokens."""
        metadata = self._metadata
        zeros = torch.zeros_like(self._row_indices)
        lead = zeros + self._cache.tiers[LEAD].length
        first_seen = self.positions + 1 - window if window else zeros

        def spans(sequences: Tensor, first_position: Tensor, lengths: Tensor) -> Spans:
            return Spans(sequences, (first_seen - first_position).clamp_(zeros, lengths), lengths, first_position)

        tiers = {
            LEAD: spans(zeros, zeros, lead),
            PROMPTS: spans(metadata.prompts, lead, metadata.prompt_lengths),
            OWN: spans(self._row_indices, lead + metadata.prompt_lengths, metadata.own_lengths + 1),
        }
        return {tier: own for tier, own in tiers.items() if self._cache.tiers[tier].length}


class SharedDecodeAttention(DecodeAttention):
    """Decoding attention for any device. Rows that share a lead or a prompt stack queries, to read its keys once."""

    def __init__(self, cache: KVCache, metadata: AttentionMetadata, kernels: Kernels) -> None:
        super().__init__(cache, metadata, kernels)
        self._biases: dict[tuple[int | None, int], dict[int, Tensor]] = {}

    def _attend(self, query: Tensor, keys: TieredTensor, values: TieredTensor, options: AttentionOptions) -> Tensor:
        group = query.shape[2]
        if (options.window, group) not in self._biases:
            self._biases[options.window, group] = self._make_biases(options.window, group)
        kernel = block_kernel(options, keys.flat, values.flat, self._kernels.cpu_flash_attention)
        outputs = []
        lses = []
        biases = self._biases[options.window, group]
        if options.index and sum(self._longest) > options.index.budget:
            biases = self._make_biases(options.window, group, options.index)
        for tier, bias in biases.items():
            sequences, _, _, length = bias.shape
            key = keys.tiers[tier][:sequences, :, :length]
            value = values.tiers[tier][:sequences, :, :length]
            output, lse = kernel.forward(self._by_sequence(tier, query), key, value, bias)
            outputs.append(self._by_row(tier, output, group))
            lses.append(self._by_row(tier, lse, group))
        return _merged(torch.stack(outputs), torch.stack(lses), options.sinks)

    @property
    def _longest(self) -> tuple[int, int, int]:
        """For each tier, a bound on the keys that a row has in it."""
        return self._cache.tiers[LEAD].length, self._metadata.longest_prompt, self._metadata.longest_own

    def _make_biases(self, window: int | None, group: int, index: Index | None = None) -> dict[int, Tensor]:
        """For each tier, what is added to the scores to mask the keys outside each row's span, or not chosen."""
        is_chosen = self._choose(index) if index else None
        biases = {}
        for tier, spans in self._spans(window).items():
            offsets = torch.arange(self._longest[tier], device=spans.starts.device)
            is_masked = (offsets < spans.starts[:, None]) | (offsets >= spans.stops[:, None])
            if is_chosen is not None:
                is_masked |= ~is_chosen.gather(1, spans.first_positions[:, None] + offsets)
            bias = (is_masked * MASKED)[:, None, None].expand(-1, 1, group, -1)
            biases[tier] = self._by_sequence(tier, bias)
        return biases

    def _choose(self, index: Index) -> Tensor:
        """[rows, positions], the keys that each row reads. The index's keys are the cache's, tier after tier."""
        size = index.group_size
        group_ends = torch.arange(size - 1, sum(self._longest), size, device=self.positions.device)
        places = torch.zeros_like(group_ends)
        tiers = self._cache.tiers
        for tier, spans in self._spans(window=None).items():
            offsets = group_ends - spans.first_positions[:, None]
            starts = sum(earlier.tokens for earlier in tiers[:tier]) + spans.sequences[:, None] * tiers[tier].length
            places = torch.where((offsets >= 0) & (offsets < spans.stops[:, None]), starts + offsets, places)
        return index.choose(self._row_indices, self.positions, index.key[places, 0]).repeat_interleave(size, 1)

    def _by_sequence(self, tier: int, by_row: Tensor) -> Tensor:
        """Regroups [rows, kv_heads, group, X] as [the tier's sequences, kv_heads, readers * group, X]."""
        if tier == OWN:
            return by_row
        readers = by_row[None] if tier == LEAD else by_row[self._metadata.readers]
        return readers.transpose(1, 2).flatten(2, 3)

    def _by_row(self, tier: int, by_sequence: Tensor, group: int) -> Tensor:
        """The inverse of `_by_sequence`."""
        if tier == OWN:
            return by_sequence
        readers = by_sequence.unflatten(2, (-1, group)).transpose(1, 2)
        return readers[0] if tier == LEAD else readers[self._metadata.prompts, self._metadata.reader_places]


class _FlashPlan(NamedTuple):
    """The arguments of a flash attention call that layers of one kind share: where each span's queries and keys are."""

    query_starts: Tensor  # [spans + 1]
    key_starts: Tensor  # [spans + 1]
    key_counts: Tensor  # [spans of a row, rows, kv_heads]
    longest: int


class FlashDecodeAttention(SharedDecodeAttention):
    """Decoding attention for CUDA: one call of flash attention, in which each row's span of each tier is a sequence.

    It reads the lengths on the device, so one graph serves every length and no key is read in vain.
    A layer that it cannot run, such as Gemma 4's with heads of 512, takes the portable form.
    """

    def __init__(self, cache: KVCache, metadata: AttentionMetadata, kernels: Kernels) -> None:
        super().__init__(cache, metadata, kernels)
        self._plans: dict[tuple[int | None, int, int], _FlashPlan] = {}

    @staticmethod
    def suits(device: torch.device, dtype: torch.dtype) -> bool:
        """Whether PyTorch's flash attention runs on this device, in this precision."""
        return device.type == "cuda" and dtype != torch.float32 and torch.cuda.get_device_capability(device) >= (8, 0)

    def _attend(self, query: Tensor, keys: TieredTensor, values: TieredTensor, options: AttentionOptions) -> Tensor:
        _, kv_heads, group, width = query.shape
        has_its_width = width == values.flat.shape[1] <= 256 and width % 8 == 0
        if not has_its_width or kv_heads > _MOST_KV_HEADS or options.softcap or options.index:
            return super()._attend(query, keys, values, options)
        kind = options.window, kv_heads, group
        if kind not in self._plans:
            self._plans[kind] = self._plan(*kind)
        plan = self._plans[kind]
        queries = query.expand(len(plan.key_counts), *query.shape)
        outputs, lses, *_ = torch.ops.aten._flash_attention_forward(
            queries.reshape(-1, 1, width),
            keys.flat[:, None],
            values.flat[:, None],
            plan.query_starts,
            plan.key_starts,
            max_q=group,
            max_k=plan.longest,
            dropout_p=0.0,
            is_causal=False,
            return_debug_mask=False,
            scale=options.scale,
            seqused_k=plan.key_counts.flatten(),
        )
        outputs = outputs.view(queries.shape).transpose(0, 1)  # the compiler wants the rows first
        lses = lses.view(queries.shape[:-1]).transpose(0, 1)
        return self._kernels.compiler(_merged_spans)(outputs, lses, plan.key_counts.transpose(0, 1), options.sinks)

    def _plan(self, window: int | None, kv_heads: int, group: int) -> _FlashPlan:
        """Cuts each row's spans into equal parts, and finds each part's keys in the flat tensor of the cache."""
        tiers = self._cache.tiers
        device = self._row_indices.device
        heads = torch.arange(kv_heads, device=device)
        tier_starts = [0, *accumulate(tier.tokens * kv_heads for tier in tiers)]
        longest = max(tier.length for tier in tiers)
        most_cuts = min(_SPANS_TO_FILL_A_GPU // (len(self._row_indices) * kv_heads), longest // _SHORTEST_SPAN)
        cuts = max(count for count in _CUTS if count <= max(most_cuts, 1))
        starts = []
        counts = []
        for tier, spans in self._spans(window).items():
            length = tiers[tier].length
            edges = spans.starts + (spans.stops - spans.starts) * torch.arange(cuts + 1, device=device)[:, None] // cuts
            sequence_starts = tier_starts[tier] + (spans.sequences[:, None] * kv_heads + heads) * length
            starts.append(sequence_starts + edges[:-1, :, None])
            counts.append(edges.diff(dim=0)[:, :, None].expand(-1, -1, kv_heads))
        key_counts = torch.cat(counts).int()
        key_starts = torch.nn.functional.pad(torch.cat(starts).flatten().int(), (0, 1))  # the counts give the ends
        query_starts = torch.arange(len(key_starts), device=device, dtype=torch.int32) * group
        return _FlashPlan(query_starts, key_starts, key_counts, longest)


def decode_attention(cache: KVCache, metadata: AttentionMetadata, kernels: Kernels) -> DecodeAttention:
    """The attention for one decoding step, in the form that `kernels` chooses."""
    if kernels.flash_decoding:
        return FlashDecodeAttention(cache, metadata, kernels)
    return SharedDecodeAttention(cache, metadata, kernels)


def _merged(outputs: Tensor, lses: Tensor, sinks: Tensor | None) -> Tensor:
    """Merges the tiers' outputs, stacked in the first dimension, by the log-sum-exp (lse) of their scores."""
    return outputs.mul_(_shares(lses, 0, sinks)[..., None]).sum(0)


def _merged_spans(outputs: Tensor, lses: Tensor, key_counts: Tensor, sinks: Tensor | None) -> Tensor:
    """Merges the spans' outputs, in the second dimension. Flash attention gives a span of no keys an infinite lse."""
    weights = _shares(lses.masked_fill(key_counts[..., None] == 0, MASKED), 1, sinks)
    return (outputs * weights[..., None]).sum(1).to(outputs.dtype)


def _shares(lses: Tensor, dim: int, sinks: Tensor | None) -> Tensor:
    """Each block's share of the attention, where the blocks are in `dim`. A sink takes a share too."""
    if sinks is None:
        return lses.softmax(dim)
    total = torch.logaddexp(lses.logsumexp(dim, keepdim=True), sinks.float().view(lses.shape[-2:]))
    return (lses - total).exp()
