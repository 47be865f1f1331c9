"""bf16 and fp16: one policy, rounded without bias from fp32 masters."""

import copy
import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from grpo.algorithms.config import LossConfig
from grpo.algorithms.mini_batch import mini_batch
from grpo.cli import main
from grpo.learner.loss_scale import LossScale
from grpo.models.checkpoints import StoredPolicy
from grpo.models.export import Export
from grpo.models.hardware import DTYPES, best_precision
from grpo.models.precision import cast_model
from grpo.models.rounding import rounded
from grpo.rollout.engines.vllm.delivery import AdapterDelivery, FileDelivery
from grpo.rollout.engines.vllm.transit import FolderTransit
from grpo.rollout.remote.local import TrainedDelivery
from grpo.runtime.run_folder import RunFolder
from tests import tiny
from tests.algorithms.test_grpo import make_groups, make_grpo, plain_loss, with_advantages_times
from tests.learner.examples import saved_state
from tests.runs import assert_same_run, metrics, train

halves = pytest.mark.parametrize("precision", ["bf16", "fp16"])


@pytest.fixture
def grpo_in(device):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("a learner takes the GPU where there is one")
    return lambda model, precision, **optim: make_grpo(model, precision=precision, **optim)


def vector(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).to("cpu", torch.float64)


def read_weights(folder):
    return {name: weight for path in folder.glob("*.safetensors") for name, weight in load_file(path).items()}


def export(model, folder, *flags):
    assert main(["export", "--model", str(model), "--output_dir", str(folder), *flags]) == 0
    return read_weights(folder)


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)


@halves
def test_the_policys_mean_follows_updates_of_a_millionth(grpo_in, precision):
    """Under a constant gradient Adam moves each weight by the learning rate. To nearest, none would move at all."""
    model = tiny.make_model(hidden_size=256, intermediate_size=1024)
    for weight in model.parameters():
        weight.data.fill_(5 / 256)
    sharding = grpo_in(model, precision, learning_rate=1e-6, weight_decay=0, max_grad_norm=0).learner.sharding
    for group in sharding.optimizer.param_groups:
        group["lr"] = 1e-6
    for updates in range(1, 6):
        sharding.backward(sum(weight.float().sum() for weight in model.parameters()))
        sharding.update()
        assert {weight.dtype for weight in model.parameters()} == {DTYPES[precision]}
        assert 5 / 256 - vector(model.parameters()).mean().item() == pytest.approx(updates * 1e-6, rel=0.04)


@halves
def test_micro_batches_add_up_in_fp32(grpo_in, precision):
    """In either half precision, 4096 + 1 is 4096."""
    model = tiny.make_model()
    sharding = grpo_in(model, precision).learner.sharding
    for gradient in (4096, 1, 1, 1):
        sharding.backward(gradient * model.model.norm.weight[0].float())
    assert sharding.update() == 4099


def test_an_overflow_is_repeated_at_a_lower_scale(grpo_in):
    model = tiny.make_model()
    groups = make_groups(model)
    groups = with_advantages_times(groups, 1000)
    plain_loss(model, groups).backward()
    expected = tiny.take_gradient(model)
    grpo = grpo_in(model, "fp16", max_grad_norm=0)
    figures = grpo.learn(groups, 0)
    assert figures["skipped_updates"] == 0
    assert figures["loss_scale"] * expected.abs().max() < 2**16  # fp16 ends there
    moments = saved_state(grpo.learner)["optimizer"].values()
    assert tiny.relative_error(vector(one["exp_avg"] for one in moments), 0.1 * expected) < 0.02
    assert {one["step"].item() for one in moments} == {1}


def test_the_loss_scale_keeps_a_gradient_that_fp16_would_lose(grpo_in):
    model = tiny.make_model()
    groups = make_groups(model)
    groups = with_advantages_times(groups, 1e-6)
    plain_loss(model, groups).backward()
    expected = tiny.take_gradient(model)
    grpo = grpo_in(model, "fp16")
    batch = mini_batch(groups, LossConfig(), 64)
    grpo.learner._loss_scale = LossScale(1)
    grpo.learner.forward_backward(batch.samples, grpo._loss(batch))
    grpo.learner._loss_scale = LossScale()
    assert tiny.relative_error(tiny.take_gradient(model).cpu(), expected) > 0.5
    grpo.learn(groups, 0)
    moments = saved_state(grpo.learner)["optimizer"].values()
    assert tiny.relative_error(vector(one["exp_avg"] for one in moments), 0.1 * expected) < 0.02


def test_a_gradient_that_no_scale_makes_finite_is_skipped_once(grpo_in):
    model = tiny.make_model()
    groups = make_groups(model)
    grpo = grpo_in(model, "fp16")
    before = copy.deepcopy(model.state_dict())
    model.model.norm.weight.register_hook(lambda gradient: gradient * math.inf)
    figures = grpo.learn(groups, 0)
    assert (figures["skipped_updates"], figures["loss_scale"]) == (1, 2**16)
    assert_same_bits(model.state_dict(), before)


def test_the_loss_scale_doubles_after_200_good_updates():
    scales = [LossScale(8)]
    for _ in range(400):
        scales.append(scales[-1].after_update())
    assert [scale.value for scale in scales] == [8] * 200 + [16] * 200 + [32]


@pytest.mark.parametrize(("has_bf16", "expected"), [(True, "bf16"), (False, "fp16")])
def test_auto_takes_fp16_on_a_card_without_bf16(monkeypatch, has_bf16, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16 or including_emulation)
    assert best_precision(torch.device("cuda")) == expected


@halves
@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "mamba", "xglm", "gpt_oss", "glm4_moe"])
def test_a_cast_model_has_the_dtypes_that_transformers_loads(kind, precision, tmp_path):
    """Rotary frequencies stay in fp32 and XGLM's positions do not. The last two list tensors to keep in fp32."""
    experts = {"gpt_oss": {"num_local_experts": 4}, "glm4_moe": {"n_routed_experts": 8, "moe_intermediate_size": 8}}
    tiny.make_model(kind, **experts.get(kind, {})).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    cast_model(model, DTYPES[precision])
    expected = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=DTYPES[precision])
    assert_same_bits(dict(model.named_buffers()), dict(expected.named_buffers()))
    assert [weight.dtype for weight in model.parameters()] == [weight.dtype for weight in expected.parameters()]


@halves
@pytest.mark.parametrize("rank", [0, 2])
def test_there_is_one_policy(tiny_model, tmp_path, precision, rank):
    run = tmp_path / "run"
    trainer = train(tiny_model, run, precision=precision, lora={"rank": rank})
    sharding = trainer._learner.sharding
    masters = RunFolder(run).checkpoints.load(2)["learner"]["weights"]
    assert {master.dtype for master in masters.values()} == {torch.float32}
    policy = {name: rounded(master, DTYPES[precision], name) for name, master in masters.items()}
    assert_same_bits(sharding.trained, policy)

    final = read_weights(run / "final")
    assert {weight.dtype for weight in final.values()} == {DTYPES[precision]}
    assert rank or AutoConfig.from_pretrained(run / "final").dtype == DTYPES[precision]
    assert_same_bits(export(run, tmp_path / "out", "--merge", str(not rank)), final)
    for stored in (run, run / "final"):
        assert_same_bits(StoredPolicy(str(stored)).load(precision).state_dict(), sharding.policy.state_dict())
        in_fp32 = StoredPolicy(str(stored)).load("fp32").state_dict()
        assert_same_bits({name: in_fp32[name] for name in policy}, {name: one.float() for name, one in policy.items()})

    (tmp_path / "vllm").mkdir()
    to_vllm = (
        AdapterDelivery(sharding, FolderTransit(tmp_path / "vllm"))
        if rank
        else FileDelivery(Export(sharding), tmp_path / "vllm")
    )
    to_vllm.stage("grpo-2")
    assert_same_bits(read_weights(tmp_path / "vllm/grpo-2"), final)
    (tmp_path / "ray").mkdir()
    TrainedDelivery(sharding, tmp_path / "ray").stage("grpo-2")
    assert_same_bits(read_weights(tmp_path / "ray/grpo-2"), policy)


@halves
@pytest.mark.parametrize("rank", [0, 2])
def test_a_resume_is_bit_for_bit(tiny_model, tmp_path, precision, rank, monkeypatch):
    monkeypatch.setattr("grpo.learner.loss_scale._GROWTH_INTERVAL", 2)
    settings = {"precision": precision, "lora": {"rank": rank}, "loss": {"beta": 0.1}}
    train(tiny_model, tmp_path / "whole", max_steps=4, **settings)
    train(tiny_model, tmp_path / "parts", max_steps=3, **settings)
    train(tiny_model, tmp_path / "parts", max_steps=4, resume=True, **settings)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    scales = {row.get("loss_scale") for row in metrics(tmp_path / "whole")}
    assert len(scales) > 1 if precision == "fp16" else scales == {None}


@pytest.mark.parametrize("rank", [0, 2])
def test_an_fp32_run_stays_so_and_exports_to_bf16_without_bias(tmp_path, rank):
    """Its base is on bf16's grid, as a published one is, and it learns far less than a step of that grid."""
    model = tiny.make_model(hidden_size=256, intermediate_size=1024)
    for weight in model.parameters():
        weight.data = (weight.data / 10).bfloat16().float()
    model.save_pretrained(tmp_path / "base")
    tiny.make_tokenizer().save_pretrained(tmp_path / "base")
    run = tmp_path / "run"
    train(tmp_path / "base", run, lora={"rank": rank}, max_steps=1, optim={"learning_rate": 1e-5 if rank else 1e-6})
    exact = export(run, tmp_path / "exact")
    assert {weight.dtype for weight in (*exact.values(), *read_weights(run / "final").values())} == {torch.float32}
    half = export(run, tmp_path / "half", "--precision", "bf16")
    assert AutoConfig.from_pretrained(tmp_path / "half").dtype == torch.bfloat16
    assert_same_bits(export(run / "final", tmp_path / "from-final", "--precision", "bf16"), half)
    start = vector(model.state_dict()[name] for name in exact)
    learned = vector(exact.values()) - start
    kept = vector(half[name] for name in exact) - start
    assert (kept @ learned / (learned @ learned)).item() == pytest.approx(1, abs=0.05)


def test_a_merged_adapter_is_the_sum_of_the_policys_values(tiny_model, tmp_path):
    lora = {"rank": 1, "alpha": 2, "target_modules": ["up_proj"]}
    model = train(tiny_model, tmp_path / "run", precision="bf16", lora=lora).model.cpu()
    layer = model.get_base_model().model.layers[0].mlp.up_proj
    update = layer.lora_B["default"].weight.float() @ layer.lora_A["default"].weight.float()
    name = "model.layers.0.mlp.up_proj.weight"
    expected = rounded(layer.base_layer.weight.float() + 2 * update, torch.bfloat16, f"model.{name}")
    merged = export(tmp_path / "run", tmp_path / "out")
    assert_same_bits(merged[name], expected)
    assert_same_bits(merged["model.norm.weight"], model.get_base_model().model.norm.weight)
    assert_same_bits(export(tmp_path / "run/final", tmp_path / "from-final"), merged)


def test_an_older_checkpoint_takes_its_precision_from_its_run_and_fp32_gives_the_masters(tiny_model, tmp_path):
    run = tmp_path / "run"
    train(tiny_model, run, precision="bf16", max_steps=1)
    masters = RunFolder(run).checkpoints.load(1)["learner"]["weights"]
    masters = {name.removeprefix("model."): master.clone() for name, master in masters.items()}
    assert_same_bits(export(run, tmp_path / "masters", "--precision", "fp32"), masters)
    file = run / "checkpoints/step-1/state.json"
    document = json.loads(file.read_text())
    del document["state"]["precision"]
    document["state"]["config"]["precision"] = "auto"
    file.write_text(json.dumps(document))
    file.with_name("checksums.json").unlink()
    assert_same_bits(export(run, tmp_path / "beside"), read_weights(run / "final"))
    shutil.copytree(file.parent, tmp_path / "moved")
    assert_same_bits(export(tmp_path / "moved", tmp_path / "alone"), masters)
