"""LoRA reward models that TRL has trained, as rewards and in `grpo eval-reward`."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
import trl
from datasets import Dataset
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification, BertConfig, BertModel

from grpo.runtime.errors import UserError
from tests import tiny
from tests.evaluation.commands import error, results
from tests.reward_models import PAIRS, load_plainly, plain_scores, save_language_model, start, write_rows
from tests.rewards.scoring import rewards_of
from tests.runs import read_lines

WEIGHTS = "adapter_model.safetensors"


def train_by_trl(base, folder, **lora):
    """Returns the trainer's own model and tokenizer."""
    arguments = trl.RewardConfig(
        folder, max_steps=2, learning_rate=0.05, save_strategy="no", bf16=False, use_cpu=True, disable_tqdm=True
    )
    config = peft.LoraConfig(r=4, **lora)
    trainer = trl.RewardTrainer(base, arguments, train_dataset=Dataset.from_list(PAIRS), peft_config=config)
    trainer.train()
    trainer.save_model(folder)
    return trainer.model.eval(), trainer.processing_class


@pytest.fixture(scope="module")
def adapter(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    train_by_trl(tiny_model, folder, task_type="SEQ_CLS", target_modules="all-linear")
    return folder


def as_reward(folder, **settings):
    return rewards_of(["Because.", "Why not?"], classifier={"model": str(folder), **settings})


def rewrite(adapter, folder, change):
    shutil.copytree(adapter, folder, dirs_exist_ok=True)
    save_file(change(load_file(adapter / WEIGHTS)), folder / WEIGHTS)
    return folder


def test_eval_reward_gives_plain_pefts_scores(adapter, tmp_path):
    data = {"path": write_rows(tmp_path / "rows.jsonl", PAIRS)}
    results("eval-reward", tmp_path / "eval", model=str(adapter), data=data)
    scores = [score for row in read_lines(tmp_path / "eval/scores.jsonl") for score in row["scores"]]
    assert scores == pytest.approx(plain_scores(*load_plainly(adapter), PAIRS).tolist(), abs=1e-4)


def test_training_goes_on_from_it(adapter, tmp_path):
    objective, learner, examples = start(adapter, write_rows(tmp_path / "rows.jsonl", PAIRS))
    expected = plain_scores(*load_plainly(adapter), PAIRS)
    torch.testing.assert_close(learner.scores(objective.batch(examples)[0]), expected, atol=1e-4, rtol=1e-4)


def test_it_is_read_where_trl_read_it_which_is_before_a_last_eos_that_became_the_pad(tmp_path):
    tokenizer = tiny.make_tokenizer()
    tokenizer.pad_token = None
    tokenizer.eos_token = "<end>"
    base = save_language_model(tmp_path / "base", tokenizer=tokenizer, pad_token_id=None)
    trained = train_by_trl(
        base, tmp_path / "trl", modules_to_save=["score"]
    )  # with no task_type, as TRL's docs have it
    assert as_reward(tmp_path / "trl") == pytest.approx(plain_scores(*trained, PAIRS[-1:]).tolist(), abs=1e-4)


def test_an_adapter_needs_a_head_of_its_own_or_its_bases(tiny_model, tmp_path):
    train_by_trl(tiny_model, tmp_path / "headless")
    with pytest.raises(UserError, match="holds no head"):
        as_reward(tmp_path / "headless")

    tiny.save_classifier(tmp_path / "base")
    trained = train_by_trl(str(tmp_path / "base"), tmp_path / "trl")
    assert as_reward(tmp_path / "trl") == pytest.approx(plain_scores(*trained, PAIRS[-1:]).tolist(), abs=1e-4)


def test_an_encoders_adapter_needs_the_pooler_that_it_was_trained_over(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    for has_pooler in (True, False):
        base = tmp_path / f"base-{has_pooler}"
        tiny.shake(BertModel(BertConfig(vocab_size=260, **sizes), has_pooler), 0.2).save_pretrained(base)
        tiny.make_pair_tokenizer().save_pretrained(base)
        model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
        model = tiny.shake(peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS")), 0.2).eval()
        model.save_pretrained(tmp_path / f"adapter-{has_pooler}")
        if has_pooler:
            expected = plain_scores(model, tiny.make_pair_tokenizer(), PAIRS[-1:]).tolist()
    assert as_reward(tmp_path / "adapter-True") == pytest.approx(expected, abs=1e-4)
    with pytest.raises(UserError, match=r"no weights for bert\.pooler"):
        as_reward(tmp_path / "adapter-False")


def test_lora_on_a_classifiers_head_counts(tmp_path):
    tiny.save_classifier(tmp_path / "base")
    trained = train_by_trl(str(tmp_path / "base"), tmp_path / "trl", target_modules="all-linear")
    assert any("score.lora_B" in name for name in load_file(tmp_path / "trl" / WEIGHTS))
    assert as_reward(tmp_path / "trl") == pytest.approx(plain_scores(*trained, PAIRS[-1:]).tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("lost", "message"), [("score", "holds no head"), ("layers.1.mlp", r"no weights for .*layers\.1\.mlp")]
)
def test_an_adapter_that_has_lost_weights_is_refused(adapter, tmp_path, lost, message):
    damaged = rewrite(adapter, tmp_path, lambda saved: {name: saved[name] for name in saved if lost not in name})
    with pytest.raises(UserError, match=message):
        as_reward(damaged)


def test_an_adapter_of_several_labels_scores_the_one_that_is_named(tiny_model, tmp_path):
    base = AutoModelForSequenceClassification.from_pretrained(tiny_model, num_labels=3)
    model = tiny.shake(peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS")), 0.2).eval()
    model.save_pretrained(tmp_path)
    logits = tiny.plain_logits(model, tiny.make_tokenizer(), "Why not?")
    assert as_reward(tmp_path, label=2, input="response")[1] == pytest.approx(logits[2].item(), abs=1e-4)


@pytest.mark.parametrize("changed", ["adapter", "base"])
def test_an_evaluation_does_not_go_on_with_other_weights(tmp_path, capsys, changed):
    base = save_language_model(tmp_path / "base")
    path = write_rows(tmp_path / "rows.jsonl", PAIRS)
    start(base, path, lora={"rank": 4})[1].save_model(tmp_path / "adapter")
    settings = {"model": str(tmp_path / "adapter"), "data": {"path": path}}
    results("eval-reward", tmp_path / "eval", **settings)
    (file,) = Path(tmp_path, changed).glob("*.safetensors")
    save_file({name: 2 * weight for name, weight in load_file(file).items()}, file)
    assert "model of" in error(capsys, "eval-reward", tmp_path / "eval", **settings)
