"""`grpo export`, read back by plain transformers and PEFT."""

import json

import pytest
import torch
import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from grpo import GRPOConfig, Learner
from grpo.cli import main
from grpo.models.card import write_model_card
from grpo.models.rounding import rounded
from tests import tiny
from tests.runs import read_lines, rollouts, train


def export(model, folder, *flags):
    return main(["export", "--model", str(model), "--output_dir", str(folder), *flags])


@torch.no_grad()
def assert_sampled_step_2(model, run, tolerance=1e-4):
    for row in (row for row in rollouts(run) if row["step"] == 2):
        expected = tiny.plain_logprobs(model, row["prompt_ids"], row["completion_ids"])
        assert row["logprobs"] == pytest.approx(expected.tolist(), abs=tolerance)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen2", {}),
        ("qwen2", {"lora": {"rank": 2}, "loading": {"added_tokens": ["Question"]}}),
        ("qwen2", {"lora": {"rank": 2, "modules_to_save": ["lm_head"]}}),
        pytest.param("qwen2", {"lora": {"rank": 2, "target_modules": ["lm_head"]}}, marks=pytest.mark.slow),
        ("llama", {"lora": {"rank": 2, "use_dora": True}, "loading": {"quantization": "nf4", "added_tokens": ["Qu"]}}),
        ("gpt2", {"lora": {"rank": 2}, "loading": {"quantization": "int8"}}),
    ],
)
def test_a_merged_checkpoint_is_the_policy_of_its_step(kind, settings, tmp_path):
    """Qwen2's and GPT-2's heads are tied, and GPT-2's layers are transposed."""
    tiny.make_model(kind, hidden_size=64, intermediate_size=64).save_pretrained(base := tmp_path / "base")
    tiny.make_tokenizer().save_pretrained(base)
    run, out = tmp_path / "run", tmp_path / "out"
    train(base, run, save_steps=1, **settings)
    assert export(run / "checkpoints/step-1", out) == 0
    assert not (out / "adapter_config.json").exists()
    assert "quantization_config" not in json.loads((out / "config.json").read_text())
    assert_sampled_step_2(AutoModelForCausalLM.from_pretrained(out), run)
    assert "up to step 1." in (out / "README.md").read_text()


@pytest.mark.parametrize("is_live", [False, True])
def test_an_adapter_and_a_tokenizer_given_from_python_are_in_the_checkpoint(tiny_model, is_live, tmp_path):
    adapter, tokenizer = (
        LoraConfig(r=3, target_modules=["up_proj"], alpha_pattern={"up_proj": 5}),
        tiny.make_tokenizer(),
    )
    tokenizer.chat_template = "{{ messages[0].content }}!"
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), adapter, "mine") if is_live else tiny_model
    arguments = {"processing_class": tokenizer, "peft_config": None if is_live else adapter}
    run, out = tmp_path / "run", tmp_path / "out"
    train(model, run, arguments=arguments, save_steps=1)
    (run / "checkpoints/step-1").rename(tmp_path / "moved")
    assert export(tmp_path / "moved", out, "--merge", "false") == 0
    assert_sampled_step_2(AutoPeftModelForCausalLM.from_pretrained(out), run)
    assert AutoTokenizer.from_pretrained(out).chat_template == tokenizer.chat_template
    assert ModelCard.load(out / "README.md").data.library_name == "peft"
    assert (run / "final/adapter_config.json").exists()


def test_eval_samples_from_the_quantised_base_with_the_added_tokens(tiny_model, tmp_path):
    loading = {"quantization": "int8", "added_tokens": ["Question"]}
    model = train(tiny_model, tmp_path / "run", loading=loading, lora={"rank": 2}, max_steps=1).model.train()
    (tmp_path / "rows.json").write_text(json.dumps([{"prompt": "Question", "answer": "1"}]))
    flags = {"model": tmp_path / "run", "data.path": tmp_path / "rows.json", "output_dir": tmp_path / "eval"}
    flags |= {"data.chat": False, "precision": "fp32", "scoring.workers": 0, "rewards": "tests.runs:low_ids"}
    flags |= {"rollout.temperature": 0, "rollout.group_size": 1, "rollout.max_completion_length": 6}
    assert main(["eval", *(f"--{name}={value}" for name, value in flags.items())]) == 0
    ids = read_lines(tmp_path / "eval/responses.jsonl")[0]["completion_ids"]
    assert tiny.plain_distributions(model, [tiny.BOS, 260], ids).argmax(-1).tolist() == ids


def test_a_model_with_no_name_is_rebuilt(tmp_path):
    model = tiny.make_model("gemma")
    train(model, tmp_path / "run", arguments={"processing_class": tiny.make_tokenizer()}, max_steps=1)
    assert export(tmp_path / "run", tmp_path / "out", "--precision", "bf16") == 0
    found = AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()
    assert all(
        found[name].equal(rounded(weight, torch.bfloat16, f"model.{name}")) for name, weight in model.named_parameters()
    )


def test_a_learners_save_exports_though_it_has_no_settings(tiny_model, tmp_path):
    learner = Learner(tiny_model, GRPOConfig(precision="fp32"))
    learner.save(tmp_path / "saved")
    assert export(tmp_path / "saved", tmp_path / "out") == 0
    ids = torch.arange(9)[None]
    found = AutoModelForCausalLM.from_pretrained(tmp_path / "out")(ids).logits
    torch.testing.assert_close(found, AutoModelForCausalLM.from_pretrained(tiny_model)(ids).logits)


def test_a_run_and_its_final_folder_export(tiny_model, tmp_path):
    trainer = train(tiny_model, run := tmp_path / "run", lora={"rank": 2}, max_steps=1)
    ids = torch.arange(9)[None]
    for path in (run, run / "final"):
        (out := tmp_path / f"from-{path.name}").mkdir()
        assert export(path, out) == 0
        found = AutoModelForCausalLM.from_pretrained(out)(ids).logits
        torch.testing.assert_close(found, trainer.model(ids).logits, atol=1e-4, rtol=0)


def test_mistakes_are_named_and_nothing_is_overwritten(tiny_model, tmp_path, capsys):
    (mine := tmp_path / "notes.txt").write_text("mine")
    for arguments, message in [
        ((tiny_model, tmp_path), "not an empty folder"),
        ((tiny_model, mine), "not an empty folder"),
        ((tiny_model, mine / "out"), "not a folder that can be written to"),
        ((tiny_model, tmp_path / "out", "--merge", "false"), "is a whole model"),
        ((tmp_path / "gone", tmp_path / "out"), "there is no folder"),
    ]:
        assert export(*arguments) == 2
        assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [mine] and mine.read_text() == "mine"


def test_a_card_shows_text_as_text_and_names_no_folder(tmp_path):
    name = "<b>*a*</b> [b](c) `d` _e_ &amp; f|g"
    config = {"model": "us/base", "data": {"path": "/private/rows.jsonl"}, "loading": {"added_tokens": ["<a|b>"]}}
    rows = [{"step": 0, "eval/reward": 0.25}, {"step": 1, "reward": None}, {"step": 2, "reward": 0.5}]
    write_model_card(tmp_path, config, rows, model_name=f"{name}\n# h", tags=["x: y\n---"])
    _, header, body = f"\n{(tmp_path / 'README.md').read_text()}".split("\n---\n")
    header, page = yaml.safe_load(header), MarkdownIt().enable("table").render(body)
    assert (header["base_model"], header["tags"]) == ("us/base", ["grpo", "x: y\n---"]) and "datasets" not in header
    assert "<h1>&lt;b&gt;*a*&lt;/b&gt; [b](c) `d` _e_ &amp;amp; f|g # h</h1>" in page
    assert "<td>['&lt;a|b&gt;']</td>" in page and "<td>0.5 at step 2</td>" in page
    assert "private" not in page
