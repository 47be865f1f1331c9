"""Whether an adapter goes to vLLM as it is or merged, and what each way sends."""

import copy
import subprocess
from pathlib import Path

import peft
import pytest
import torch

from grpo.models.adapters import lora_config
from grpo.models.config import LoraConfig
from grpo.models.export import Export
from grpo.models.inspection import inspect_model
from grpo.models.policy import Policy
from grpo.models.weights import Weights, written_shapes
from grpo.rollout.engines.vllm.delivery import AdapterDelivery
from grpo.rollout.engines.vllm.hosts import serve_command
from grpo.rollout.engines.vllm.merged import MergedWeights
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
    ],
)
def test_what_vllm_would_drop_is_merged_unless_that_is_forbidden(kind, settings, reason):
    model = tiny.make_model(kind)
    plan = plan_on_gpu(model, peft.LoraConfig(**settings))
    assert (plan.delivery, plan.merges_adapter) == ("files", True)
    with pytest.raises(UserError, match=f"{reason}.*merge_adapter is false"):
        plan_on_gpu(model, peft.LoraConfig(**settings), merge_adapter=False)


def test_an_adapter_on_tied_embeddings_is_not_merged():
    model = tiny.make_model(tie_word_embeddings=True)
    with pytest.raises(UserError, match="tied embeddings cannot be merged"):
        plan_on_gpu(model, peft.LoraConfig(target_modules=["lm_head"]), merge_adapter=True)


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
    AdapterDelivery(Weights(Policy(model)), tmp_path).stage("version")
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
        AdapterDelivery(Weights(Policy(model)), folder.parent).stage(folder.name)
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
