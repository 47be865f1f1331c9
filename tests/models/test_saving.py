"""A saved model is the trained one: loaded as its card says, by `grpo eval`, or after `grpo export`."""

import json
import re
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from grpo.models.card import write_model_card
from grpo.models.checkpoints import StoredPolicy
from grpo.models.stops import stop_token_ids
from grpo.models.weights import Weights
from grpo.runtime.errors import UserError
from tests import tiny
from tests.models.test_standalone import export
from tests.runs import make_trainer, metrics, rollouts, train

RESPONSE = tiny.make_sequence(range(10), range(40, 70))
STILL = {"max_steps": 1, "optim": {"learning_rate": 1e-9}}


def as_its_card_says(folder):
    (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(code.replace("FOLDER_OR_HUB_ID", str(folder)), names)
    return names["model"]


@torch.no_grad()
def plain(model):
    return tiny.plain_logprobs(model, RESPONSE.prompt_ids, RESPONSE.ids)


def as_evaluated(folder, precision="fp32"):
    return Weights(StoredPolicy(str(folder)).load(precision)).logprobs(RESPONSE.to_sample(), 1.0)


def greedy(model):
    return model.generate(input_ids=torch.tensor([[tiny.BOS, 7]]), max_new_tokens=8)[0, 2:].tolist()


@pytest.mark.parametrize(("given_as", "rank"), [("id", 0), ("id", 2), ("tokenizer", 0), ("string", 0)])
def test_a_saved_model_stops_where_training_did(given_as, rank, tmp_path):
    model = tiny.make_model()
    model.save_pretrained(tmp_path / "base")
    unstopped = greedy(model)
    tokenizer = tiny.make_tokenizer()
    stop = next(token for token in unstopped[:-1] if tokenizer.decode([token]).isascii())
    expected = unstopped[: unstopped.index(stop) + 1]
    rollout = {"id": {"stop_token_ids": [stop]}, "string": {"stop_strings": [tokenizer.decode([stop]), "two"]}}
    if given_as == "tokenizer":
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(stop)
    run = tmp_path / "run"
    settings = {"rollout": rollout.get(given_as, {}), "lora": {"rank": rank}, **STILL}
    trainer = train(tmp_path / "base", run, arguments={"processing_class": tokenizer}, **settings)
    trainer.save_model(tmp_path / "saved")
    shutil.copy(run / "final/README.md", tmp_path / "saved")
    assert export(run, tmp_path / "of-run") == 0
    assert export(tmp_path / "saved", tmp_path / "of-saved") == 0
    for folder in (run / "final", tmp_path / "saved", tmp_path / "of-run", tmp_path / "of-saved"):
        assert greedy(as_its_card_says(folder)) == expected
    for folder in (run, tmp_path / "saved"):
        stored = StoredPolicy(str(folder))
        assert stop_token_ids(stored.load("fp32").model, stored.source.tokenizer) == {tiny.EOS, stop}
    assert trainer.model.generation_config.eos_token_id == tiny.EOS  # a later run may stop elsewhere


def test_an_adapter_records_the_runs_precision_and_not_that_of_the_model_given(tmp_path):
    tiny.make_model().bfloat16().save_pretrained(tmp_path / "base")
    tiny.make_tokenizer().save_pretrained(tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.bfloat16)
    trainer = train(model, tmp_path / "run", precision="fp32", lora={"rank": 2}, max_steps=1)
    assert export(tmp_path / "run/final", tmp_path / "merged") == 0
    for folder in (tmp_path / "run/final", tmp_path / "merged"):
        torch.testing.assert_close(plain(as_its_card_says(folder)), plain(trainer.model).cpu(), atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    pytest.importorskip("bitsandbytes")
    folder = tmp_path_factory.mktemp("base")
    tiny.make_model(hidden_size=64, intermediate_size=64).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return str(folder)


def train_qlora(base, folder, loading, **settings):
    """Returns the trained policy's log-probs."""
    trainer = train(base, folder, loading=loading, lora={"rank": 2}, max_steps=1, **settings)
    return trainer._learner.sharding.logprobs(RESPONSE.to_sample(), 1.0)


@pytest.mark.parametrize(
    "loading",
    [
        {"quantization": "nf4", "added_tokens": ["Question"]},
        {"quantization": "fp4", "double_quantization": False},
        {"quantization": "int8"},
    ],
    ids=["nf4", "fp4", "int8"],
)
def test_qloras_final_folder_is_the_trained_policy_anywhere(base, loading, tmp_path):
    trained = train_qlora(base, tmp_path / "run", loading)
    final = shutil.move(tmp_path / "run/final", tmp_path / "moved")
    assert export(final, tmp_path / "merged") == 0
    assert export(tmp_path / "run", tmp_path / "adapter", "--merge", "false") == 0
    for folder in (final, tmp_path / "merged", tmp_path / "adapter"):
        model = as_its_card_says(folder)
        for layer in model.modules():  # on some CPUs, bitsandbytes would compute in bf16
            layer.support_avx512bf16_for_cpu = False
        torch.testing.assert_close(plain(model), trained, atol=1e-4, rtol=0)
    torch.testing.assert_close(as_evaluated(final), trained, atol=1e-4, rtol=0)
    going_on = make_trainer(final, tmp_path / "next")
    torch.testing.assert_close(
        going_on._learner.sharding.logprobs(RESPONSE.to_sample(), 1.0), trained, atol=1e-4, rtol=0
    )


def test_a_base_is_quantised_from_the_precision_that_the_run_read_it_in(base, tmp_path):
    """The base's files are in fp32, and some of their values get other codes once rounded to bf16."""

    def codes(model):
        return torch.cat([weight.flatten() for weight in model.parameters() if weight.dtype == torch.uint8])

    run = tmp_path / "run"
    trainer = train(base, run, loading={"quantization": "nf4"}, lora={"rank": 2}, max_steps=1, precision="bf16")
    assert export(run, tmp_path / "adapter", "--merge", "false", "--precision", "fp32") == 0
    for folder in (run / "final", tmp_path / "adapter"):
        assert codes(as_its_card_says(folder)).equal(codes(trainer.model))
    for folder in (run, run / "final", tmp_path / "adapter"):
        assert codes(StoredPolicy(str(folder)).load("fp32")).equal(codes(trainer.model))


@pytest.mark.parametrize("has_checkpoints", [True, False])
def test_an_older_final_folder_takes_what_it_lacks_from_its_run(base, has_checkpoints, tmp_path):
    run = tmp_path / "run"
    trained = train_qlora(base, run, {"quantization": "nf4"}, rollout={"stop_token_ids": [5]})
    (run / "final/base_loading.json").unlink()
    (run / "final/generation_config.json").unlink()
    if not has_checkpoints:
        shutil.rmtree(run / "checkpoints")
    torch.testing.assert_close(as_evaluated(run / "final"), trained, atol=1e-4, rtol=0)
    assert export(run / "final", tmp_path / "merged") == 0
    assert json.loads((tmp_path / "merged/generation_config.json").read_text())["eos_token_id"] == [tiny.EOS, 5]


def test_a_card_says_how_to_prompt_and_stop_and_quotes_no_prompt(tmp_path):
    data = {"chat_template_kwargs": {"enable_thinking": False, "who": "a private text"}, "system_prompt": "private"}
    write_model_card(tmp_path, {"data": data, "rollout": {"stop_strings": ["Q."]}}, [])
    card = (tmp_path / "README.md").read_text()
    assert "enable_thinking=False" in card
    assert "`data.system_prompt`" in card
    assert r"stop_strings=\['Q.'\]" in card
    assert "private" not in card


@pytest.mark.parametrize("layer", ["lm_head", "embed_tokens"])
def test_lora_on_a_layer_with_added_tokens_is_refused_early(tiny_model, layer, tmp_path, no_weights):
    lora = {"rank": 2, "target_modules": ["q_proj", layer]}
    with pytest.raises(UserError, match=f"Leave {layer} out, or move it to modules_to_save"):
        make_trainer(tiny_model, tmp_path, lora=lora, loading={"added_tokens": ["Question"]})


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("layer", ["lm_head", "embed_tokens"])
def test_what_that_refusal_advises_trains_and_is_saved(layer, is_tied, tmp_path):
    tiny.make_model(tie_word_embeddings=is_tied).save_pretrained(tmp_path / "base")
    tiny.make_tokenizer().save_pretrained(tmp_path / "base")
    run = tmp_path / "run"
    lora = {"rank": 2, "target_modules": ["q_proj"], "modules_to_save": [layer]}
    trainer = train(tmp_path / "base", run, lora=lora, loading={"added_tokens": ["Question"]}, max_steps=1)
    assert metrics(run)[0]["grad_norm"] > 0
    response = tiny.make_sequence(rollouts(run)[0]["prompt_ids"], [3, tiny.VOCABULARY, 4])
    with torch.no_grad():
        found = tiny.plain_logprobs(as_its_card_says(run / "final"), response.prompt_ids, response.ids)
    torch.testing.assert_close(found, trainer._learner.sharding.logprobs(response.to_sample(), 1.0), atol=1e-4, rtol=0)
