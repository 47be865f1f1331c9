"""Which layers an adapter goes on."""

import peft
import pytest
import torch
from peft.tuners.lora import LoraLayer
from transformers import AutoConfig, AutoModelForImageTextToText

from grpo.models.adapters import lora_config
from grpo.models.config import LoraConfig
from tests.models.experts.mixtures import FAMILIES, make_mixture, with_lora
from tests.tiny import make_model

IDS = torch.arange(20)[None]


def adapted(model):
    """The rank on each adapted module or parameter, by its name in the base."""
    ranks = {}
    for path, layer in model.get_base_model().named_modules():
        if isinstance(layer, LoraLayer):
            parts = [path.replace(".base_layer", ""), getattr(layer, "parameter_name", None)]
            ranks[".".join(filter(None, parts))] = layer.r["default"]
    return ranks


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_default_adapts_experts_and_linear_layers_but_no_router(kind):
    base = make_mixture(kind)
    linear = [path for path, layer in base.named_modules() if isinstance(layer, torch.nn.Linear)]
    expected = {path for path in linear if not path.endswith(("lm_head", "router.proj", "shared_expert_gate"))}
    stacks = {
        name for name, _ in base.named_parameters() if name.endswith(("experts.gate_up_proj", "experts.down_proj"))
    }
    assert stacks
    assert adapted(with_lora(base)) == dict.fromkeys(expected | stacks, 4)


def test_a_deep_models_adapter_keeps_its_ranks_through_saves_and_loads_by_peft(tmp_path):
    """PEFT shortens a long list of targets, and on loading takes DeepSeek's `gate_proj` for its experts."""
    model = with_lora(make_mixture("deepseek_v3", num_hidden_layers=4))
    expected = model(IDS).logits
    for _ in range(2):
        model.save_pretrained(tmp_path)
        model = peft.PeftModel.from_pretrained(make_mixture("deepseek_v3", num_hidden_layers=4), tmp_path)
        torch.testing.assert_close(model(IDS).logits, expected)


def test_a_dense_model_gets_what_all_linear_gives():
    assert lora_config(LoraConfig(rank=4), make_model()).target_modules == "all-linear"


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("mamba", {}), ("jamba", {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1})],
)
def test_every_default_adapter_on_mamba_gets_a_gradient(kind, settings):
    model = with_lora(make_model(kind, **settings))
    model(IDS, use_cache=False).logits.sum().backward()
    assert all(weight.grad is not None for weight in model.parameters() if weight.requires_grad)
    assert not any("router" in name for name in adapted(model))


def test_the_default_stays_in_the_text_model_unless_it_is_given_towers():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("gemma3", text_config=sizes | {"vocab_size": 32}, vision_config=sizes)

    def parts_adapted(with_tower):
        model = AutoModelForImageTextToText.from_config(config)
        towers = [model.model.vision_tower] if with_tower else []
        names = adapted(peft.get_peft_model(model, lora_config(LoraConfig(rank=2), model, towers)))
        return {name.split(".")[1] for name in names}

    assert parts_adapted(with_tower=False) == {"language_model"}
    assert parts_adapted(with_tower=True) == {"language_model", "vision_tower"}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["q_proj"], {"self_attn.q_proj"}),
        (["q_proj", "experts.down_proj"], {"self_attn.q_proj", "mlp.experts.down_proj"}),
        (["gate_up_proj"], {"mlp.experts.gate_up_proj"}),
    ],
)
def test_named_targets_are_all_that_is_adapted(names, expected):
    model = with_lora(make_mixture("gpt_oss"), target_modules=names)
    assert {name.split(".", 3)[3] for name in adapted(model)} == expected


def test_dora_says_that_it_leaves_the_routed_experts_out(capsys):
    model = with_lora(make_mixture("qwen3_5_moe_text"), use_dora=True)
    assert not any(".experts." in name for name in adapted(model))
    assert "routed experts are not adapted" in " ".join("".join(capsys.readouterr()).split())
