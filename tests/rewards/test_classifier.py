import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from grpo.models.hardware import cpu_lanes
from grpo.rewards.classifier import ClassifierReward
from grpo.rewards.config import ClassifierConfig
from grpo.runtime.errors import UserError
from tests import tiny
from tests.rewards.scoring import rewards_of, score_texts
from tests.runs import ROWS, assert_same_run, make_trainer, metrics, rollouts, train
from tests.tiny import END_OF_TURN, make_pair_tokenizer, plain_chat_score, plain_logits, save_classifier

TEXTS = [
    "",
    "a",
    "Because.",
    "Because it is so",
    "x" * 40,
    "naïve 猫",
    "ends in a <b>",
    "a </b> within",
    "!",
    "No!",
]
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ONE_BATCH = {"tokens_per_batch": 100_000}


def close(expected):
    return pytest.approx(expected, abs=2e-5)


def chat(text, prompt="Why?"):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": text}]


@pytest.fixture
def batches(monkeypatch):
    """The rows in each call of an embedding layer."""
    sizes, forward = [], torch.nn.Embedding.forward
    monkeypatch.setattr(torch.nn.Embedding, "forward", lambda self, ids: sizes.append(len(ids)) or forward(self, ids))
    return sizes


@pytest.mark.parametrize("pad", [tiny.PAD, None, END_OF_TURN])  # the last is the token that the template ends with
@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3"])
def test_a_decoder_scores_each_chat_as_if_alone(tmp_path, kind, pad, device, batches):
    tokenizer = tiny.make_tokenizer()
    tokenizer.padding_side, tokenizer.pad_token = "left", pad and tokenizer.convert_ids_to_tokens(pad)
    shape = {"num_key_value_heads": 2, "head_dim": 8} if kind != "gpt2" else {}
    plain = save_classifier(tmp_path, kind, tokenizer=tokenizer, pad_token_id=pad, **shape)
    expected = [plain_chat_score(*plain, chat(text)) for text in TEXTS]
    settings = {"model": tmp_path, "device": device, **ONE_BATCH}
    assert rewards_of(TEXTS, classifier=settings) == close(expected)
    assert rewards_of(TEXTS, chat("")[:1], classifier=settings | {"tokens_per_batch": 70}) == close(expected)
    assert max(batches) == len(TEXTS)


@pytest.mark.parametrize("pad", [tiny.PAD, None])
def test_a_decoder_without_a_template_reads_the_two_joined(tmp_path, pad):
    plain = save_classifier(tmp_path, "gpt2", tokenizer=tiny.make_tokenizer(chat=False), pad_token_id=pad)
    expected = [plain_logits(*plain, f"Why?{text}").item() for text in TEXTS]  # "!" is id 0
    assert rewards_of(TEXTS, classifier={"model": tmp_path, **ONE_BATCH}) == close(expected)
    assert rewards_of(TEXTS, "<s>Why?", classifier=str(tmp_path)) == close(expected), "BOS was doubled"


@pytest.mark.parametrize(
    ("kind", "settings", "is_batched"),
    [
        ("bert", {}, True),
        ("bert", {"pad_token_id": None}, True),
        ("roberta", {"max_position_embeddings": 512}, True),
        ("albert", {"embedding_size": 16}, True),  # its layers share their weights
        ("modernbert", {"classifier_pooling": "mean"}, True),  # every token of its last layer counts
        ("deberta-v2", {"pooler_hidden_size": 32, "type_vocab_size": 2}, True),
        ("convbert", {"embedding_size": 32}, False),  # its convolutions read the padding
    ],
)
def test_an_encoder_scores_each_pair_as_if_alone(tmp_path, kind, settings, is_batched, device, batches, capsys):
    plain = save_classifier(tmp_path, kind, tokenizer=make_pair_tokenizer(types=kind != "modernbert"), **settings)
    expected = [plain_logits(*plain, "Why?", text).item() for text in TEXTS]
    assert rewards_of(TEXTS, classifier={"model": tmp_path, "device": device, **ONE_BATCH}) == close(expected)
    assert (max(batches) == len(TEXTS)) == is_batched == ("one text at a time" not in capsys.readouterr().out)


def test_a_prefilled_turn_is_scored_as_one_with_its_continuation(tmp_path):
    folder, question = str(tmp_path), {"role": "user", "content": "Why?"}
    save_classifier(tmp_path)
    prefilled = rewards_of(["cause."], [question, {"role": "assistant", "content": "Be"}], classifier=folder)
    assert prefilled == rewards_of(["Because."], [question], classifier=folder) != [None]


def test_a_batch_that_the_model_refuses_is_scored_text_by_text(tmp_path):
    """BART wants as many EOS tokens in every row, and a prompt may spell one."""
    shape = {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
    plain = save_classifier(tmp_path, "bart", tokenizer=make_pair_tokenizer(types=False), **shape)
    prompts = ["Why?", "Why</s>so?"]
    reward = ClassifierReward(ClassifierConfig(model=tmp_path, **ONE_BATCH), "fp32")
    reward.open("it")
    with closing(reward):
        (outcome,) = asyncio.run(reward.score([{"prompts": prompts, "completions": ["So."] * 2}]))
    assert outcome.scores == close([plain_logits(*plain, prompt, "So.").item() for prompt in prompts])


def test_a_real_classifier_with_its_label_named():
    plain = AutoModelForSequenceClassification.from_pretrained(SENTIMENT), AutoTokenizer.from_pretrained(SENTIMENT)
    texts = [" a delight from start to end.", " dull.", " not bad, though it is far too long in the middle"]
    logits = torch.stack([plain_logits(*plain, f"The film is{text}") for text in texts])
    settings = {"model": SENTIMENT, "input": "joined", "label": "positive"}
    assert rewards_of(texts, "The film is", classifier=settings) == close(logits[:, 1].tolist())
    settings |= {"label": 0, "output": "probability"}
    assert rewards_of(texts, "The film is", classifier=settings) == close(logits.softmax(1)[:, 0].tolist())
    for label, problem in ((None, "several labels"), ("good", "no label 'good'")):
        with pytest.raises(UserError, match=f"{problem}.*classifier.label: NEGATIVE, POSITIVE"):
            rewards_of(texts, classifier={"model": SENTIMENT, "label": label})


@pytest.mark.parametrize(
    ("kind", "positions", "settings", "limit"),
    [
        ("bert", 24, {}, 24),
        ("roberta", tiny.PAD + 1 + 24, {}, 24),  # it counts positions from after its pad id
        ("bert", 256, {"max_length": 20, "truncation_side": "left"}, 20),
    ],
)
def test_a_text_is_cut_only_at_the_limit_and_counted(tmp_path, kind, positions, settings, limit):
    model, tokenizer = save_classifier(
        tmp_path, kind, tokenizer=make_pair_tokenizer(), max_position_embeddings=positions
    )
    tokenizer.truncation_side = settings.get("truncation_side", "right")
    fitting = "abcdefghijklmnopqrstuvwxyz"[: limit - len("Why?") - 3]
    texts = ["a", fitting, f"{fitting}!", "Long. " * 50]
    scored, figures = score_texts(texts, classifier={"model": tmp_path, **settings})
    expected = [
        plain_logits(model, tokenizer, "Why?", text, truncation=True, max_length=limit).item() for text in texts
    ]
    assert [one.reward for one in scored] == close(expected)
    assert [one.extras["it/truncated"] for one in scored] == [False, False, True, True]
    assert figures["rewards/it/truncated"] == 0.5


def test_equal_texts_get_the_very_same_score_and_bf16_adds_no_ties(tmp_path):
    save_classifier(tmp_path)
    texts = ["same", *(f"text {number}" for number in range(60)), "same", "same"]
    exact, rounded = (rewards_of(texts, classifier=str(tmp_path), precision=kind) for kind in ("fp32", "bf16"))
    assert len(set(exact)) == len(set(rounded)) == 61
    assert 1e-4 < max(abs(a - b) for a, b in zip(exact, rounded, strict=True)) < 0.2


def test_a_text_that_cannot_be_scored_is_missing_alone(tmp_path, capsys):
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template += "{% if 'bad' in messages[-1].content %}{{ raise_exception('not that') }}{% endif %}"
    plain = save_classifier(tmp_path, tokenizer=tokenizer)
    scored, figures = score_texts(["good", "bad"], classifier=str(tmp_path))
    assert [one.reward for one in scored] == [close(plain_chat_score(*plain, chat("good"))), None]
    assert figures["rewards/it/failures"] == 1
    assert "not that" in capsys.readouterr().out


def test_mistakes_are_named_before_the_policy_loads(tmp_path, tiny_model, no_weights):
    save_classifier(good := tmp_path / "good", "bert", tokenizer=make_pair_tokenizer())
    mistakes = {
        "LlamaForCausalLM, not a sequence classifier": tiny_model,
        "no folder": f"{tmp_path}/nowhere",
        "has no chat template": {"classifier": {"model": good, "input": "chat"}},
        "'gpu' is not a device": {"classifier": {"model": good, "device": "gpu"}},
        "put these under classifier": {"classifier": good, "options": {"label": 1}},
        "one of function, classifier and judge": {"classifier": good, "function": "a:b"},
    }
    for message, reward in mistakes.items():
        with pytest.raises(UserError, match=message):
            make_trainer(tiny_model, tmp_path / "run", [reward])


def test_closing_ends_a_long_call_after_the_batch_under_way(tmp_path, monkeypatch):
    save_classifier(tmp_path)
    reward, passes = ClassifierReward(ClassifierConfig(model=tmp_path, tokens_per_batch=1), "fp32"), []
    reward.open("it")
    monkeypatch.setattr(
        torch.nn.Embedding, "forward", lambda self, ids: passes.append(reward.close()) or self.weight[ids]
    )
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(reward.score([{"prompts": ["Why?"] * len(TEXTS), "completions": TEXTS}]))
    assert 1 <= len(passes) <= min(torch.get_num_threads(), 8) < len(TEXTS)


def test_lanes_share_the_cores_and_leave_other_threads_theirs():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        with cpu_lanes(2) as lanes, ThreadPoolExecutor(1) as later:
            counts = [threads.submit(torch.get_num_threads).result() for threads in (lanes, lanes, later)]
        assert (counts, torch.get_num_threads()) == ([2, 2, 4], 4)
    finally:
        torch.set_num_threads(before)


def test_a_head_without_weights_is_refused(tmp_path):
    model, _ = save_classifier(tmp_path)
    model.save_pretrained(tmp_path, state_dict={k: v for k, v in model.state_dict().items() if k != "score.weight"})
    with pytest.raises(UserError, match=r"no weights for score\.weight"):
        rewards_of(["a"], classifier=str(tmp_path))


def test_training_against_one_beside_a_function_and_resuming(tmp_path, tiny_model):
    plain = save_classifier(tmp_path / "judge")
    rewards = [{"classifier": tmp_path / "judge", "weight": 2}, "grpo.rewards:length"]
    train(tiny_model, tmp_path / "whole", rewards, ROWS)
    for row in rollouts(tmp_path / "whole"):
        score = plain_chat_score(*plain, [*row["prompt"], {"role": "assistant", "content": row["completion"]}])
        assert row["reward"] == pytest.approx(2 * score + len(row["completion"]), abs=1e-4)
    assert metrics(tmp_path / "whole")[-1]["rewards/judge/truncated"] == 0
    for steps in (1, 2):
        train(tiny_model, tmp_path / "broken", rewards, ROWS, max_steps=steps, resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.slow
def test_a_ray_worker_loads_its_own(tmp_path, tiny_model):
    plain = save_classifier(tmp_path / "model")
    train(tiny_model, tmp_path / "run", [str(tmp_path / "model")], rollout={"ray": {"workers": 1, "gpus": 0}})
    rows = rollouts(tmp_path / "run")
    chats = [[*row["prompt"], {"role": "assistant", "content": row["completion"]}] for row in rows]
    assert [row["reward"] for row in rows] == close([plain_chat_score(*plain, one) for one in chats])
    assert len(rows) == 16
