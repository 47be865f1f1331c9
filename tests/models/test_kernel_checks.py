"""A kernel that is wrong, or fails, costs only itself, and is named."""

import pytest
import torch

from grpo.models import fused, scores
from grpo.models.attention import blocks
from grpo.models.compiler import eager
from grpo.models.hardware import DTYPES
from grpo.models.kernel_checks import _check_compiled, try_kernel
from grpo.models.kernels import Kernels
from grpo.models.packing import pack
from grpo.models.parity import choose_path
from grpo.models.policy import Policy
from grpo.rollout.engines.local import projections, steps
from grpo.rollout.engines.local.checks import check_replay, decoding_kernels
from grpo.runtime.errors import RunError
from tests.models.test_policy import assert_matches_plain, uneven_responses
from tests.rollout.engines.test_local_engine import Launched
from tests.tiny import as_samples, make_model, make_policy


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def halved(function):
    return lambda *arguments: tuple(part / 2 for part in function(*arguments))


@pytest.mark.parametrize(
    ("owner", "name", "fault", "left", "cause"),
    [
        (blocks.CpuFlash, "forward", lambda _: raising(RuntimeError("no kernel")), "fused_layers", "no kernel"),
        (blocks.CpuFlash, "forward", halved, "fused_layers", "attention is off"),
        (blocks.CpuFlash, "backward", halved, "fused_layers", "attention's gradient is off"),
        (fused, "_gate_gradients", halved, "cpu_flash_attention", "gate's gradient is off"),
        (fused, "_rotate", halved, "cpu_flash_attention", "log-probs differ"),
    ],
)
def test_a_faulty_kernel_gives_way_to_the_next_exact_one(owner, name, fault, left, cause, monkeypatch, capsys):
    monkeypatch.setattr(owner, name, fault(getattr(owner, name)))
    policy = make_policy(make_model())
    assert policy.fast
    assert policy.kernels.names == [left]
    assert cause in capsys.readouterr().out
    assert_matches_plain(policy, uneven_responses())


def test_a_fault_in_the_last_attention_kernel_is_not_blamed_on_the_model(monkeypatch):
    monkeypatch.setattr(blocks, "_product", raising(RuntimeError("needs sm80")))
    assert choose_path(Policy(make_model()), 200) == "our attention kernel fails on cpu (RuntimeError: needs sm80)"


@pytest.mark.parametrize("kernel", [blocks.MatmulKernel, blocks.CpuFlash])
def test_a_lack_of_memory_is_blamed_on_neither(kernel, monkeypatch):
    monkeypatch.setattr(kernel, "forward", raising(torch.OutOfMemoryError("CUDA out of memory")))
    with pytest.raises(RunError, match="too little memory"):
        choose_path(Policy(make_model()), 200)


@pytest.fixture
def traced(monkeypatch):
    """Stands for the compiler of a GPU: the functions that it would get run as they are."""
    monkeypatch.setattr("grpo.models.kernels.compiled", stand_in := lambda function: eager(function))
    monkeypatch.setattr("grpo.models.policy.compiled", stand_in)


@pytest.mark.parametrize("is_faulty", [False, True])
def test_the_functions_for_the_compiler_are_checked_and_exact(traced, is_faulty, monkeypatch, capsys):
    if is_faulty:
        monkeypatch.setattr(scores, "_fused_gradient", lambda logits, *_: torch.zeros_like(logits))
    policy = make_policy(make_model())
    try_kernel(policy, "compiled_layers", lambda one: _check_compiled(one, trains=True))
    assert policy.kernels.compiled_layers != is_faulty
    assert ("log-prob's gradient is off" in capsys.readouterr().out) == is_faulty
    assert_matches_plain(policy, uneven_responses(), head_chunks=2)


@pytest.mark.parametrize("kind", ["qwen3", "gemma2", "qwen3_5_text", "lfm2"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_training_pass_off_the_cpu_has_its_shapes_and_dtypes_and_reads_no_value(traced, kind, precision):
    """Meta tensors take a GPU's branches. They have no values, so any wait for one would raise."""
    policy = Policy(make_model(kind), precision)
    policy.logits(torch.zeros(1, 32))  # the head is examined once, at start-up
    policy.to("meta", DTYPES[precision])
    policy.fast = True
    policy.kernels = Kernels(fused_layers=True, compiled_layers=True)
    (batch,) = pack(as_samples(uneven_responses()), 10_000)
    with policy.running():
        found = policy(batch, 0.7, head_chunks=2)
        sum(found).sum().backward()
    assert {(part.shape, part.dtype) for part in found} == {((batch.scored_tokens,), torch.float32)}
    assert all(weight.grad.is_meta and weight.grad.dtype == DTYPES[precision] for weight in policy.parameters())


def test_projections_joined_in_the_wrong_order_are_not_used(monkeypatch, capsys):
    policy = make_policy(make_model())
    assert decoding_kernels(policy, 2**30).joined_projections
    monkeypatch.setattr(projections, "_joined", lambda tensors, dim=0: torch.cat(tensors[::-1], dim))
    assert not decoding_kernels(policy, 2**30).joined_projections
    assert "joined_projections failed its check" in capsys.readouterr().out


class Stuck(Launched):
    """A graph that launches nothing after its recording."""

    def run(self, step, rows):
        if rows not in self.steps:
            super().run(step, rows)


@pytest.mark.parametrize("graphs", [Launched, Stuck])
def test_a_graph_must_replay_its_step(graphs, monkeypatch, capsys):
    monkeypatch.setattr(steps, "StepGraphs", graphs)
    policy = make_policy(make_model())
    try_kernel(policy, "cuda_graphs", lambda one: check_replay(one, 2**30))
    assert policy.kernels.cuda_graphs == (graphs is Launched)
    assert ("A replayed step samples other" in capsys.readouterr().out) == (graphs is Stuck)
