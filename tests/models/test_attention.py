from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from grpo.models.attention import flex
from grpo.models.attention.interface import AttentionOptions
from grpo.models.compiler import eager
from grpo.models.kernels import Kernels
from grpo.models.packing import build_tree
from tests.tiny import relative_error


def branching_sequences(seed, count=6, longest=330):
    """Each leaves an earlier one at some point."""
    generator = np.random.default_rng(seed)
    sequences = [generator.integers(1000, size=generator.integers(1, longest), dtype=np.int32)]
    for _ in range(count - 1):
        parent = sequences[generator.integers(len(sequences))]
        rest = generator.integers(1000, size=generator.integers(1, longest), dtype=np.int32)
        sequences.append(np.concatenate([parent[: generator.integers(len(parent) + 1)], rest]))
    return sequences


def seen_by_path(tree, window):
    """[T, T], from each sequence alone: a token sees those before it."""
    seen = np.zeros((len(tree.ids),) * 2, bool)
    for path in tree.paths:
        distances = np.arange(len(path))[:, None] - np.arange(len(path))
        seen[np.ix_(path, path)] = (distances >= 0) & (distances < (window or np.inf))
    return seen


def dense(tree, queries, options, query, key, value):
    key, value = (part.double().repeat_interleave(3, 1) for part in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.double(), key) * options.scale
    if options.softcap:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    seen = torch.tensor(seen_by_path(tree, options.window)[queries], device=query.device)
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(-1), value)


def make_case(cached, device="cpu", dtype=torch.float32, seed=0):
    """With `cached`, most tokens have keys and no query, as in a prefill."""
    torch.manual_seed(seed)
    tree = build_tree(branching_sequences(seed))
    queries = np.flatnonzero(tree.positions > (150 if cached else -1))
    shapes = (len(queries), 6, 16), (len(tree.ids), 2, 16), (len(tree.ids), 2, 16)
    return tree, queries, [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]


OPTIONS = [AttentionOptions(0.25), AttentionOptions(0.25, window=140), AttentionOptions(0.25, window=3, softcap=1.5)]


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("is_fastest", [False, True])
def test_attention_and_its_gradient_are_the_dense_ones(is_fastest, options, cached, device):
    dtype, tolerance = (torch.float32, 1e-5) if device == "cpu" else (torch.float16, 3e-3)
    tree, queries, inputs = make_case(cached, device, dtype)
    inputs = [part.requires_grad_() for part in inputs]
    kernels = Kernels(**{"flex_attention" if device == "cuda" else "cpu_flash_attention": is_fastest})
    found = kernels.tree_attention(tree, queries, torch.device(device))(*inputs, options)
    expected = dense(tree, queries, options, *inputs)
    weights = torch.randn_like(found)
    assert relative_error(found, expected) < tolerance
    gradients = [torch.autograd.grad(output, inputs, weights.to(output)) for output in (found, expected)]
    assert all(relative_error(own, exact) < tolerance for own, exact in zip(*gradients, strict=True))


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("options", OPTIONS)
def test_the_forward_pass_of_flex_attention_on_a_cpu(options, cached, monkeypatch):
    monkeypatch.setattr(flex, "compiled", eager)
    tree, queries, inputs = make_case(cached)
    found = flex.FlexAttention(tree, queries, torch.device("cpu"))(*inputs, options)
    assert relative_error(found, dense(tree, queries, options, *inputs)) < 1e-5


def with_images(tree):
    """Two blocks whose tokens see each other, one of them across the edges of tiles."""
    starts = np.arange(len(tree.ids))
    starts[3:9] = 3
    starts[100:290] = 100
    return replace(tree, image_starts=starts)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize("is_flex", [False, True])
def test_sinks_and_images_that_attend_both_ways(is_flex, window, monkeypatch):
    monkeypatch.setattr(flex, "compiled", eager)
    torch.manual_seed(0)
    lead = np.zeros(300, np.int32)
    tree = with_images(build_tree([np.append(lead, np.full(size, size)) for size in (5, 40)]))
    tokens = np.arange(len(tree.ids))
    inputs = [torch.randn(len(tokens), heads, 16) for heads in (6, 2, 2)] + [torch.randn(6) + 3]
    query, key, value, sinks = (part.requires_grad_(not is_flex) for part in inputs)
    seen = seen_by_path(tree, window)
    for start, stop in ((3, 9), (100, 290)):
        block = tokens[start:stop]
        seen[np.ix_(block, block)] = block[:, None] - block < (window or np.inf)
    weights = (torch.einsum("qhd,khd->hqk", query, key.repeat_interleave(3, 1)) / 4).exp() * torch.tensor(seen)
    weights = weights / (weights.sum(-1, keepdim=True) + sinks.exp()[:, None, None])
    expected = torch.einsum("hqk,khd->qhd", weights, value.repeat_interleave(3, 1))

    attend = Kernels(flex_attention=is_flex, cpu_flash_attention=True).tree_attention(tree, tokens, query.device)
    found = attend(query, key, value, AttentionOptions(0.25, window, sinks=sinks))
    assert relative_error(found, expected) < 1e-5
    if is_flex:  # which has no backward pass on a CPU
        lists = [one.numpy() for one in flex.tree_mask(tree, tokens, window, query.device).block_lists]
        is_listed = listed(*lists[:2]) | listed(*lists[2:4])
        assert is_listed[tuple(places // flex.BLOCK for places in seen.nonzero())].all()
        return
    slopes = torch.randn_like(found)
    gradients = [torch.autograd.grad(output, inputs, slopes) for output in (found, expected)]
    assert all(relative_error(own, exact) < 1e-5 for own, exact in zip(*gradients, strict=True))


def listed(counts, indices):
    blocks = np.zeros(indices.shape, bool)
    for row, count in enumerate(counts):
        blocks[row, indices[row, :count]] = True
    return blocks


@given(st.integers(0, 1000), st.sampled_from([None, 1, 100, 300]), st.integers(0, 200))
def test_a_block_is_skipped_only_if_hidden_and_unmasked_only_if_wholly_seen(seed, window, first_query):
    """Uncompiled flex attention reads only the mask's function, and the kernel these lists too."""
    tree = build_tree(branching_sequences(seed, longest=500))
    queries = np.flatnonzero(tree.positions >= min(first_query, tree.positions.max()))
    mask = flex.tree_mask(tree, queries, window, torch.device("cpu"))
    lists = [one.numpy() for one in mask.block_lists]
    partial, whole, partial_by_key, whole_by_key = (listed(*lists[at : at + 2]) for at in range(0, 8, 2))
    seen = np.zeros((len(mask.query_tokens), len(mask.key_ends)), bool)
    seen[:, : len(tree.ids)] = seen_by_path(tree, window)[mask.query_tokens]
    by_block = seen.reshape(len(partial), flex.BLOCK, -1, flex.BLOCK)
    assert (whole == by_block.all((1, 3))).all()
    assert (partial | whole)[by_block.any((1, 3))].all()
    assert not (partial & whole).any()
    assert (partial == partial_by_key.T).all() and (whole == whole_by_key.T).all()


def test_the_blocks_of_a_group_grow_with_its_size_and_not_the_square():
    prompt = np.zeros(256, np.int32)
    tree = build_tree([np.append(prompt, np.full(256, 1 + row, np.int32)) for row in range(50)])
    mask = flex.tree_mask(tree, np.arange(len(tree.ids)), None, torch.device("cpu"))
    # A response has two blocks of queries, which see two of the prompt's and then one or two of its own.
    assert (mask.block_lists[0].sum(), mask.block_lists[2].sum()) == (2 + 50 * 2, 1 + 50 * 5)
