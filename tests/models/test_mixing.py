"""Hybrids and sparse attention over trees that are long enough to be cut into segments."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from torch.multiprocessing.reductions import StorageWeakRef
from transformers.models.qwen3_5 import modeling_qwen3_5

from grpo.models.forwards import checkpointed_layers, replaced
from grpo.models.kernel_checks import check_recurrences, try_kernel
from grpo.models.mixing import hybrids
from grpo.models.mixing.recurrences import GatedDelta
from grpo.models.mixing.segments import batches, in_powers_of_two, segments
from grpo.models.mixing.tree import TreeRecurrence
from grpo.models.packing import build_tree, pack
from tests import tiny
from tests.models.test_attention import branching_sequences
from tests.models.test_policy import assert_matches_plain, uneven_responses
from tests.tiny import as_samples, make_model, make_policy, relative_error


class RunningSum:
    """The simplest recurrence."""

    def empty_state(self, inputs):
        return inputs[0].new_zeros(1)

    def scan(self, inputs, state, lengths):
        sums = state[:, None] + inputs[0].cumsum(1)
        return sums, sums[:, -1]


@given(st.integers(0, 1000), st.sampled_from([5, 60, 300]), st.integers(0, 3))
def test_each_token_goes_on_from_its_own_path(seed, longest, cached):
    """The first `cached` tokens of each path are given only by the state after them."""
    tree = build_tree([np.append([7, 7, 7], ids) for ids in branching_sequences(seed, count=8, longest=longest)])
    values = torch.randint(100, (len(tree.ids), 1), generator=torch.Generator().manual_seed(seed)).double()
    expected = torch.zeros_like(values)
    for path in tree.paths:
        expected[path] = values[path].cumsum(0)
    queries = np.arange(cached, len(tree.ids))
    kept = queries[::7].tolist()
    earlier = {cached - 1: expected[cached - 1]} if cached else {}
    sums, states = TreeRecurrence(tree, queries, values.device, kept).scan(RunningSum(), [values[queries]], earlier)
    assert sums.equal(expected[queries])
    assert torch.stack([states[token] for token in kept]).equal(expected[kept])


def test_a_lead_its_prompts_and_their_responses_take_three_scans():
    """Although the responses of a prompt part from each other one at a time."""
    lead = [0] * 500
    sequences = [[*lead, *[prompt] * 50, *[9] * row, *[row] * 60] for prompt in (1, 2) for row in range(8)]
    tree = build_tree([np.array(ids) for ids in sequences])
    found = batches(segments(tree, np.arange(len(tree.ids))))
    assert [(len(batch), len(batch[0].tokens)) for batch in found] == [(1, 500), (2, 50), (16, 67)]


def test_short_segments_are_not_padded_to_a_long_one():
    tree = build_tree([np.full(length, length) for length in (4000, 3000, 100, 60, 5)])
    assert [len(batch) for batch in batches(segments(tree, np.arange(len(tree.ids))))] == [2, 3]


@pytest.mark.parametrize("kind", [*tiny.HYBRIDS, "qwen4_exp_text"])
def test_gradients_flow_back_through_a_shared_state(kind, device):
    policy = make_policy(make_model(kind).to(device))
    assert policy.fast
    assert_matches_plain(policy, uneven_responses(lead=150, longest=140), tolerance=2e-5)


@pytest.mark.parametrize("kind", tiny.HYBRIDS)
def test_an_adapter_in_bf16_is_as_near_fp32_as_the_models_own_pass(kind, device):
    targets = ["in_proj", "in_proj_qkv", "in_proj_a", "q_proj"]
    model = get_peft_model(make_model(kind, num_experts_per_tok=4), LoraConfig(r=4, target_modules=targets))
    policy = make_policy(tiny.shake(model, 0.1).to(device), "bf16")
    assert policy.fast
    responses = uneven_responses(lead=40)

    def plain_gradient(model):
        for one in responses:
            tiny.plain_logprobs(model, one.prompt_ids, one.ids)[one.loss_mask.tolist()].sum().backward()
        return tiny.take_gradient(model).float()

    exact = plain_gradient(copy.deepcopy(model).float())
    own_error = relative_error(plain_gradient(model), exact)
    policy(pack(as_samples(responses), 10_000)[0]).logprobs.sum().backward()
    assert relative_error(tiny.take_gradient(model).float(), exact) < 1.5 * own_error < 0.3


def test_transformers_is_left_as_it_was():
    before = dict(vars(modeling_qwen3_5))
    policy = make_policy(make_model("qwen3_5_text"))
    with policy.running():
        policy(pack(as_samples(uneven_responses()), 10_000)[0])
        assert vars(modeling_qwen3_5) == before
    assert not any("forward" in vars(module) for module in policy.modules())


@pytest.mark.parametrize("fault", [None, "forgets its state", "stops its gradient"])
@pytest.mark.parametrize("kind", ["qwen3_5_text", "granitemoehybrid"])
def test_a_packages_kernels_are_used_only_if_they_are_right(kind, fault, monkeypatch, capsys):
    """Transformers' own functions stand for the packages, which need a GPU. The fault is put in the scan."""
    policy = make_policy(make_model(kind))
    own_names = hybrids.module_names

    def spoiled(scan, *arguments, **keywords):
        for name in keywords.keys() & {"initial_state", "initial_states"}:
            keywords[name] = keywords[name] * 0 if fault == "forgets its state" else keywords[name].detach()
        return scan(*arguments, **keywords)

    def with_packages(layer_type):
        names = own_names(layer_type)
        for name in names.keys() & {"torch_chunk_gated_delta_rule", "mamba2_chunk_scan"} if fault else ():
            scan = names[name]
            names[name] = lambda *arguments, scan=scan, **keywords: spoiled(scan, *arguments, **keywords)
            names[name].__wrapped__ = hybrids.pytorch_form(scan)
        return names

    monkeypatch.setattr(hybrids, "find_spec", lambda _: True)
    monkeypatch.setattr(hybrids, "module_names", with_packages)
    monkeypatch.setattr(hybrids, "_recurrent_forward", hybrids._recurrent_forward.__wrapped__)
    expected = replace(policy.kernels, recurrent_packages=not fault)
    try_kernel(policy, "recurrent_packages", lambda one: check_recurrences(one, trains=True))
    assert policy.kernels == expected
    assert ("recurrent_packages failed its check" in capsys.readouterr().out) == bool(fault)


def test_a_checkpointed_layer_keeps_none_of_its_scans_inputs(monkeypatch):
    policy = make_policy(make_model("qwen3_5_text"))
    scan = GatedDelta.scan
    given = []

    def noting(self, inputs, *others):
        given.extend(StorageWeakRef(part.untyped_storage()) for part in inputs)
        return scan(self, inputs, *others)

    monkeypatch.setattr(GatedDelta, "scan", noting)
    with policy.running(), replaced(checkpointed_layers(policy)):
        scores = policy(pack(as_samples(uneven_responses()), 10_000)[0])
    assert scores.logprobs.requires_grad and given
    assert all(storage.expired() for storage in given)


def test_a_gpu_gets_batches_of_few_sizes():
    assert list(in_powers_of_two(list(range(13)))) == [[*range(8)], [*range(8, 12)], [12]]
