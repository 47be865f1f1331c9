"""Whether an adapter goes to vLLM as it is or merged, and what each way sends."""

import copy
import subprocess
from pathlib import Path

import numpy as np
import peft
import pytest
import torch

from grpo.models.adapters import lora_config
from grpo.models.config import LoadingConfig, LoraConfig
from grpo.models.dequantized import DequantizedWeights
from grpo.models.export import Export
from grpo.models.inspection import inspect_model
from grpo.models.loading import load_model
from grpo.models.policy import Policy
from grpo.models.weights import Weights, check_complete, written_shapes
from grpo.records import Sample
from grpo.rollout.engines.vllm.delivery import AdapterDelivery
from grpo.rollout.engines.vllm.hosts import serve_command
from grpo.rollout.engines.vllm.merged import MergedWeights
from grpo.rollout.engines.vllm.transit import FolderTransit
from grpo.runtime.errors import UserError
from tests import tiny
from tests.servers import CPU_VLLM, make_plan
from tests.tiny_vision import make_vlm


def default_adapter(model):
    return lora_config(LoraConfig(rank=8), model)


def plan_on_gpu(model, adapter, **vllm):
    return make_plan(model, adapter, "cuda:0", "bf16", vllm={"urls": ["127.0.0.1:1"], **vllm})


@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen3_5_moe_text", "gpt_oss"])
def test_the_default_adapter_on_experts_goes_as_it_is_to_a_gpu(kind):
    model = tiny.make_model(kind)
    plan = plan_on_gpu(model, default_adapter(model))
    assert "--max-lora-rank 8 --enable-mixed-moe-lora-format" in " ".join(serve_command(plan, ["0"], "m", 0.5))


def test_the_rank_is_the_one_that_peft_gives_the_experts():
    """It takes the dense names to mean the fused projection, and doubles that one's rank."""
    adapter = peft.LoraConfig(r=8, target_modules=["gate_proj", "up_proj", "down_proj"])
    assert plan_on_gpu(tiny.make_model("qwen3_moe"), adapter).lora_rank == 16


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("gpt2", {}, "no LoRA for gpt2"),
        ("deepseek_v3", {"target_modules": ["kv_b_proj"]}, "kv_b_proj"),
        ("qwen3_moe", {"target_modules": "all-linear"}, "gate.weight"),
        ("qwen3_moe", {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}, "experts.gate_up_proj"),
        ("llama", {"init_lora_weights": "pissa"}, "changes the base weights"),
        ("llama", {"use_dora": True}, "no DoRA"),
        ("llama", {"trainable_token_indices": [3]}, "trained embeddings"),
        ("llama", {"modules_to_save": ["model.norm"]}, "whole modules"),
        ("qwen2", {"bias": "all"}, "biases"),
    ],
)
def test_what_vllm_would_drop_is_merged_unless_that_is_forbidden(kind, settings, reason):
    model = tiny.make_model(kind)
    plan = plan_on_gpu(model, peft.LoraConfig(**settings), delivery="files")  # `auto` depends on what is installed
    assert (plan.delivery, plan.merges_adapter) == ("files", True)
    with pytest.raises(UserError, match=f"{reason}.*merge_adapter is false"):
        plan_on_gpu(model, peft.LoraConfig(**settings), merge_adapter=False)


def test_an_adapter_on_tied_embeddings_is_not_merged():
    model = tiny.make_model(tie_word_embeddings=True)
    with pytest.raises(UserError, match="tied embeddings cannot be merged"):
        plan_on_gpu(model, peft.LoraConfig(target_modules=["lm_head"]), merge_adapter=True)


@pytest.mark.filterwarnings("ignore:.*ensure_weight_tying")
def test_tied_embeddings_that_are_trained_apart_are_not_merged():
    model = tiny.make_model(tie_word_embeddings=True)
    with pytest.raises(UserError, match="trains the tied embeddings and head apart"):
        plan_on_gpu(model, peft.LoraConfig(modules_to_save=["embed_tokens", "lm_head"]))


@pytest.mark.parametrize("is_merged", [False, True])
def test_gpt_oss_is_never_sent_all_its_weights(is_merged):
    model = tiny.make_model("gpt_oss")
    with pytest.raises(UserError, match="keeps the old experts"):
        plan_on_gpu(model, default_adapter(model) if is_merged else None, merge_adapter=True)


def test_on_text_an_adapter_goes_as_it_is_without_its_layers_in_the_tower(tmp_path):
    model, _ = make_vlm("gemma3")
    model.save_pretrained(tmp_path / "base")
    adapter = peft.LoraConfig(target_modules=["q_proj"])
    source = inspect_model(str(tmp_path / "base"), tiny.make_tokenizer())
    assert plan_on_gpu(source, adapter).delivery == "lora"
    model = peft.get_peft_model(model, adapter)
    AdapterDelivery(Weights(Policy(model)), FolderTransit(tmp_path)).stage("version")
    adapted = [name for name, _ in model.named_parameters() if ".lora_" in name]
    in_text_model = [name.replace(".default", "") for name in adapted if "language_model" in name]
    assert sorted(written_shapes(tmp_path / "version")) == sorted(in_text_model)
    assert 0 < len(in_text_model) < len(adapted)


def test_on_text_an_adapter_that_is_only_in_the_tower_is_refused(tmp_path):
    make_vlm("gemma3")[0].save_pretrained(tmp_path)
    with pytest.raises(UserError, match="only on a vision tower"):
        plan_on_gpu(inspect_model(str(tmp_path), tiny.make_tokenizer()), peft.LoraConfig(target_modules=["fc1"]))


def test_targets_that_match_nothing_are_the_users_mistake():
    with pytest.raises(UserError, match="no_such_proj"):
        plan_on_gpu(tiny.make_model(), peft.LoraConfig(target_modules=["no_such_proj"]))


def adapted(kind, adapter=None):
    model = tiny.make_model(kind)
    return tiny.shake(peft.get_peft_model(model, adapter or default_adapter(model)), 0.2)


@pytest.mark.parametrize(
    ("kind", "adapter"),
    [
        ("qwen3_moe", None),
        ("gpt_oss", None),
        ("gpt2", None),
        ("qwen3_moe", peft.LoraConfig(target_modules="all-linear", use_rslora=True)),
        ("llama", peft.LoraConfig(target_modules=["embed_tokens", "lm_head"])),
        ("llama", peft.LoraConfig(target_modules=["embed_tokens", "k_proj", "down_proj"], use_dora=True)),
        ("gpt2", peft.LoraConfig(target_modules=["c_attn", "c_proj"], use_dora=True, fan_in_fan_out=True)),
        ("llama", peft.LoraConfig(trainable_token_indices={"embed_tokens": [3, 7], "lm_head": [5]})),
        ("qwen2", peft.LoraConfig(modules_to_save=["model.norm", "gate_proj"], bias="all")),
    ],
)
def test_merged_weights_are_those_that_peft_merges(kind, adapter):
    model = adapted(kind, adapter)
    before = copy.deepcopy(model.state_dict())
    pieces = Export(MergedWeights(Weights(Policy(model)))).pieces()
    found = {name: weight.clone() for piece in pieces for name, weight in piece.items()}
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    pieces = Export(Weights(Policy(model.merge_and_unload()))).pieces()
    torch.testing.assert_close(found, {name: weight for piece in pieces for name, weight in piece.items()})


def exported(weights):
    export = Export(weights)
    found = {name: weight for piece in export.pieces() for name, weight in piece.items()}
    check_complete({name: tuple(weight.shape) for name, weight in found.items()}, export.outline())
    return found


def test_in_bf16_merging_keeps_a_change_smaller_than_the_rounding():
    """Weights of 1 have a step of 1/128, and the adapter adds a tenth of that."""
    model = peft.get_peft_model(tiny.make_model(), peft.LoraConfig(r=1, lora_alpha=1, target_modules=["up_proj"]))
    layer = model.get_base_model().model.layers[0].mlp.up_proj
    layer.base_layer.weight.data.fill_(1)
    layer.lora_A["default"].weight.data.fill_(1 / 128)
    layer.lora_B["default"].weight.data.fill_(0.1)
    merged = exported(MergedWeights(Weights(Policy(model.bfloat16(), "bf16"))))["model.layers.0.mlp.up_proj.weight"]
    assert (merged.float().mean().item() - 1) * 128 == pytest.approx(0.1, abs=0.03)


@pytest.mark.parametrize(("kind", "quantization"), [("llama", "nf4"), ("llama", "int8"), ("gpt2", "nf4")])
def test_a_quantised_policy_is_sent_as_the_values_that_it_computes_with(tmp_path, device, kind, quantization):
    """A plain model that holds what is sent gives the learner's log-probs."""
    plain = tiny.make_model(kind)
    plain.save_pretrained(tmp_path)
    source = inspect_model(str(tmp_path), tiny.make_tokenizer(), LoadingConfig(quantization=quantization))
    model = tiny.shake(load_model(source, peft.LoraConfig(target_modules="all-linear"), "fp32").to(device), 0.1)
    weights = Weights(tiny.make_policy(model))
    sent = exported(MergedWeights(DequantizedWeights(weights)))
    assert sent.keys() == exported(Weights(Policy(plain))).keys()
    plain.load_state_dict(sent, strict=False)
    ids = np.arange(40, dtype=np.int32)
    expected = weights.logprobs(Sample(ids, loss_mask=ids > 0), 1.0)
    tolerance = 2e-4 if device == "cpu" else 5e-3  # a GPU's kernels round to TF32
    torch.testing.assert_close(tiny.plain_logprobs(plain, ids[:1], ids[1:]), expected, atol=tolerance, rtol=0)


# vLLM runs adapters on experts only on a GPU. This reads one as a server there does, up to the call of its kernel.
READ_WITH_VLLM = """
import sys
from types import SimpleNamespace as Fields
import torch
from vllm.lora.lora_model import LoRAModel
from vllm.lora.model_manager import LoRAModelManager
from vllm.lora.peft_helper import PEFTHelper

layer = "model.layers.1.mlp.experts"
modules = {"q_proj", "k_proj", "v_proj", "o_proj", "experts"}
for architecture, folder in zip(sys.argv[1::2], sys.argv[2::2]):
    config = PEFTHelper.from_local_dir(folder, 1024)
    adapter = LoRAModel.from_local_checkpoint(folder, modules, config, lora_model_id=1, device="cpu")
    for weights in adapter.loras.values():
        weights.optimize()
    manager = object.__new__(LoRAModelManager)
    manager.is_pooling_model = False
    manager.model = Fields(config=Fields(architectures=[architecture]))
    manager._convert_3d_to_2d_moe_lora(adapter, Fields(local_num_experts=4, global_num_experts=4, ep_rank=0), layer)
    weights = adapter.loras[layer]
    torch.save([b @ a for a, b in zip(weights.lora_a, weights.lora_b)], folder + "/gate_down_up.pt")
"""


@pytest.mark.slow
def test_vllms_own_loader_reads_each_experts_adapter_as_peft_means_it(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "1")
    doubled = peft.LoraConfig(r=4, target_modules=["gate_proj", "up_proj", "down_proj"], use_rslora=True)
    models = [adapted("qwen3_moe"), adapted("qwen3_moe", doubled), adapted("gpt_oss")]
    command = [Path(CPU_VLLM).with_name("python"), "-c", READ_WITH_VLLM]
    folders = [tmp_path / str(number) / "grpo-0" for number in range(len(models))]
    for model, folder in zip(models, folders, strict=True):
        folder.parent.mkdir()
        AdapterDelivery(Weights(Policy(model)), FolderTransit(folder.parent)).stage(folder.name)
        command += [type(model.get_base_model()).__name__, folder]
    subprocess.run(command, check=True)

    for model, folder in zip(models, folders, strict=True):
        outer = model.get_base_model().model.layers[1].mlp.experts
        down = outer.get_delta_weight("default")
        gate_up = outer.base_layer.get_delta_weight("default")
        if model.config.model_type == "gpt_oss":  # inputs come first, and gates alternate with up-projections
            expected = [gate_up.mT[:, ::2], down.mT, gate_up.mT[:, 1::2]]
        else:
            gate, up = gate_up.chunk(2, dim=1)
            expected = [gate, down, up]
        torch.testing.assert_close(torch.load(folder / "gate_down_up.pt"), expected)
