"""What only a GPU runs, as far as a CPU can take it."""

from collections import deque
from itertools import pairwise

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode

from grpo.models.attention.interface import AttentionOptions
from grpo.models.forwards import replaced
from grpo.models.kernels import Kernels
from grpo.models.policy import Policy
from grpo.models.survey import AttentionLayer
from grpo.rollout.engines.interface import Request, SamplingParams
from grpo.rollout.engines.local.checks import check_decode_attention
from grpo.rollout.engines.local.kv_cache import KVCache, Tier
from grpo.rollout.engines.local.projections import decoding_projections
from grpo.rollout.engines.local.recurrent_states import RecurrentStates
from grpo.rollout.engines.local.request_state import RequestState
from grpo.rollout.engines.local.shared import SharedPrefixDecoder
from grpo.rollout.engines.local.steps import RowState, StepRunner
from tests.tiny import make_model, make_policy


def flash_by_its_definition(query, key, value, query_starts, key_starts, *, scale, seqused_k, max_q, max_k, **_):
    """Stands for CUDA's kernel, which gives a sequence of no keys zeros and an infinite lse."""
    output = torch.zeros_like(query)
    lse = torch.full((1, len(query)), torch.inf)
    assert query_starts.dtype == key_starts.dtype == seqused_k.dtype == torch.int32
    for (start, stop), first, count in zip(pairwise(query_starts), key_starts[:-1], seqused_k, strict=True):
        assert stop - start <= max_q and count <= max_k
        if count:
            scores = query[start:stop, 0] @ key[first : first + count, 0].T * scale
            output[start:stop, 0] = scores.softmax(-1) @ value[first : first + count, 0]
            lse[0, start:stop] = scores.logsumexp(-1)
    return output, lse


@pytest.mark.parametrize("window", [None, 300])
@pytest.mark.parametrize(("heads", "kv_heads", "has_sinks"), [(6, 2, False), (6, 2, True), (3, 3, False)])
def test_the_spans_given_to_flash_attention_are_each_rows_keys(heads, kv_heads, has_sinks, window, monkeypatch):
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash_by_its_definition)
    policy = Policy(make_model())
    policy.kernels = Kernels(flash_decoding=True)
    check_decode_attention(policy, [AttentionLayer(heads, kv_heads, 16, 16, AttentionOptions(0.25, window), has_sinks)])


class OnOneDevice(TorchDispatchMode):
    """A graph can hold no copy from the host."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert all(one.is_meta or not one.ndim for one in args if torch.is_tensor(one)), func
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind", ["qwen3", "gemma2", "phi"])
@pytest.mark.parametrize("sampling", [SamplingParams(9, 0.0), SamplingParams(9, 0.7, top_p=0.9, top_k=5)])
def test_a_step_reads_no_value_on_the_host(kind, sampling):
    """Meta tensors have no values, so any wait for one would raise."""
    adapter = LoraConfig(r=4, target_modules="all-linear")
    model = get_peft_model(make_model(kind), adapter)
    policy = Policy(model, "bf16")
    policy.logits(torch.zeros(1, 32))  # the head is examined once, before any step
    model.to("meta", torch.bfloat16)
    policy.fast = True
    policy.kernels = Kernels(fused_layers=True)
    cache = KVCache([Tier(1, 5), Tier(2, 4), Tier(20, 9)], policy.device)
    like = torch.empty(0, 2, 8, dtype=torch.bfloat16, device="meta")
    cache.allocate([(like, like)] * 2)
    steps = StepRunner(policy, cache, RecurrentStates(20, policy.device), sampling, most_readers=3)
    steps._upload([RowState(1, 0, 4, 2)] * 3, np.zeros((3, 1)))
    rows = steps._padded_metadata(3)
    with torch.no_grad(), policy.running(), replaced(decoding_projections(model, 2**30)), OnOneDevice():
        steps._step(rows)
    assert len(rows.prompts) == 16


class WithoutWaits(TorchDispatchMode):
    """Refuses the operations whose result or shape a host must wait for."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags) or (
            func is torch.ops.aten.index.Tensor and all(one is None or one.dtype != torch.bool for one in args[1])
        ), func
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen3_5_text", {}),
        ("lfm2", {}),
        ("granitemoehybrid", {"num_local_experts": 0}),
        ("gemma4_text", {}),
        ("deepseek_v32", {"first_k_dense_replace": 2}),
    ],
)
def test_the_newer_layers_wait_for_nothing_in_a_step(kind, changes):
    requests = [RequestState(Request(np.arange(20, dtype=np.int32), SamplingParams(9), seed), str) for seed in range(3)]
    policy = make_policy(make_model(kind, **changes))
    decoder = SharedPrefixDecoder(policy, Kernels(), deque(requests), 2**24)
    decoder.step()
    runner = decoder.batch._runner
    rows = runner._padded_metadata(3)
    runner._step_index.zero_()
    with torch.no_grad(), policy.running(), WithoutWaits():
        runner._step(rows)
    assert rows.own_lengths.tolist() == [2, 2, 2]


def test_a_layer_that_flash_attention_cannot_run_takes_the_portable_form(monkeypatch):
    widths = []

    def flash(query, *arguments, **keywords):
        widths.append(query.shape[-1])
        return flash_by_its_definition(query, *arguments, **keywords)

    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash)
    policy = Policy(make_model())
    policy.kernels = Kernels(flash_decoding=True)
    check_decode_attention(policy, [AttentionLayer(2, 1, width, width, AttentionOptions(0.1)) for width in (256, 512)])
    assert widths == [256]
