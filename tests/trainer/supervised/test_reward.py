"""`RewardObjective` on the learner, beside TRL's RewardTrainer and plain transformers."""

import json

import pytest
import torch
import trl
from datasets import Dataset
from transformers import AutoConfig, AutoModelForMaskedLM, AutoModelForSequenceClassification, TrainerCallback

from grpo import GRPOConfig, Learner
from grpo.cli import main
from grpo.runtime.config import validate
from grpo.runtime.errors import UserError
from grpo.trainer.supervised.reward import RewardObjective
from grpo.trainer.supervised.reward_config import RewardTrainingConfig
from tests import tiny, tiny_vision
from tests.evaluation.commands import results
from tests.reward_models import (
    PAIRS,
    SCORED,
    assert_same_gradients,
    chat,
    gradients,
    load_plainly,
    plain_loss,
    plain_scores,
    responses_of,
    save_language_model,
    start,
    write_rows,
)
from tests.rewards.scoring import rewards_of

LORA = {"lora": {"rank": 4}}


@pytest.fixture
def pairs(tmp_path):
    return write_rows(tmp_path / "pairs.jsonl", PAIRS)


def as_conversations(rows):
    turns = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return [row | {name: [{"role": role, "content": row[name]}] for name, role in turns.items()} for row in rows]


def take_steps(objective, learner, examples, steps=2):
    for _ in range(steps):
        learner.forward_backward(*objective.batch(examples))
        learner.optim_step(0.01)


def scores_of(objective, learner, examples):
    return learner.scores(objective.batch(examples)[0])


def assert_saved_model_scores_alike(objective, learner, examples, folder, rows=PAIRS):
    learner.save_model(folder)
    expected = plain_scores(*load_plainly(folder), rows)
    torch.testing.assert_close(scores_of(objective, learner, examples), expected, atol=1e-4, rtol=1e-4)
    return expected


def trl_step(model, tokenizer, rows, folder, **settings):
    """The gradient and the log of one step of TRL's trainer."""
    seen = {}

    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            seen.update({name: gradient.clone() for name, gradient in gradients(model).items()})

    arguments = trl.RewardConfig(
        folder,
        max_steps=1,
        per_device_train_batch_size=len(rows),
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        **settings,
    )
    data = Dataset.from_list(rows)
    trainer = trl.RewardTrainer(model, arguments, train_dataset=data, processing_class=tokenizer, callbacks=[Watch()])
    trainer.train()
    return seen, trainer.state.log_history[0]


@pytest.mark.parametrize(
    ("settings", "of_both", "margins"),
    [({}, {}, False), (LORA, {}, False), ({}, {"center_rewards_coefficient": 0.3}, True)],
    ids=["full", "lora", "margins and centring"],
)
def test_the_gradient_and_the_metrics_are_trls(tiny_model, tmp_path, settings, of_both, margins):
    rows = [row | ({"margin": number / 2} if margins else {}) for number, row in enumerate(as_conversations(PAIRS))]
    objective, learner, examples = start(tiny_model, write_rows(tmp_path / "rows.jsonl", rows), **settings, **of_both)
    assert learner.sharding.policy.fast
    take_steps(objective, learner, examples, steps=1)  # so that both of LoRA's matrices have a gradient
    learner.save_model(tmp_path / "model")
    result = learner.forward_backward(*objective.batch(examples))

    expected, log = trl_step(*load_plainly(tmp_path / "model"), rows, tmp_path / "trl", **of_both)
    assert_same_gradients(gradients(learner.model), expected)
    assert result.loss == pytest.approx(log["loss"], rel=1e-4)
    assert result.metrics == pytest.approx({"accuracy": log["accuracy"], "margin": log["margin"]}, rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "tokens", "is_fast"),
    [
        ("llama", 1, True),
        ("llama", 150, True),
        ("qwen3_5_text", "auto", True),
        ("qwen3_moe", 150, True),
        ("gpt2", "auto", True),
        ("gpt_neo", "auto", False),
    ],
)
def test_the_gradient_of_scored_lists_is_the_formulas_in_any_micro_batches(tmp_path, kind, tokens, is_fast):
    model = save_language_model(tmp_path / "base", kind)
    path = write_rows(tmp_path / "rows.jsonl", SCORED)
    optim = {"tokens_per_micro_batch": tokens, "activation_checkpointing": tokens == "auto"}
    objective, learner, examples = start(model, path, optim=optim)
    assert learner.sharding.policy.fast == is_fast
    learner.save_model(tmp_path / "model")
    result = learner.forward_backward(*objective.batch(examples))

    plain, tokenizer = load_plainly(tmp_path / "model")
    loss = plain_loss(plain, tokenizer, SCORED)
    loss.backward()
    assert result.loss == pytest.approx(loss.item(), rel=1e-5)
    assert_same_gradients(gradients(learner.model), gradients(plain))


def test_a_pairs_prompt_is_computed_once(tiny_model, tmp_path):
    objective, learner, examples = start(tiny_model, write_rows(tmp_path / "rows.jsonl", PAIRS[:1]))
    read = []
    learner.model.get_input_embeddings().register_forward_hook(lambda _, given, __: read.append(given[0].numel()))
    learner.forward_backward(*objective.batch(examples))
    prompt, chosen, rejected = PAIRS[0].values()
    specials = 4  # BOS, and the end of each of three turns
    assert read == [len(f"user:{prompt}assistant:{chosen}{rejected}") + specials]


def tokenizer_with(**tokens):
    tokenizer = tiny.make_tokenizer()
    for name, token in tokens.items():
        setattr(tokenizer, name, token)
    return tokenizer


@pytest.mark.parametrize("settings", [{}, LORA], ids=["full", "lora"])
@pytest.mark.parametrize(
    ("tokens", "pad", "saved_pad"),
    [
        ({"eos_token": "<end>", "pad_token": "<end>"}, tiny.END_OF_TURN, tiny.END_OF_TURN),
        ({"eos_token": "<end>", "pad_token": None}, None, tiny.BOS),
        ({"pad_token": "</s>"}, tiny.PAD, tiny.PAD),
    ],
    ids=["the pad ends each text", "no pad", "the tokenizer has another pad"],
)
def test_the_saved_model_scores_alike_alone_padded_and_as_a_reward(tmp_path, pairs, settings, tokens, pad, saved_pad):
    model = save_language_model(tmp_path / "base", tokenizer=tokenizer_with(**tokens), pad_token_id=pad)
    objective, learner, examples = start(model, pairs, **settings)
    assert learner.sharding.policy.fast
    take_steps(objective, learner, examples)
    expected = assert_saved_model_scores_alike(objective, learner, examples, tmp_path / "final")

    plain, tokenizer = load_plainly(tmp_path / "final")
    assert tokenizer.pad_token_id == saved_pad
    if settings:  # an adapter has no config of its own
        plain.config.pad_token_id = tokenizer.pad_token_id
    chats = [chat(row["prompt"], response) for row in PAIRS for response in responses_of(row)[0]]
    padded = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt", return_dict=True)
    torch.testing.assert_close(plain(**padded).logits[:, 0], expected, atol=1e-4, rtol=1e-4)
    by_transformers = AutoModelForSequenceClassification.from_pretrained(tmp_path / "final", num_labels=1)
    torch.testing.assert_close(plain_scores(by_transformers, tokenizer, PAIRS), expected)
    as_reward = rewards_of(["Because.", "Why not?"], classifier={"model": str(tmp_path / "final")})
    assert as_reward == pytest.approx(expected[-2:].tolist(), abs=1e-4)


@pytest.mark.parametrize("settings", [{}, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_an_encoder_learns_from_pairs_of_texts(tmp_path, pairs, kind, settings):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = AutoConfig.for_model(kind, vocab_size=260, pad_token_id=tiny.PAD, type_vocab_size=2, **sizes)
    tiny.shake(AutoModelForMaskedLM.from_config(config), 0.2).save_pretrained(tmp_path / "base")
    tiny.make_pair_tokenizer().save_pretrained(tmp_path / "base")
    objective, learner, examples = start(tmp_path / "base", pairs, **settings)
    assert objective.max_length == {"bert": 512, "roberta": 512 - tiny.PAD - 1}[kind]
    take_steps(objective, learner, examples)
    assert_saved_model_scores_alike(objective, learner, examples, tmp_path / "final")

    learner.forward_backward(*objective.batch(examples))
    plain, tokenizer = load_plainly(tmp_path / "final")
    plain_loss(plain, tokenizer, PAIRS).backward()
    assert_same_gradients(gradients(learner.model), gradients(plain), tolerance=1e-4)


def test_a_model_with_latent_attention_works_as_a_reward(tmp_path, pairs):
    objective, learner, examples = start(save_language_model(tmp_path / "base", "deepseek_v3"), pairs)
    expected = assert_saved_model_scores_alike(objective, learner, examples, tmp_path / "final")
    as_reward = rewards_of(["Because.", "Why not?"], classifier={"model": str(tmp_path / "final")})
    assert as_reward == pytest.approx(expected[-2:].tolist(), abs=1e-4)


def save_sft_adapter(base, folder, **settings):
    """Returns the language model under the adapter."""
    learner = Learner(base, GRPOConfig(precision="fp32", **settings), max_length=100)
    sample = tiny.make_sample([1, 2, 3], [4, 5, learner.model.config.get_text_config().vocab_size - 1])
    learner.forward_backward([sample], lambda logprobs: -logprobs)
    learner.optim_step(0.05)
    learner.save_model(folder)
    return learner.model


@pytest.mark.parametrize(
    "settings",
    [LORA, {"lora": {"rank": 4, "modules_to_save": ["lm_head"]}}, {**LORA, "loading": {"added_tokens": ["<new>"]}}],
    ids=["lora", "with the head", "with a new token"],
)
def test_a_language_models_adapter_goes_on_under_a_new_head(tmp_path, pairs, settings):
    language_model = save_sft_adapter(save_language_model(tmp_path / "base"), tmp_path / "sft", **settings)
    objective, learner, examples = start(tmp_path / "sft", pairs)
    ids = torch.tensor([[1, 2, language_model.config.vocab_size - 1, 4]])
    states = [model.cpu().get_base_model().model(ids).last_hidden_state for model in (learner.model, language_model)]
    torch.testing.assert_close(*states)

    take_steps(objective, learner, examples)
    learner.save_model(tmp_path / "final")
    as_reward = rewards_of(["Because.", "Why not?"], classifier={"model": str(tmp_path / "final")})
    assert as_reward == pytest.approx(scores_of(objective, learner, examples)[-2:].tolist(), abs=1e-4)
    if "loading" not in settings:  # plain PEFT needs its base resized first
        assert_saved_model_scores_alike(objective, learner, examples, tmp_path / "final")


@pytest.mark.parametrize("how", ["full", "lora", "from an adapter of its text model"])
def test_a_model_that_sees_becomes_a_reward_model_of_text(tmp_path, pairs, how):
    model, processor = tiny_vision.make_vlm("qwen3_5")
    base = tmp_path / "base"
    model.save_pretrained(base)
    processor.save_pretrained(base)
    tokenizer = processor.tokenizer
    tokenizer.chat_template = tiny.make_tokenizer().chat_template
    tokenizer.save_pretrained(base)
    if how.startswith("from"):
        language_model = save_sft_adapter(str(base), tmp_path / "sft", **LORA)
        base = tmp_path / "sft"
    objective, learner, examples = start(base, pairs, **(LORA if how == "lora" else {}))
    assert learner.sharding.policy.fast
    trained = list(gradients(learner.model))
    assert any("score" in name for name in trained)
    assert not any("visual" in name for name in trained)
    if how.startswith("from"):
        ids = torch.tensor([[1, 2, 3, 4]])
        states = [one.cpu().get_base_model().model(ids).last_hidden_state for one in (learner.model, language_model)]
        torch.testing.assert_close(*states)
    take_steps(objective, learner, examples)
    assert_saved_model_scores_alike(objective, learner, examples, tmp_path / "final")


@pytest.mark.parametrize("settings", [{}, LORA], ids=["full", "lora"])
def test_a_reward_model_goes_on_from_its_own_head_and_a_checkpoint_exports(tiny_model, tmp_path, pairs, settings):
    objective, learner, examples = start(tiny_model, pairs, **settings)
    take_steps(objective, learner, examples)
    expected = assert_saved_model_scores_alike(objective, learner, examples, tmp_path / "final")
    torch.testing.assert_close(scores_of(*start(tmp_path / "final", pairs, seed=1)), expected)

    learner.save(tmp_path / "checkpoint")
    _, resumed, _ = start(tiny_model, pairs, seed=1, **settings)
    resumed.load(tmp_path / "checkpoint")
    torch.testing.assert_close(scores_of(objective, resumed, examples), expected)

    assert main(["export", "--model", str(tmp_path / "checkpoint"), "--output_dir", str(tmp_path / "exported")]) == 0
    assert not (tmp_path / "exported/adapter_config.json").exists()
    exported = plain_scores(*load_plainly(tmp_path / "exported"), PAIRS)
    torch.testing.assert_close(exported, expected, atol=1e-4, rtol=1e-4)


def test_the_seed_decides_a_new_head(tiny_model, pairs):
    first, again, other = (start(tiny_model, pairs, seed=seed)[1].model.score.weight for seed in (0, 0, 1))
    assert first.equal(again)
    assert not first.equal(other)


@pytest.mark.parametrize("settings", [{}, LORA, {**LORA, "loading": {"quantization": "nf4"}}], ids=str)
def test_in_bf16_scores_are_not_rounded_to_it_and_the_loss_falls(tiny_model, tmp_path, pairs, settings):
    objective, learner, examples = start(tiny_model, pairs, precision="bf16", **settings)
    before = objective.evaluate(learner, examples)["loss"]
    take_steps(objective, learner, examples, steps=10)
    scores = scores_of(objective, learner, examples)
    assert (scores != scores.bfloat16()).all()
    assert objective.evaluate(learner, examples)["loss"] < before / 2
    learner.save_model(tmp_path / "final")
    as_reward = rewards_of(["Because.", "Why not?"], precision="bf16", classifier={"model": str(tmp_path / "final")})
    assert as_reward == pytest.approx(scores[-2:].tolist(), abs=0.03 * scores.abs().max().item())


FORMS = {
    "pairs": as_conversations(PAIRS),
    "scores": SCORED,
    "lists": [{"prompt": row["prompt"], "chosen": ["So", row["chosen"]], "rejected": ["No", "Nay!"]} for row in PAIRS],
    "labels and a tie": [
        {"input": row["prompt"], "output_1": row["chosen"], "output_2": row["rejected"], "label": label}
        for row, label in zip(PAIRS, ["1", "2", "tie", "2", "1"], strict=True)
    ],
    "implicit prompts": [{name: chat(row["prompt"], row[name]) for name in ("chosen", "rejected")} for row in PAIRS],
    "a row for each response": [
        {"prompt": row["prompt"], "response": response, "score": score}
        for row in SCORED
        for response, score in zip(*responses_of(row), strict=True)
    ],
}


@pytest.mark.parametrize("form", FORMS)
def test_the_held_out_figures_are_those_of_eval_reward(tiny_model, tmp_path, form):
    path = write_rows(tmp_path / "rows.jsonl", FORMS[form])
    objective, learner, examples = start(tiny_model, path)
    found = objective.evaluate(learner, iter(examples))
    learner.save_model(tmp_path / "final")
    expected = results("eval-reward", tmp_path / "eval", model=str(tmp_path / "final"), data={"path": path})

    assert len(examples) == expected["examples"]
    assert found.pop("loss") == pytest.approx(learner.forward(*objective.batch(examples)).loss)
    assert found.pop("margin") == pytest.approx(learner.forward(*objective.batch(examples)).metrics["margin"], abs=1e-6)
    bias = {f"length_bias/{name}": value for name, value in expected["length_bias"].items() if value is not None}
    assert found == pytest.approx({name: expected[name] for name in ("accuracy", "pairwise_accuracy")} | bias, abs=1e-4)


def read(model, path, **data):
    return list(RewardObjective(RewardTrainingConfig(model=str(model), data=data)).read(str(path), "train"))


def test_a_folder_of_files_in_several_formats_is_read_whole(tiny_model, tmp_path):
    write_rows(tmp_path / "first.jsonl", PAIRS)
    write_rows(tmp_path / "second.jsonl", SCORED)
    assert [len(example.samples) for example in read(tiny_model, tmp_path)] == [2] * 5 + [4, 2, 3]


def test_a_spreadsheets_named_columns_and_margins_are_read(tiny_model, tmp_path):
    (tmp_path / "rows.csv").write_text("\ufeffAsk,Good,Bad,Margin\r\nWhy?,So,No,1.5\r\nHow?,Thus,Eh,\r\n")
    examples = read(tiny_model, tmp_path / "rows.csv", prompt_column="ask", chosen_column="good", rejected_column="bad")
    assert [example.samples[0].arrays["margin"] for example in examples] == [1.5, 0]
    assert tiny.make_tokenizer().decode(examples[1].samples[1].ids) == "<s>user:How?<end>assistant:Eh<end>"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([PAIRS[0], PAIRS[4] | {"margin": "wide"}], r"example 2 \('Why\?'\): the margin 'wide' is not a number"),
        ([SCORED[1] | {"scores": [1, 1]}], "No row of .* has a response that is better than another"),
        ([PAIRS[0], PAIRS[1] | {"chosen": None}], "line 2: 'chosen' is empty"),
        ([row | {"chosen": "", "rejected": ""} for row in PAIRS], "reads the same tokens for all the responses"),
    ],
)
def test_bad_data_is_refused(tiny_model, tmp_path, rows, message):
    with pytest.raises(UserError, match=message):
        read(tiny_model, write_rows(tmp_path / "rows.jsonl", rows))


def test_responses_that_the_model_cannot_tell_apart_are_counted(tiny_model, tmp_path, pairs, capsys):
    rows = [PAIRS[0], PAIRS[1] | {"chosen": "So", "rejected": "So"}]
    assert len(read(tiny_model, write_rows(tmp_path / "rows.jsonl", rows))) == 2  # as `grpo eval-reward` keeps it
    assert "1 of the 2 examples" in "".join(capsys.readouterr())
    only_prompts = tokenizer_with(chat_template="{{ messages[0].content }}<end>")
    with pytest.raises(UserError, match="its chat template shows their role"):
        read(save_language_model(tmp_path / "base", tokenizer=only_prompts), pairs)


def test_models_that_cannot_be_reward_models_are_refused(tmp_path, pairs, no_weights):
    tiny.save_classifier(tmp_path / "sentiment", labels=("bad", "good"))
    with pytest.raises(UserError, match="has 2 labels"):
        read(tmp_path / "sentiment", pairs)
    with pytest.raises(UserError, match="lfm2 model, of which transformers has no sequence classifier"):
        read(save_language_model(tmp_path / "lfm2", "lfm2"), pairs)
    AutoConfig.for_model("t5").save_pretrained(tmp_path / "lfm2")
    with pytest.raises(UserError, match="is an encoder-decoder"):
        read(tmp_path / "lfm2", pairs)


def test_a_checkpoint_without_its_layers_is_refused(tmp_path, pairs):
    base = tmp_path / "base"
    save_language_model(base)
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    with pytest.raises(UserError, match=r"no weights for model\.layers\.2"):
        start(base, pairs)


def test_the_settings_have_their_own_rates_and_refuse_grpos_passes():
    assert [RewardTrainingConfig().optim.peak_rate(is_adapter) for is_adapter in (False, True)] == [1e-5, 1e-4]
    for name in ("num_iterations", "num_mini_batches"):
        with pytest.raises(UserError, match=f"{name} is for GRPO"):
            validate(RewardTrainingConfig, {"optim": {name: 2}})
