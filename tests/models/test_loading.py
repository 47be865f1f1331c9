"""Added tokens, kinds of adapter, and revisions."""

import pytest
import torch
from huggingface_hub import constants
from peft import AutoPeftModelForCausalLM, IA3Config, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from grpo.models.checkpoints import StoredPolicy
from grpo.models.config import LoadingConfig
from grpo.models.inspection import inspect_model
from grpo.models.loading import load_model
from grpo.runtime.errors import UserError
from tests import tiny
from tests.runs import assert_same_run, make_trainer, rollouts, train

TOKENS = {"added_tokens": ["<think>", "</think>"]}
ROWS = [{"prompt": f"<think>{number}</think>"} for number in range(4)]
IDS = torch.tensor([[1, 260, 2, 261, 3]])


def saved(folder, kind="llama", tokenizer=None, **overrides):
    tiny.make_model(kind, **overrides).save_pretrained(folder)
    (tokenizer or tiny.make_tokenizer()).save_pretrained(folder)
    return str(folder)


def larger_tokenizer():
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(TOKENS["added_tokens"])
    return tokenizer


@torch.no_grad()
def new_rows(model):
    """Of the embeddings and the head, as the model applies them."""
    return model.get_input_embeddings()(torch.tensor([260, 261])), model.get_output_embeddings()(torch.eye(32))[:, 260:]


def test_a_new_token_starts_as_the_mean_of_the_others(tmp_path):
    """Phi's head has a bias."""
    folder, tokenizer = saved(tmp_path, "phi"), tiny.make_tokenizer()
    source = inspect_model(folder, tokenizer, LoadingConfig(**TOKENS))
    assert (len(tokenizer), len(source.tokenizer)) == (260, 262)
    assert source.tokenizer.decode([260], skip_special_tokens=True) == "<think>"
    old, new = (one(IDS[:, ::2]).logits for one in (tiny.make_model("phi"), load_model(source, None, "fp32")))
    torch.testing.assert_close(new, torch.cat([old, *[old.mean(-1, keepdim=True)] * 2], -1))


@pytest.mark.parametrize(
    ("is_tied", "lora"),
    [
        (False, {}),
        (False, {"rank": 2}),
        (True, {"rank": 2}),
        pytest.param(False, {"rank": 2, "modules_to_save": ["lm_head"]}, marks=pytest.mark.slow),
        pytest.param(True, {"rank": 2, "modules_to_save": ["embed_tokens", "lm_head"]}, marks=pytest.mark.slow),
    ],
)
def test_added_tokens_are_trained_and_saved(is_tied, lora, tmp_path):
    folder, run = saved(tmp_path / "model", tie_word_embeddings=is_tied), tmp_path / "run"
    trainer = make_trainer(folder, run, rows=ROWS, loading=TOKENS, lora=lora)
    before = new_rows(trainer.model)
    trainer.train()
    assert trainer._learner.sharding.policy.fast
    assert all((old != new).all() for old, new in zip(before, new_rows(trainer.model), strict=True))
    assert 260 in rollouts(run)[0]["prompt_ids"]
    assert AutoTokenizer.from_pretrained(run / "final").encode("</think>", add_special_tokens=False) == [261]
    plain = (AutoPeftModelForCausalLM if lora else AutoModelForCausalLM).from_pretrained(run / "final")
    for model in (plain, *(StoredPolicy(str(path)).load("fp32").model for path in (run, run / "final"))):
        torch.testing.assert_close(model(IDS).logits, trainer.model(IDS).logits)


def test_added_tokens_resume_and_go_on_in_a_new_run(tiny_model, tmp_path):
    """With a tied head and a KL term, for which the reference takes the place of weights that have two names."""
    settings = {"rows": ROWS, "loading": TOKENS, "lora": {"rank": 2}, "loss": {"beta": 0.1}}
    whole = train(tiny_model, tmp_path / "whole", **settings)
    train(tiny_model, tmp_path / "parts", **settings, max_steps=1)
    train(tiny_model, tmp_path / "parts", **settings, resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    again = make_trainer(tmp_path / "whole/final", tmp_path / "again", **settings)
    torch.testing.assert_close(again.model(IDS).logits, whole.model(IDS).logits)
    again.train()
    assert (new_rows(again.model)[0] != new_rows(whole.model)[0]).all()
    torch.testing.assert_close(
        StoredPolicy(str(tmp_path / "again")).load("fp32").model(IDS).logits, again.model(IDS).logits
    )
    with pytest.raises(UserError, match="'<more>' is new"):
        make_trainer(tmp_path / "whole/final", tmp_path / "more", loading={"added_tokens": ["<more>"]})


def test_a_larger_tokenizer_gets_embeddings_unless_the_model_came_with_it(tiny_model, tmp_path):
    source = inspect_model(tiny_model, larger_tokenizer())
    assert (source.rows, source.new_tokens) == (262, (260, 261))
    source = inspect_model(saved(tmp_path, tokenizer=larger_tokenizer()), larger_tokenizer())
    assert (source.rows, source.new_tokens) == (260, ())


def test_spare_rows_are_used(tmp_path):
    source = inspect_model(saved(tmp_path, vocab_size=300), None, LoadingConfig(**TOKENS))
    assert (source.rows, source.new_tokens) == (300, (260, 261))


def test_an_adapter_that_was_tuned_with_resized_embeddings_loads(tiny_model, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    model.resize_token_embeddings(262, pad_to_multiple_of=8, mean_resizing=False)
    (model := tiny.shake(get_peft_model(model, LoraConfig()), 0.1)).save_pretrained(
        tmp_path, save_embedding_layers=True
    )
    larger_tokenizer().save_pretrained(tmp_path)
    torch.testing.assert_close(load_model(inspect_model(tmp_path), None, "fp32")(IDS).logits, model(IDS).logits)


def test_the_lora_settings_reach_peft(tiny_model, tmp_path):
    lora = {"rank": 4, "alpha": 6, "use_rslora": True, "use_dora": True, "modules_to_save": ["norm"]}
    trainer = train(tiny_model, tmp_path, lora=lora)
    plain = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "final")
    layer = plain.get_base_model().model.layers[0].mlp.up_proj
    assert layer.scaling["default"] == 6 / 2 and layer.lora_magnitude_vector
    assert trainer._learner.sharding.policy.fast
    torch.testing.assert_close(plain(IDS[:, ::2]).logits, trainer.model(IDS[:, ::2]).logits)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora": {"rank": 2, "modules_to_save": ["embed_token"]}}, "no module 'embed_token'"),
        ({"lora": {"use_dora": True}}, "set lora.rank"),
        ({"loading": {"added_tokens": [""]}}, "at least 1 character"),
        ({"loading": {"revision": "v2"}}, "for a Hub id"),
        ({"loading": TOKENS, "arguments": {"peft_config": IA3Config()}}, "beside LoRA"),
    ],
)
def test_mistakes_are_named(tiny_model, settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        make_trainer(tiny_model, tmp_path, **settings)


def test_a_revision_is_loaded_and_remembered(tmp_path, monkeypatch):
    """From the Hub's cache, offline."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (refs := tmp_path / "models--us--tiny/refs").mkdir(parents=True)
    for seed, branch in enumerate(("main", "v2")):
        saved(refs.parent / "snapshots" / (commit := str(seed) * 40), seed=seed)
        (refs / branch).write_text(commit)
    trainer = train("us/tiny", tmp_path / "run", loading={"revision": "v2"}, lora={"rank": 2}, max_steps=1)
    assert trainer.model.lm_head.weight.equal(tiny.make_model(seed=1).lm_head.weight)
    ids = IDS[:, ::2]
    for path in ("run", "run/final"):
        model = StoredPolicy(str(tmp_path / path)).load("fp32").model
        torch.testing.assert_close(model(ids).logits, trainer.model(ids).logits)
    (refs / "v2").write_text("0" * 40)  # the branch moves
    with pytest.raises(UserError, match="trained over other weights"):
        StoredPolicy(str(tmp_path / "run")).load("fp32")


def test_a_weights_file_that_is_cut_short_is_named(tmp_path):
    weights = tmp_path / "model/model.safetensors"
    folder = saved(weights.parent)
    weights.write_bytes(weights.read_bytes()[:1000])
    with pytest.raises(UserError, match=r"Cannot load .*model\. SafetensorError"):
        make_trainer(folder, tmp_path / "run")


def test_no_layer_comes_from_the_hub(tmp_path, monkeypatch):
    """Transformers swaps the Hub's kernels into a model that it loads onto a GPU, as it does a quantised one."""
    folder = saved(tmp_path / "model")
    loaded = AutoModelForCausalLM.from_pretrained(folder, use_kernels=True)
    assert not make_trainer(loaded, tmp_path / "loaded").model.use_kernels
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda *_, **__: pytest.fail("it was kernelized"))
    assert not make_trainer(folder, tmp_path / "named").model.use_kernels
