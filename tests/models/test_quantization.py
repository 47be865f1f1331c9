"""On bitsandbytes' real back end, against plain transformers and PEFT."""

import sys

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from grpo.models.checkpoints import StoredPolicy
from grpo.models.config import LoadingConfig
from grpo.models.inspection import inspect_model
from grpo.models.loading import load_model
from grpo.models.packing import pack
from grpo.runtime.checkpoint import Checkpoints
from grpo.runtime.errors import UserError
from tests import tiny
from tests.runs import assert_same_run, make_trainer, metrics, rollouts, train
from tests.servers import make_plan

bnb = pytest.importorskip("bitsandbytes")

QLORA = {"loading": {"quantization": "nf4"}, "lora": {"rank": 4}}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Qwen2's layers have biases. Rows are whole blocks of 64, as in real models."""
    folder = tmp_path_factory.mktemp("base")
    tiny.make_model("qwen2", hidden_size=64, intermediate_size=64).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return str(folder)


def quantized(folder, kind="nf4", device=None, **options):
    """By default on the device that a run takes: a GPU rounds the scales of the blocks otherwise than a CPU."""
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    four = {"load_in_4bit": True, "bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": True}
    config = BitsAndBytesConfig(**({"load_in_8bit": True} if kind == "int8" else four) | options)
    model = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map={"": device}, use_kernels=False
    )
    return model.train()  # where bitsandbytes uses no inference kernel, and on a CPU no 8-bit activations


def frozen(model):
    state = model.get_base_model().state_dict() if isinstance(model, PeftModel) else model.state_dict()
    return {
        name.replace(".base_layer", ""): value.cpu().clone() for name, value in state.items() if "lora_" not in name
    }


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    assert all(value.numpy().tobytes() == expected[name].numpy().tobytes() for name, value in found.items())


@torch.no_grad()
def assert_sampled_from(model, folder, step):
    for row in (row for row in rollouts(folder) if row["step"] == step):
        expected = tiny.plain_logprobs(model, row["prompt_ids"], row["completion_ids"])
        assert row["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("kind", ["nf4", "fp4", "int8"])
def test_logprobs_and_gradient_are_those_of_a_plain_pass(base, kind, device):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("a run would quantise on the GPU")
    adapter = LoraConfig(target_modules="all-linear")
    source = inspect_model(base, None, LoadingConfig(quantization=kind))
    model = tiny.shake(load_model(source, adapter, "fp32").to(device), 0.1)
    reference = quantized(base, kind, device)
    if kind == "int8":  # on a GPU its own pass would round the activations too
        reference.dequantize()
    reference = get_peft_model(reference, adapter)
    reference.load_state_dict({name: one for name, one in model.named_parameters() if "lora_" in name}, strict=False)
    generator = np.random.default_rng(0)
    prompt = tiny.random_ids(generator, 20)
    responses = [tiny.make_sequence(prompt, tiny.random_ids(generator, length)) for length in (3, 9, 1)]
    (batch,), policy = pack(tiny.as_samples(responses), budget=1000), tiny.make_policy(model)
    assert policy.fast and len(policy.quantized) == 2 * 7
    found = policy(batch).logprobs
    expected = torch.cat([tiny.plain_logprobs(reference, prompt, responses[index].ids) for index in batch.indices])
    (found.sum() + expected.sum()).backward()
    assert tiny.relative_error(found, expected) < 1e-5
    assert tiny.relative_error(tiny.take_gradient(model), tiny.take_gradient(reference)) < 1e-4


def test_qlora_with_8_bit_adam_resumes_exactly_and_leaves_the_base_alone(base, tmp_path):
    """Rank 64 makes matrices large enough for bitsandbytes to keep their moments in 8 bits."""
    optim = {"optimizer": "adamw_8bit", "activation_checkpointing": True}
    settings = {**QLORA, "lora": {"rank": 64}, "optim": optim, "loss": {"beta": 0.1}}
    trainer = train(base, tmp_path / "whole", **settings, max_steps=3)
    train(base, tmp_path / "parts", **settings, max_steps=1)
    moments = Checkpoints(tmp_path / "parts/checkpoints").load(1)["learner"]["optimizer"]
    assert {state["state1"].dtype for state in moments.values()} == {torch.uint8, torch.float32}
    with pytest.raises(UserError, match=r"optim\.optimizer.*cannot change"):
        train(base, tmp_path / "parts", **settings | {"optim": {}}, resume=True)
    train(base, tmp_path / "parts", **settings, max_steps=3, resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert_same_tensors(frozen(trainer.model), frozen(quantized(base)))
    assert_sampled_from(quantized(base), tmp_path / "whole", step=1)
    assert metrics(tmp_path / "whole")[-1]["kl"] > 0


@pytest.mark.slow
def test_8_bit_adam_follows_adam(base, tmp_path):
    start, moves = AutoModelForCausalLM.from_pretrained(base), []
    for name in ("adamw", "adamw_8bit"):
        model = train(base, tmp_path / name, optim={"optimizer": name, "learning_rate": 1e-4}).model.cpu()
        moves.append(
            torch.cat([(a - b).flatten() for a, b in zip(model.parameters(), start.parameters(), strict=True)])
        )
    assert tiny.relative_error(moves[1], moves[0]) < 0.1


@pytest.mark.parametrize("given", [pytest.param("loaded", marks=pytest.mark.slow), "live", "prepared", "saved"])
def test_a_model_that_is_quantised_already_trains_and_opens_again(base, given, tmp_path):
    options = {"bnb_4bit_quant_storage": torch.float32} if given == "live" else {}
    model = quantized(base, "fp4", **options)
    before = frozen(model)
    if given == "saved":
        model.save_pretrained(model := tmp_path / "saved")
        tiny.make_tokenizer().save_pretrained(model)
    elif given != "loaded":
        model = prepare_model_for_kbit_training(model) if given == "prepared" else model
        model = get_peft_model(model, LoraConfig(lora_dropout=0.5))
    trainer = train(model, tmp_path / "run", lora={"rank": 4 * (given in ("loaded", "saved"))}, save_steps=1)
    assert_same_tensors(frozen(trainer.model), before)
    assert all(row["grad_norm"] > 0 for row in metrics(tmp_path / "run"))
    assert_sampled_from(StoredPolicy(str(tmp_path / "run/checkpoints/step-1")).load("fp32").model, tmp_path / "run", 2)


@pytest.mark.parametrize("kind", ["nf4", pytest.param("int8", marks=pytest.mark.slow)])
def test_bf16_keeps_the_fast_path(base, kind, tmp_path):
    trainer = train(base, tmp_path, loading={"quantization": kind}, lora={"rank": 4}, precision="bf16", max_steps=1)
    assert trainer._learner.sharding.policy.fast
    assert {one.dtype for one in trainer.model.parameters() if one.requires_grad} == {torch.bfloat16}
    (row,) = metrics(tmp_path)
    assert row["grad_norm"] > 0 and row["sampling/logprob_gap"] < 0.1
    StoredPolicy(str(tmp_path)).load("fp32")  # rounding is not taken for another base


def test_a_fine_tuned_adapter_goes_on_over_a_quantised_base(base, tmp_path):
    tuned = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(target_modules="all-linear"))
    tiny.shake(tuned, 0.1).save_pretrained(tmp_path / "tuned")
    train(tmp_path / "tuned", tmp_path / "run", loading={"quantization": "nf4"}, loss={"beta": 0.1})
    assert_sampled_from(
        PeftModel.from_pretrained(quantized(base).eval(), tmp_path / "tuned").train(), tmp_path / "run", 1
    )
    first, second = metrics(tmp_path / "run")
    assert first["kl"] == 0 < second["kl"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora": {}}, "train an adapter"),
        ({"rollout": {"ray": {"workers": 1}}}, "Ray workers cannot"),
    ],
)
def test_what_cannot_be_right_is_refused_early(base, settings, message, tmp_path, no_weights):
    with pytest.raises(UserError, match=message):
        make_trainer(base, tmp_path, **QLORA | settings)


def test_a_setting_that_the_model_contradicts_is_refused(base, tmp_path, no_weights):
    with pytest.raises(UserError, match="loaded unquantised"):
        make_trainer(AutoModelForCausalLM.from_pretrained(base), tmp_path, **QLORA)
    with pytest.raises(UserError, match="in fp4 already"):
        make_trainer(quantized(base, "fp4"), tmp_path, **QLORA)
    other = AutoModelForCausalLM.from_pretrained(base)
    other.config.quantization_config = {"quant_method": "awq"}
    with pytest.raises(UserError, match="quantised by awq"):
        make_trainer(other, tmp_path, lora={"rank": 4})


def test_auto_takes_vllm_on_a_gpu_and_starts_it_from_the_learners_values(base):
    source = inspect_model(base, None, LoadingConfig(quantization="nf4"))
    plan = make_plan(source, LoraConfig(), "cuda:0", "bf16", engine="auto", vllm={"executable": "true"})
    assert (plan.delivery, plan.needs_export) == ("lora", True)


@pytest.mark.parametrize("settings", [QLORA, {"optim": {"optimizer": "adamw_8bit"}}])
def test_a_missing_extra_is_named(base, settings, tmp_path, no_weights, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(UserError, match=r"pip install 'grpo\[qlora\]'"):
        make_trainer(base, tmp_path, **settings)
