"""Whole runs of a mixture of experts: what they log and save, resume, export and refuse."""

import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM

from grpo.models import adapters
from grpo.runtime.errors import UserError
from tests import tiny
from tests.models.experts.mixtures import each_family, make_mixture
from tests.models.test_standalone import assert_sampled_step_2, export
from tests.runs import assert_same_run, make_trainer, metrics, train

LORA = {"lora": {"rank": 2}}


def saved(kind, folder):
    make_mixture(kind).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return folder


@each_family("qwen3_moe")
def test_the_adapter_that_sampled_loads_in_peft_and_merges(kind, tmp_path):
    run = tmp_path / "run"
    train(saved(kind, tmp_path / "base"), run, save_steps=1, loss={"beta": 0.1}, **LORA)
    first, second = metrics(run)
    assert first["kl"] == pytest.approx(0, abs=1e-8)
    assert second["kl"] > 1e-6
    assert first["experts/max_load"] >= 1

    assert export(run / "checkpoints/step-1", tmp_path / "adapter", "--merge", "false") == 0
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "adapter")
    assert all(weight.any() for name, weight in adapted.named_parameters() if ".experts." in name and "lora_B" in name)
    assert_sampled_step_2(adapted, run)
    assert export(run / "checkpoints/step-1", tmp_path / "merged") == 0
    assert_sampled_step_2(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), run)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_a_run_whose_default_was_all_linear_resumes_with_its_own_adapter(kind, tmp_path, monkeypatch):
    base = saved(kind, tmp_path / "base")
    with monkeypatch.context() as earlier:
        earlier.setattr(adapters, "default_targets", lambda *_: {"target_modules": "all-linear"})
        train(base, tmp_path / "whole", **LORA)
        train(base, tmp_path / "cut", max_steps=1, **LORA)
    make_trainer(base, tmp_path / "cut", **LORA).train(resume_from_checkpoint=True)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


def test_quantisation_is_refused_before_any_weights_load(tmp_path):
    base = saved("qwen3_moe", tmp_path / "base")
    (base / "model.safetensors").unlink()
    share = 2 * 4 * 3 * 32 * 16 / make_mixture("qwen3_moe").num_parameters()
    with pytest.raises(UserError, match=f"nf4 cannot quantise this model's experts, which are {share:.0%} of its"):
        make_trainer(base, tmp_path / "run", loading={"quantization": "nf4"}, **LORA)


def test_the_refusal_of_mxfp4_does_not_recommend_nf4(tmp_path):
    base = saved("gpt_oss", tmp_path / "base")
    config = make_mixture("gpt_oss").config
    config.quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained(base)
    with pytest.raises(UserError, match=r"quantised by mxfp4.*Take a bf16 version") as refusal:
        make_trainer(base, tmp_path / "run", **LORA)
    assert "nf4" not in str(refusal.value).removeprefix(str(base))
