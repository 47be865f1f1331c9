"""Real servers for a mixture of experts and for hybrids, against plain transformers."""

import copy

import pytest
import safetensors.torch
from peft import get_peft_model
from transformers import AutoModelForCausalLM

from grpo.models.adapters import lora_config
from grpo.models.config import LoraConfig
from grpo.rollout.engines.vllm.delivery import FileDelivery
from grpo.runtime.errors import RunError, UserError
from tests import tiny
from tests.servers import assert_updates_arrive, make_plan, own_server, running, save_model

pytestmark = pytest.mark.slow

# vLLM reads sizes that published configs have and transformers does without.
LFM2 = {
    "block_auto_adjust_ff_dim": False,
    "block_dim": 64,
    "conv_dim": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


def with_default_adapter(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    adapter = lora_config(LoraConfig(rank=4), model)
    return get_peft_model(model, copy.deepcopy(adapter)), adapter


class TestMixture:
    """The class shares one server, whose weights each test replaces."""

    @pytest.fixture(scope="class")
    @classmethod
    def served(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("mixture")
        base = save_model(folder / "base", "qwen3_moe", moe_intermediate_size=32)
        with own_server(base, folder / "log") as url:
            yield base, {"urls": [url]}

    def test_all_weights(self, served, tmp_path):
        base, vllm = served
        assert_updates_arrive(make_plan(base, vllm=vllm), AutoModelForCausalLM.from_pretrained(base), tmp_path)

    def test_an_adapter_on_the_experts_arrives_merged(self, served, tmp_path):
        base, vllm = served
        model, adapter = with_default_adapter(base)
        plan = make_plan(base, adapter, vllm=vllm)
        assert plan.merges_adapter
        assert_updates_arrive(plan, model, tmp_path, updates=2)

    def test_one_expert_that_is_left_behind_fails_the_probe(self, served, tmp_path, monkeypatch):
        base, vllm = served
        model = AutoModelForCausalLM.from_pretrained(base)
        name = "model.layers.0.mlp.experts.1.down_proj.weight"
        old = model.model.layers[0].mlp.experts.down_proj[1].detach().clone()
        send = FileDelivery.send

        async def stale(self, server, label):
            for path in (self._folder / label).iterdir():
                tensors = safetensors.torch.load(path.read_bytes())
                if name in tensors:
                    safetensors.torch.save_file(tensors | {name: old}, path)
            await send(self, server, label)

        with running(make_plan(base, vllm=vllm), model, tmp_path) as (loop, engine):
            monkeypatch.setattr(FileDelivery, "send", stale)
            tiny.shake(model, 0.01)
            with pytest.raises(RunError, match="is not running version 1 of the weights"):
                loop.run(engine.update(1))


class TestHybrid:
    """LFM2, on one server that has no LoRA for `w2`. The adapters come first, since they need its base unchanged."""

    @pytest.fixture(scope="class")
    @classmethod
    def served(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("hybrid")
        base = save_model(folder / "base", "lfm2", **LFM2)
        all_but_one = ["--lora-target-modules", "qkv_proj", "in_proj", "out_proj", "w13"]
        with own_server(base, folder / "log", with_default_adapter(base)[1], vllm={"extra_args": all_but_one}) as url:
            yield base, {"urls": [url]}

    def test_an_adapter(self, served, tmp_path):
        base, vllm = served
        model = AutoModelForCausalLM.from_pretrained(base)
        targets = ["q_proj", "k_proj", "v_proj", "in_proj", "out_proj", "w1", "w3"]
        adapter = lora_config(LoraConfig(rank=4, target_modules=targets), model)
        plan = make_plan(base, adapter, vllm=vllm)
        assert plan.delivery == "lora"
        assert_updates_arrive(plan, get_peft_model(model, adapter), tmp_path)

    def test_a_layer_whose_adapter_it_ignores_is_named_at_the_start(self, served, tmp_path):
        base, vllm = served
        model, adapter = with_default_adapter(base)
        refusal = pytest.raises(UserError, match=r"ignores the adapter on model\.layers\.0\.feed_forward\.w2")
        with refusal, running(make_plan(base, adapter, vllm=vllm), model, tmp_path):
            pass

    def test_all_weights(self, served, tmp_path):
        base, vllm = served
        assert_updates_arrive(make_plan(base, vllm=vllm), AutoModelForCausalLM.from_pretrained(base), tmp_path)


def test_granite_with_mamba_layers_and_experts_takes_its_adapter_merged(tmp_path):
    """On a server that the engine starts."""
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 1, "mamba_d_head": 32, "mamba_d_state": 16}
    base = save_model(tmp_path / "base", "granitemoehybrid", **sizes)
    model, adapter = with_default_adapter(base)
    assert_updates_arrive(make_plan(base, adapter), model, tmp_path)
