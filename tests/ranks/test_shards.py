"""Ranks that read only their shards of a model's files learn what one process does."""

import json
import os

import pytest
import torch
from transformers import AutoModelForCausalLM

from grpo import GRPOConfig
from grpo.learner.fsdp_settings import take_fsdp_settings
from grpo.learner.launch import join_ranks
from grpo.learner.sharding.fsdp import Fsdp
from grpo.runtime.errors import UserError
from tests import tiny
from tests.learner.mishaps import make_samples, plain_scores, weighted
from tests.ranks.launching import ACCELERATE, run
from tests.ranks.learn_shards import take_step, with_idle_experts
from tests.runs import ROOT

CHECKPOINTED = {"optim": {"activation_checkpointing": True}}
# For each: the kind of model, and the settings. A rank of 2 leaves the third rank no row of LoRA's A.
CASES = {
    "tied embeddings and new tokens": ("qwen2", {"loading": {"added_tokens": ["<a>", "<b>"]}}),
    "a new adapter": ("llama", {"lora": {"rank": 2}}),
    "a new adapter in bf16": ("qwen3_moe", {"lora": {"rank": 2}, "precision": "bf16"}),
    "DoRA and new tokens": ("qwen2", {"lora": {"rank": 2, "use_dora": True}, "loading": {"added_tokens": ["<a>"]}}),
    "fused experts in a hybrid": ("qwen3_5_moe_text", CHECKPOINTED),
    "Mamba-2 in bf16": ("granitemoehybrid", {"precision": "bf16"}),
    "layers that share keys": ("gemma4_text", CHECKPOINTED),
    "weights that stay in fp32": ("gpt_oss", {"precision": "fp16"}),
    "idle experts": (None, {}),
    "the plain path": ("mamba", {}),
}
FEW = ("a new adapter in bf16", "tied embeddings and new tokens")
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def learn(folder, file, ranks, names):
    """Returns each case's model and settings, and what the ranks made of it."""
    cases = {}
    for name in names:
        kind, settings = CASES[name]
        if kind:
            tiny.make_model(kind).save_pretrained(folder / kind, max_shard_size="40KB")
        cases[name] = (kind and str(folder / kind), settings)
    (folder / "cases.json").write_text(json.dumps(cases))
    launcher = [ACCELERATE, "launch", "--config_file", ROOT / f"launch/{file}.yaml", f"--num_processes={ranks}"]
    printed = run([*launcher, "-m", "tests.ranks.learn_shards", folder], ROOT)
    assert "FSDP2-wrapped" not in printed  # torch's warning of a result that is a view
    return {name: (*cases[name], torch.load(folder / f"{name}.pt")) for name in names}


def assert_as_in_one_process(model, settings, found, folder):
    expected, _ = take_step(model, settings, folder)
    tolerance = {"fp32": 1e-4, "bf16": 0.1, "fp16": 0.02}[settings.get("precision", "fp32")]
    assert found["is_fast"] == expected["is_fast"]
    assert found["checksums"] == pytest.approx(expected["checksums"], rel=1e-9)
    assert found["gradient"].keys() == expected["gradient"].keys()
    for key in ("weights", "gradient"):
        ours, theirs = (torch.cat([one[key][name].flatten() for name in expected[key]]) for one in (found, expected))
        assert tiny.relative_error(ours, theirs) < tolerance
    for key in ("reference", "after"):
        assert tiny.relative_error(found[key], expected[key]) < tolerance
    assert found["sampler's error"] < 3 * tolerance


@pytest.fixture(scope="module")
def on_three_ranks(tmp_path_factory):
    if 0 < torch.cuda.device_count() < 3:
        pytest.skip("needs 3 GPUs, or none")
    return learn(tmp_path_factory.mktemp("fsdp"), "fsdp", 3, CASES)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_fsdp_on_three_ranks_equals_one_process(on_three_ranks, case, tmp_path):
    assert_as_in_one_process(*on_three_ranks[case], tmp_path / "alone")


@pytest.mark.slow
@pytest.mark.parametrize("case", ["fused experts in a hybrid", "layers that share keys", "idle experts"])
def test_fsdp_gives_each_weight_the_gradient_of_plain_transformers(on_three_ranks, case):
    folder, _, found = on_three_ranks[case]
    model = AutoModelForCausalLM.from_pretrained(folder) if folder else with_idle_experts(seed=0)
    for sample in make_samples(0):
        weight = torch.tensor(sample.arrays["weight"][sample.loss_mask])
        weighted(plain_scores(model, sample)[0], weight).sum().backward()
    expected = {name: weight.grad for name, weight in model.named_parameters("model") if weight.grad is not None}
    torch.testing.assert_close(found["gradient"], expected, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_zero3_reads_its_shards_of_experts_and_of_resized_embeddings(tmp_path):
    """DeepSpeed treats Qwen's block of experts in a way of its own."""
    if torch.cuda.device_count() == 1:
        pytest.skip("needs 2 GPUs, or none")
    for name, outcome in learn(tmp_path, "zero3", 2, (*FEW, "the plain path")).items():
        assert_as_in_one_process(*outcome, tmp_path / f"{name}, alone")


@NEEDS_GPU
@pytest.mark.parametrize(("file", "strategy"), [("fsdp", "FSDP2"), ("zero3", "ZeRO-3")])
def test_one_sharded_rank_over_nccl_equals_one_process_on_cuda(file, strategy, tmp_path):
    for name, (model, settings, found) in learn(tmp_path, file, 1, FEW).items():
        assert found["strategy"] == strategy
        assert_as_in_one_process(model, settings, found, tmp_path / f"{name}, alone")


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("FSDP_VERSION", "1", "asks for FSDP1"),
        ("FSDP_OFFLOAD_PARAMS", "true", "fsdp_offload_params = true"),
        ("FSDP_RESHARD_AFTER_FORWARD", "false", "fsdp_reshard_after_forward = false"),
        ("FSDP_SHARDING_STRATEGY", "HYBRID_SHARD", "fsdp_sharding_strategy = HYBRID_SHARD"),
        ("FSDP_AUTO_WRAP_POLICY", "SIZE_BASED_WRAP", "fsdp_auto_wrap_policy"),
        ("FSDP_ACTIVATION_CHECKPOINTING", "true", "optim.activation_checkpointing sets it"),
        ("PARALLELISM_CONFIG_TP_SIZE", "2", "parallelism_config"),
        ("FSDP_FORWARD_PREFETCH", "false", "FSDP was asked for, and this is one plain process"),
    ],
)
def test_a_launch_that_fsdp_would_not_honour_is_refused(variable, value, message, monkeypatch):
    launched = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2", "FSDP_CPU_RAM_EFFICIENT_LOADING": "true"}
    for name, given in (launched | {variable: value}).items():
        monkeypatch.setenv(name, given)
    with pytest.raises(UserError, match=message):
        join_ranks(GRPOConfig())


def test_transformers_is_not_left_to_load_models_on_the_first_rank_alone(monkeypatch):
    monkeypatch.setenv("FSDP_VERSION", "2")
    monkeypatch.setenv("FSDP_CPU_RAM_EFFICIENT_LOADING", "true")  # the launcher's default
    take_fsdp_settings()
    assert os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] == "false"


@pytest.mark.parametrize(
    "settings",
    [
        {"loading": {"quantization": "nf4"}},
        {"loading": {"train_vision": True}},
        {"optim": {"optimizer": "adamw_8bit"}},
    ],
)
def test_fsdp_refuses_what_it_cannot_train(settings):
    with pytest.raises(UserError, match=r"FSDP2.*launch/ddp\.yaml"):
        Fsdp.check(GRPOConfig(**settings))
