"""Think and answer tags reach the rewards, whether they are special tokens or the prompt opened them."""

import pytest

from grpo.data.tags import completion_prefix
from grpo.models.special_tokens import ResponseDecoder
from grpo.rewards import format_check, tag_count
from tests.envs.toys import Chatter
from tests.rollout.agents.scripted import save_scripted
from tests.runs import rollouts, train
from tests.tiny import make_tokenizer

TAGS = ["<think>", "</think>", "<answer>", "</answer>"]
SAID = ["<think>", "7", "</think>", "<answer>", "4", "</answer>", "<pad>", "<end>"]
REST = "7</think><answer>4</answer>"
EPISODES = {"arguments": {"env_factory": Chatter}, "episodes": {"max_turns": 2}}


def train_saying_tags(folder, opening="", **settings):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(TAGS, special_tokens=True)
    tokenizer.chat_template = tokenizer.chat_template.replace("assistant:", f"assistant:{opening}")
    model = save_scripted(folder / "model", tokenizer, {":": SAID})
    rows = [{"prompt": "Use <think> and <answer>:"}]
    rollout = {"max_completion_length": 80}
    train(model, folder / "run", [format_check, tag_count], rows, max_steps=1, rollout=rollout, **settings)
    return rollouts(folder / "run")[0]


@pytest.mark.parametrize(
    ("opening", "settings", "text"),
    [
        ("", {}, f"<think>{REST}"),
        ("", EPISODES, f"<think>{REST}"),
        ("<think>", {}, REST),
        ("<think>", EPISODES, REST),
        ("", {"data": {"prefill": "Well. <think>"}}, REST),
        ("", {"data": {"prefill": "<think>7", "chat": False}}, REST[1:]),
    ],
    ids=["special", "special in episodes", "template", "template in episodes", "prefill", "prefill of a string"],
)
def test_a_well_formed_response_gets_full_marks(tmp_path, opening, settings, text):
    row = train_saying_tags(tmp_path, opening, **settings)
    assert row["rewards"] == {"format_check": 1, "tag_count": 1}
    assert (row["extras"]["messages"][-1]["content"] if settings is EPISODES else row["completion"]) == text


def test_listed_tokens_that_are_special_reach_rewards_but_a_turn_marker_does_not(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<|step|>", "<|reserved|>"], special_tokens=True)
    model = save_scripted(tmp_path / "model", tokenizer, {":": ["<|step|>", "4", "<|reserved|>", "<end>"]})
    train(model, tmp_path / "run", max_steps=1, loading={"added_tokens": ["<|step|>", "<end>"]})
    train(tmp_path / "run/final", tmp_path / "next", max_steps=1)
    assert {row["completion"] for run in ("run", "next") for row in rollouts(tmp_path / run)} == {"<|step|>4"}


def test_tags_are_told_from_control_tokens():
    tags = ["[THINK]", "[/THINK]", "<|begin_of_thought|>", "<code>", "</code>"]
    controls = ["<user>", "</user>", "<|vision_pad|>", "[INST]", "[/INST]"]
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([*tags, *controls], special_tokens=True)
    tokenizer.chat_template = "{% for turn in messages %}<user>{{ turn.content }}</user>[THINK][/THINK]{% endfor %}"
    ids = tokenizer.encode("".join([*tags, *controls, "a</s><pad><end>"]))
    assert ResponseDecoder(tokenizer).decode(ids) == "".join([*tags, "a"])


@pytest.mark.parametrize(
    ("rendered", "prefill", "prefix"),
    [
        ("Use <think>.<|assistant|><think>\n", "", "<think>\n"),
        ("Use <think>.<|assistant|>\n", "", ""),
        ("assistant\n<think>\n\n</think>\n\n", "", ""),
        ("assistant\n<think>\nFirst,", "First,", "<think>\nFirst,"),
        ("Use <think>. A: Well. <think>So", "Well. <think>So\n", "<think>So"),
        ("Use <think>. A: So", "So", ""),
    ],
)
def test_only_what_begins_the_response_is_its_prefix(rendered, prefill, prefix):
    assert completion_prefix(rendered, prefill) == prefix


def test_an_opened_tag_counts_once_and_a_pattern_may_leave_it_out():
    texts = [REST, f"<think>{REST}", "7"]
    opened = {"completion_prefix": ["<think>\n"] * 3}
    assert format_check(texts, **opened) == [1, 0, 0]
    assert format_check(texts, pattern=r"\d</think>.*", **opened) == [1, 0, 0]
    assert format_check(texts) == [0, 1, 0]
    assert tag_count(texts, **opened) == [1, 0.75, 0.25]
