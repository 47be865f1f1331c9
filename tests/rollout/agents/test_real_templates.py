"""Episodes with tools on real models' chat templates, which TRL bundles. Each template's rendering is the reference."""

import asyncio
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from transformers.utils import get_json_schema

from grpo.envs.config import EpisodesConfig
from grpo.records import Task
from grpo.rollout.agents.choice import plan_agent
from grpo.rollout.agents.interface import AgentContext, Attempt
from grpo.rollout.agents.template import Template
from grpo.rollout.engines.interface import NOTHING, Generation, SamplingParams
from tests.rollout.agents.test_tools import STOPS, tool_tokenizer
from tests.tiny import END_OF_TURN, make_tokenizer

pytestmark = pytest.mark.skipif(not find_spec("trl"), reason="needs TRL's chat templates")

# Each template's end of an answer, which is the only stop token that the run is given, and its end of a turn of calls.
ENDS = {
    "gptoss": ("<|return|>", "<|call|>"),
    "gemma4": ("<turn|>", "<|tool_response>"),
    "gemma4_v5": ("<turn|>", "<|tool_response>"),
    "glm4moe": ("<|user|>", "<|observation|>"),
    "glm5_1": ("<|user|>", "<|observation|>"),
    "mistral_medium_3_5": ("</s>", "</s>"),
    "lfm2_2_5_v4": ("<|im_end|>", "<|im_end|>"),
    "olmo3_instruct": ("<|im_end|>", "<|im_end|>"),
    "qwen2_5": ("<|im_end|>", "<|im_end|>"),
    "qwen3_5_nothink": ("<|im_end|>", "<|im_end|>"),
    "llama3_1": ("<|eot_id|>", "<|eot_id|>"),
}
QUESTION = [{"role": "user", "content": "Please look."}]
ARGUMENTS = {
    "text": "007",
    "count": 3,
    "scale": 0.5,
    "exact": False,
    "tags": ["a, b", 'it\'s "so"\n<x>'],
    "where": {"x": 1},
}


async def search(text: str, count: int = 1, scale: float = 1, exact: bool = True, tags: list = (), where: dict = ()):
    """Searches.

    Args:
        text: What.
        count: How many.
        scale: How far.
        exact: Whether exactly.
        tags: With what.
        where: Where.
    """
    return f"found {text!r} {count!r} {scale!r} {exact!r} {len(tags)}"


SCHEMAS = [get_json_schema(search)]


@cache
def real_tokenizer(name):
    """A token for each byte, and the template's markers."""
    return with_real_template(make_tokenizer(), name)


def with_real_template(tokenizer, name):
    """Gives a tokenizer the template, and its markers as the real tokenizers have them: special or only added."""
    template = (Path(find_spec("trl").origin).parent / f"chat_templates/{name}.jinja").read_text()
    tokenizer.chat_template = template
    special = re.findall(r'<\|[\w"]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]', template)
    tokenizer.add_tokens(sorted({*special, *(["<|constrain|>"] if name == "gptoss" else [])}), special_tokens=True)
    tokenizer.add_tokens(
        sorted(set(re.findall(r"</?(?:think|tool_call|tool_response|arg_\w+|function_calls)>", template)))
    )
    return tokenizer


def render(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, tools=SCHEMAS, tokenize=False, add_generation_prompt=True)


class ScriptedEngine:
    """Writes the given turns, and rambles on after any that the request does not stop."""

    def __init__(self, tokenizer, turns):
        self._turns = iter(tokenizer.encode(turn + "and so on", add_special_tokens=False) for turn in turns)

    async def generate(self, request):
        ids = next(self._turns)
        ends = [place + 1 for place, token in enumerate(ids) if token in request.sampling.stop_token_ids]
        ids = np.array(ids[: min(ends, default=len(ids))], np.int32)
        return Generation(ids, np.zeros(len(ids), np.float32), np.zeros(len(ids), np.int32), "stop")


def play(tokenizer, turns, stop):
    """The trajectory of an episode in which the policy writes these turns."""
    stop_ids = frozenset([tokenizer.convert_tokens_to_ids(stop)])
    context = AgentContext(tokenizer, stop_ids, engine_is_local=False, processes=None)
    agent = plan_agent(EpisodesConfig(), tools=[search]).agent_factory()(context)
    prompt_ids = np.array(tokenizer.encode(render(tokenizer, QUESTION), add_special_tokens=False), np.int32)
    attempt = Attempt(
        engine=ScriptedEngine(tokenizer, turns),
        task=Task(0, QUESTION, prompt_ids, columns={}),
        sampling=SamplingParams(5000, stop_token_ids=stop_ids),
        seed=0,
        group=0,
        group_seed=0,
        draft=NOTHING,
        save_draft=lambda _: None,
    )
    return asyncio.run(agent.run(attempt)).trajectory


def answer(name):
    thought = {"gptoss": "<|channel|>analysis<|message|>So.<|end|><|start|>assistant<|channel|>final<|message|>"}
    thought["gemma4"] = "<|channel>thought\nSo.<channel|>"
    thought["glm5_1"] = "</think>"
    return thought.get(name, "") + "It is [4]." + ENDS[name][0]


def exchange(arguments, results):
    """A turn that makes these calls, and their results."""
    calls = [
        {"id": f"call0000{number}", "type": "function", "function": {"name": "search", "arguments": one}}
        for number, one in enumerate(arguments)
    ]
    replies = [
        {"role": "tool", "name": "search", "tool_call_id": call["id"], "content": result}
        for call, result in zip(calls, results, strict=True)
    ]
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *replies]


def written_turn(name, before, messages):
    """What the policy writes, for the template to render `messages` after `before`."""
    tokenizer = real_tokenizer(name)
    prompt = render(tokenizer, before)
    whole = render(tokenizer, before + messages)
    assert whole.startswith(prompt)
    return "".join(whole.removeprefix(prompt).partition(ENDS[name][1])[:2])


@pytest.mark.parametrize("name", ENDS)
def test_an_episode_is_what_the_template_renders(name):
    tokenizer = real_tokenizer(name)
    first = exchange([ARGUMENTS], ["found '007' 3 0.5 False 2"])
    second = exchange([{"text": "a"}, {"text": "b"}], ["found 'a' 1 1 True 0", "found 'b' 1 1 True 0"])
    if name in ("gptoss", "llama3_1"):  # one call a turn
        second = exchange([{"text": "a"}], ["found 'a' 1 1 True 0"])
    turns = [written_turn(name, QUESTION, first), written_turn(name, QUESTION + first, second), answer(name)]
    trajectory = play(tokenizer, turns, stop=ENDS[name][0])

    (sequence,) = trajectory.sequences
    whole = render(tokenizer, QUESTION + first + second) + answer(name)
    assert [*sequence.prompt_ids, *sequence.ids] == tokenizer.encode(whole, add_special_tokens=False)
    assert tokenizer.decode(sequence.ids[sequence.loss_mask]) == "".join(turns)
    messages = [one | {"content": one["content"].rpartition("</think>")[2]} for one in trajectory.messages]
    assert messages == [*first, *second, {"role": "assistant", "content": "It is [4]."}]


@pytest.mark.parametrize("name", ENDS)
def test_a_malformed_call_is_an_error_that_the_policy_reads(name):
    tokenizer = real_tokenizer(name)
    call = written_turn(name, QUESTION, exchange([{"text": "abc"}], ["found"]))
    cut_short = call.partition("abc")[0] + "ab" + ENDS[name][1]
    trajectory = play(tokenizer, [cut_short, answer(name)], stop=ENDS[name][0])
    assert [message["role"] for message in trajectory.messages] == ["assistant", "tool", "assistant"]
    assert trajectory.messages[1]["content"].startswith("Error: ")
    assert "Error: " in trajectory.text


@pytest.mark.parametrize(
    ("name", "turn", "words"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>Use to=functions.x.<|end|><|start|>assistant<|channel|>commentary "
            'to=functions.search <|constrain|>json<|message|>{"text":"a"}<|call|>',
            "",
        ),
        (
            "gemma4",
            '<|channel>thought\nSo.<channel|>Wait.<|tool_call>call:search{text:<|"|>a<|"|>}<tool_call|>',
            "Wait.",
        ),
        (
            "glm5_1",
            "No <tool_call> yet.</think>Wait."
            "<tool_call>search<arg_key>text</arg_key><arg_value>a</arg_value></tool_call>",
            "No <tool_call> yet.</think>Wait.",
        ),
        ("mistral_medium_3_5", '[THINK]So.[/THINK][TOOL_CALLS]search[ARGS]{"text": "a"}</s>', "[THINK]So.[/THINK]"),
        ("lfm2_2_5_v4", '<|tool_call_start|>[search(text="a")]<|tool_call_end|>Searching.', ""),
    ],
    ids=range(5),
)
def test_calls_as_the_models_write_them_after_thinking(name, turn, words):
    tokenizer = real_tokenizer(name)
    template = Template(tokenizer, [tokenizer.convert_tokens_to_ids(ENDS[name][0])], SCHEMAS)
    found, calls = template.read_calls(tokenizer.encode(turn, add_special_tokens=False))
    assert found == words
    assert [(call.name, call.arguments) for call in calls] == [("search", {"text": "a"})]


@pytest.mark.parametrize("words", ["<think>No <tool_call> yet.</think>Wait.", "</think>"])
@pytest.mark.parametrize(
    ("name", "end", "call"),
    [
        ("glm5_1", "<|user|>", "<tool_call>search<arg_key>text</arg_key><arg_value>a</think>b</arg_value></tool_call>"),
        ("qwen3", "<|im_end|>", '<tool_call>\n{"name": "search", "arguments": {"text": "a</think>b"}}\n</tool_call>'),
    ],
    ids=["glm", "qwen"],
)
def test_a_tag_in_an_argument_ends_no_thought(name, end, call, words):
    tokenizer = real_tokenizer(name)
    template = Template(tokenizer, [tokenizer.convert_tokens_to_ids(end)], SCHEMAS)
    found, calls = template.read_calls(tokenizer.encode(words + call, add_special_tokens=False))
    assert found == words
    assert [one.arguments for one in calls] == [{"text": "a</think>b"}]


@pytest.mark.parametrize(
    ("form", "written"),
    [
        (
            '[TOOL_CALLS][{{ (f | tojson)[:-1] }}, "id": "{{ call.id }}"}]',
            '[TOOL_CALLS][{"name": "search", "arguments": {"text": "a"}, "id": "%s"}]',
        ),
        (
            "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ call.id }}[ARGS]{{ f.arguments | tojson }}",
            '[TOOL_CALLS]search[CALL_ID]%s[ARGS]{"text": "a"}',
        ),
    ],
    ids=["list", "tokens"],
)
@pytest.mark.parametrize(("own_id", "told_id"), [("aB3dE6gH9", "aB3dE6gH9"), ("short", "call00000")])
def test_a_result_repeats_the_id_of_its_call(form, written, own_id, told_id):
    """As earlier versions of Mistral's template, which refuse an id that is not nine characters long."""
    tokenizer = tool_tokenizer("{% if call.id | length != 9 %}{{ raise_exception('id') }}{% endif %}" + form)
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "{{ turn.role }}", "{{ turn.role }}{{ turn.tool_call_id }}"
    )
    tokenizer.add_tokens(["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"], special_tokens=True)
    trajectory = play(tokenizer, [written % own_id + "<end>", "So.<end>"], stop="<end>")
    assert f"tool{told_id}:found 'a'" in trajectory.text
    assert [message["content"] for message in trajectory.messages[::2]] == ["", "So."]


def test_the_tokenizers_own_parser_reads_a_form_that_nothing_else_does():
    form = "<call>{{ f.name }}{% for key, value in f.arguments.items() %};{{ key }} is {{ value }}{% endfor %}<done>"
    tokenizer = tool_tokenizer(form)
    tokenizer.add_tokens(["<call>", "<done>"], special_tokens=True)
    calls = {
        "open_pattern": r"<call>(?P<name>\w+)",
        "close": "<done>",
        "repeats": True,
        "content": "kv-lines",
        "content_args": {"line_sep": ";", "kv_sep": " is "},
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    }
    tokenizer.response_template = {"start_anchor": "assistant:", "fields": {"content": {}, "tool_calls": calls}}
    turns = ["<call>search;text is 7;count is 7<done><end>", "<call> ?<done><end>", "So.<end>"]
    replies = [message["content"] for message in play(tokenizer, turns, stop="<end>").messages[1::2]]
    assert replies == ["found '7' 7 1 True 0", "Error: the tool call is malformed, and nothing was run."]


def test_a_turn_that_awaits_a_result_gets_one_though_the_tokenizers_parser_finds_no_call(monkeypatch):
    """This parser reads the template's order of recipient and channel, and gpt-oss writes the other."""
    tokenizer = real_tokenizer("gptoss")
    calls = {
        "open_pattern": r"to=functions\.(?P<name>\w+)<\|channel\|>commentary json<\|message\|>",
        "content": "json",
        "transform": {"name": "{name}", "arguments": "{content}"},
    }
    monkeypatch.setattr(tokenizer, "response_template", {"start_anchor": "assistant", "fields": {"tool_calls": calls}})
    turns = [
        '<|channel|>commentary to=functions.search<|message|>{"text": "a"}<|call|>',
        '<|channel|>commentary<|message|>{"text": "a"}<|call|>',
        answer("gptoss"),
    ]
    replies = [message["content"] for message in play(tokenizer, turns, stop="<|return|>").messages[1::2]]
    assert replies == ["found 'a' 1 1 True 0", "Error: the tool call is malformed, and nothing was run."]


def test_a_thought_that_the_template_opens_after_a_result_is_no_part_of_the_answer():
    tokenizer = real_tokenizer("gemma4_v5")
    template = Template(tokenizer, [], SCHEMAS, variables={"enable_thinking": True})
    ids = tokenizer.encode("So.<channel|>It is 4.", add_special_tokens=False)
    assert template.read_calls(ids, follows_result=True) == ("It is 4.", [])


def test_an_empty_turn_ends_the_episode():
    assert play(real_tokenizer("gemma4"), ["<turn|>"], stop="<turn|>").messages == [
        {"role": "assistant", "content": ""}
    ]


def test_a_template_that_reads_only_lists_of_parts():
    tokenizer = make_tokenizer()
    parts = "{% for part in turn.content %}{{ part.text }}{% endfor %}"
    tokenizer.chat_template = tokenizer.chat_template.replace("{{ turn.content }}", parts)
    ids = Template(tokenizer, STOPS).between_turns([{"role": "user", "content": "So."}], END_OF_TURN)
    assert tokenizer.decode(ids) == "user:So.<end>assistant:"
