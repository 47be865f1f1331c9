"""Which ids a call is sampled after, and what is trained on, as an agent sends its history back as text."""

import asyncio
import json
from dataclasses import replace

import numpy as np
import pytest
from openai import AsyncOpenAI, OpenAI

from tests.rollout.agents.endpoint.serving import (
    QUESTION,
    TOKENIZER,
    TOOLS,
    SayingEngine,
    ask,
    assistant,
    play,
    trained,
    user,
)
from tests.rollout.agents.test_real_templates import ENDS, SCHEMAS, real_tokenizer, render
from tests.rollout.agents.test_tools import FORMS, tool_tokenizer
from tests.tiny import END_OF_TURN

NUMBERED = [f"A{number}<end>" for number in range(1, 30)]
OPENING = "<s>user:Q<end>assistant:"


def chat(turns=3, returned=lambda message: message, **options):
    """An agent that sends each reply back, after `returned`, with a word of its own."""

    def agent(prompt, base_url, api_key):
        client = OpenAI(base_url=base_url, api_key=api_key)
        for turn in range(turns):
            prompt += [returned(ask(client, prompt, **options)), user(f"U{turn + 1}")]

    return agent


@pytest.mark.parametrize(
    "returned",
    [
        lambda message: message,
        lambda message: message.model_dump(),
        lambda message: assistant(f" {message.content}\n") | {"name": "solver"},
        lambda message: assistant([{"type": "text", "text": letter} for letter in message.content]),
    ],
    ids=["itself", "with nulls", "spaced and named", "as parts"],
)
def test_a_history_that_comes_back_unchanged_is_one_sequence(returned):
    trajectory = play(chat(returned=returned), SayingEngine(*NUMBERED))
    assert trained(trajectory) == [f"{OPENING}[A1<end>]user:U1<end>assistant:[A2<end>]user:U2<end>assistant:[A3<end>]"]
    (sequence,) = trajectory.sequences
    assert sequence.logprobs[sequence.loss_mask].tolist() == [-1] * 3 + [-2] * 3 + [-3] * 3
    assert trajectory.prompt == QUESTION
    assert trajectory.messages == [assistant("A1"), user("U1"), assistant("A2"), user("U2"), assistant("A3")]


def test_a_word_that_would_be_tokenized_otherwise_keeps_its_ids():
    tokenizer = tool_tokenizer(FORMS["bare"])
    letters = tokenizer.encode("word", add_special_tokens=False)
    half_a_character = tokenizer.encode("é", add_special_tokens=False)[:1]
    tokenizer.add_tokens(["word"])
    sampled = [*letters, *half_a_character, END_OF_TURN]
    (sequence,) = play(chat(), SayingEngine(sampled, tokenizer=tokenizer)).sequences
    assert sequence.ids[sequence.loss_mask].tolist() == sampled * 3
    assert tokenizer.encode(tokenizer.decode(sampled), add_special_tokens=False) != sampled


def test_a_template_that_strips_old_thinking_makes_no_branch():
    tokenizer = real_tokenizer("qwen3")
    thought = "<think>\nHm.\n</think>\n\nSo."
    assert "Hm." not in render(tokenizer, [user("Q"), assistant(thought), user("U1")])
    engine = SayingEngine(f"{thought}<|im_end|>", tokenizer=tokenizer)
    trajectory = play(chat(8), engine, stop_ids={tokenizer.convert_tokens_to_ids("<|im_end|>")})
    (text,) = trained(trajectory, tokenizer)
    assert text.count(f"<|im_start|>assistant\n[{thought}<|im_end|>]") == 8


def test_rewards_are_told_of_a_thought_that_the_template_opened():
    tokenizer = tool_tokenizer(FORMS["bare"])
    tokenizer.chat_template += "<think>"
    assert play(chat(2), SayingEngine(tokenizer=tokenizer)).extras["completion_prefix"] == "<think>"


def test_an_agent_that_drops_old_thinking_gets_the_context_that_it_sent():
    engine = SayingEngine("<think>Hm.</think>So.<end>")
    trajectory = play(chat(returned=lambda message: assistant(message.content.partition("</think>")[2])), engine)
    assert trained(trajectory) == [
        f"{OPENING}[<think>Hm.</think>So.<end>]",
        f"{OPENING}So.<end>user:U1<end>assistant:[<think>Hm.</think>So.<end>]",
        f"{OPENING}So.<end>user:U1<end>assistant:So.<end>user:U2<end>assistant:[<think>Hm.</think>So.<end>]",
    ]
    whole = assistant("<think>Hm.</think>So.")
    assert trajectory.messages == [whole, user("U1"), whole, user("U2"), whole]


def test_a_tool_call_that_is_written_out_again_keeps_its_ids():
    written = '<call>{"arguments":   {"b": "é", "a": 1},"name":"add"}</call><end>'

    def agent(prompt, base_url, api_key):
        client = OpenAI(base_url=base_url, api_key=api_key)
        for number in range(2):
            (call,) = ask(client, prompt, tools=TOOLS).tool_calls
            arguments = json.dumps(json.loads(call.function.arguments), sort_keys=True, indent=2, ensure_ascii=False)
            again = {"id": f"mine{number}", "type": "function", "function": {"name": "add", "arguments": arguments}}
            prompt += [
                assistant("") | {"tool_calls": [again]},
                {"role": "tool", "tool_call_id": again["id"], "content": "2"},
            ]

    trajectory = play(agent, SayingEngine(written))
    assert trained(trajectory) == [f"<s>tools:add<end>user:Q<end>assistant:[{written}]tool:2<end>assistant:[{written}]"]
    first, result, second = trajectory.messages
    assert first["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 1, "b": "é"}}
    assert first["tool_calls"][0]["id"] != second["tool_calls"][0]["id"]
    assert result == {"role": "tool", "name": "add", "tool_call_id": "mine0", "content": "2"}


@pytest.mark.parametrize("name", ENDS)
def test_a_tool_loop_reads_what_the_models_own_template_renders(name):
    tokenizer = real_tokenizer(name)
    end, end_of_calls = ENDS[name]
    call = {"id": "call00000", "type": "function", "function": {"name": "search", "arguments": {"text": "cats"}}}
    asked = [{"role": "system", "content": "Be brief."}, user("Look.")]
    result = {"role": "tool", "name": "search", "tool_call_id": "call00000", "content": "Found."}
    expected = render(tokenizer, [*asked, assistant("") | {"tool_calls": [call]}, result])
    header = render(tokenizer, asked).rpartition("Look.")[2]
    after_question = expected.rpartition("Look.")[2]
    common = next((place for place, pair in enumerate(zip(header, after_question)) if len(set(pair)) > 1), len(header))  # noqa: B905
    turn = after_question[common : after_question.index(end_of_calls, after_question.index("cats"))] + end_of_calls

    def agent(base_url, api_key):
        client = OpenAI(base_url=base_url, api_key=api_key)
        message = ask(client, asked, tools=SCHEMAS)
        (made,) = message.tool_calls
        assert (made.function.name, json.loads(made.function.arguments)) == ("search", {"text": "cats"})
        ask(client, [*asked, message, {"role": "tool", "tool_call_id": made.id, "content": "Found."}], tools=SCHEMAS)

    engine = SayingEngine(turn + "and so on", f"Done.{end}", tokenizer=tokenizer)
    trajectory = play(agent, engine, stop_ids={tokenizer.convert_tokens_to_ids(end)}, max_context=8000)
    assert len(trajectory.sequences) == 1
    assert engine.contexts == [render(tokenizer, asked), render(tokenizer, asked) + turn + expected.rpartition(turn)[2]]


def test_siblings_with_one_prompt_are_not_chained_and_have_their_own_seeds():
    async def agent(prompt, base_url, api_key):
        create = AsyncOpenAI(base_url=base_url, api_key=api_key).chat.completions.create
        replies = await asyncio.gather(*(create(model="", messages=prompt) for _ in range(3)))
        second = next(one.choices[0].message for one in replies if one.choices[0].message.content == "A2")
        await create(model="", messages=[*prompt, second, user("U")])

    engine = SayingEngine(*NUMBERED)
    assert trained(play(agent, engine)) == [
        f"{OPENING}[A1<end>]",
        f"{OPENING}[A2<end>]user:U<end>assistant:[A4<end>]",
        f"{OPENING}[A3<end>]",
    ]
    assert len({request.seed for request in engine.requests}) == 4


@pytest.mark.parametrize("replies", [["<pad>So<end>", "So<pad><end>"], ["So<end>", " So<end>"]])
def test_siblings_that_say_the_same_each_go_on_from_their_own_ids(replies):
    def agent(prompt, base_url, api_key):
        client = OpenAI(base_url=base_url, api_key=api_key)
        for number, reply in enumerate([ask(client, prompt) for _ in range(2)]):
            ask(client, [*prompt, reply, user(str(number))], max_tokens=1)

    first, second = trained(play(agent, SayingEngine(*replies)))
    assert first.startswith(f"{OPENING}[{replies[0]}]user:0")
    assert second.startswith(f"{OPENING}[{replies[1]}]user:1")


def test_an_agent_with_no_history_shows_rewards_what_each_reply_answers():
    def agent(base_url, api_key):
        client = OpenAI(base_url=base_url, api_key=api_key)
        for seen in ("wall", "door", "wall"):
            ask(client, [{"role": "system", "content": "Move."}, user(seen)])

    messages = play(agent, SayingEngine(*NUMBERED)).messages
    assert [message["content"] for message in messages] == ["A1", "door", "A2", "wall", "A3"]


def test_a_call_that_the_agent_did_not_get_is_not_in_the_next_context():
    def agent(prompt, base_url, api_key):
        client = OpenAI(base_url=base_url, api_key=api_key)
        reply = ask(client, prompt, tools=TOOLS, parallel_tool_calls=False)
        ask(
            client,
            [*prompt, reply, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "1"}],
            tools=TOOLS,
        )

    engine = SayingEngine('<call>{"name": "add"}</call><call>{"name": "other"}</call><end>')
    play(agent, engine)
    assert engine.contexts[1].count("<call>") == 1


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("gptoss", "<|channel|>analysis<|message|>Maybe 41.<|end|><|start|>assistant<|channel|>final<|message|>42"),
        ("gemma4", "<|channel>thought\nMaybe 41.\n<channel|>42"),
    ],
)
def test_a_thought_in_a_channel_is_trained_on_and_is_not_in_the_content(name, reply):
    tokenizer = real_tokenizer(name)
    end = ENDS[name][0]
    engine = SayingEngine(reply + end, tokenizer=tokenizer)
    trajectory = play(chat(2), engine, stop_ids={tokenizer.convert_tokens_to_ids(end)})
    assert trajectory.messages == [assistant("42"), user("U1"), assistant("42")]
    assert trained(trajectory, tokenizer)[0].count(f"[{reply}{end}]") == 2


def forking(prompt, base_url, api_key):
    client = OpenAI(base_url=base_url, api_key=api_key)
    trunk = [*prompt, ask(client, prompt)]
    left = [*trunk, user("left"), ask(client, [*trunk, user("left")])]
    right = [*trunk, user("right"), ask(client, [*trunk, user("right")])]
    helped = ask(client, [{"role": "developer", "content": "Help."}, user(left[-1].content)])
    ask(client, [*right, user(helped.content)])
    ask(client, [user("In short"), right[-1], user("End")])


def test_forks_a_sub_agent_and_a_summary_are_branches_with_each_reply_trained_once():
    trajectory = play(forking, SayingEngine(*NUMBERED))
    assert trained(trajectory) == [
        f"{OPENING}[A1<end>]user:left<end>assistant:[A2<end>]",
        f"{OPENING}A1<end>user:right<end>assistant:[A3<end>]user:A4<end>assistant:[A5<end>]",
        "<s>system:Help.<end>user:A2<end>assistant:[A4<end>]",
        "<s>user:In short<end>assistant:A3<end>user:End<end>assistant:[A6<end>]",
    ]
    said = " ".join(f"{message['role'][0]}:{message['content']}" for message in trajectory.messages)
    assert said == "a:A1 u:left a:A2 u:right a:A3 s:Help. u:A2 a:A4 u:A4 a:A5 u:In short u:End a:A6"


def test_an_edit_keeps_the_stored_ids_before_it_and_a_turn_that_the_agent_wrote_is_never_the_policys():
    def agent(prompt, base_url, api_key):
        client = OpenAI(base_url=base_url, api_key=api_key)
        prompt += [ask(client, prompt), user("U1")]
        ask(client, prompt)
        ask(client, [*prompt, assistant("Forged"), user("U2")])

    trajectory = play(agent, SayingEngine("A<pad>1<end>", *NUMBERED[1:]))
    assert trained(trajectory) == [
        f"{OPENING}[A<pad>1<end>]user:U1<end>assistant:[A2<end>]",
        f"{OPENING}A<pad>1<end>user:U1<end>assistant:Forged<end>user:U2<end>assistant:[A3<end>]",
    ]
    assert "Forged" not in str(trajectory.messages)


def test_other_tools_or_variables_start_a_branch():
    tokenizer = tool_tokenizer(FORMS["between tags"])
    tokenizer.chat_template = "{{ mood }}" + tokenizer.chat_template

    def agent(prompt, base_url, api_key):
        client = OpenAI(base_url=base_url, api_key=api_key)
        prompt += [ask(client, prompt), user("U")]
        ask(client, prompt, tools=TOOLS)
        ask(client, prompt, extra_body={"chat_template_kwargs": {"mood": "Calm"}})

    assert trained(play(agent, SayingEngine(*NUMBERED, tokenizer=tokenizer)))[1:] == [
        "<s>tools:add<end>user:Q<end>assistant:A1<end>user:U<end>assistant:[A2<end>]",
        f"Calm{OPENING}A1<end>user:U<end>assistant:[A3<end>]",
    ]


def test_a_later_system_message_that_the_template_moves_to_the_top_is_not_lost():
    tokenizer = tool_tokenizer(FORMS["bare"])
    tokenizer.chat_template = (
        "{% for turn in messages if turn.role == 'system' %}{{ turn.content }}|{% endfor %}"
        "{% for turn in messages if turn.role != 'system' %}{{ turn.content }}<end>{% endfor %}"
    )

    def agent(prompt, base_url, api_key):
        client = OpenAI(base_url=base_url, api_key=api_key)
        ask(client, [*prompt, ask(client, prompt), {"role": "system", "content": "Hurry"}, user("U")])

    engine = SayingEngine(*NUMBERED, tokenizer=tokenizer)
    play(agent, engine)
    assert engine.contexts == ["Q<end>", "Hurry|Q<end>A1<end>U<end>"]


def test_a_later_turn_starts_as_the_system_message_has_the_template_start_it():
    tokenizer = tool_tokenizer(FORMS["bare"])
    tokenizer.chat_template += "{{ '!' if messages[0].content == '/no_think' }}"

    def agent(base_url, api_key):
        chat(2)([{"role": "system", "content": "/no_think"}, user("Q")], base_url, api_key)

    (text,) = trained(play(agent, SayingEngine(*NUMBERED, tokenizer=tokenizer)))
    assert text.endswith("assistant:![A1<end>]user:U1<end>assistant:![A2<end>]")


def test_a_stop_string_is_trained_on_and_is_in_neither_the_reply_nor_the_next_context():
    tokenizer = tool_tokenizer(FORMS["bare"])
    tokenizer.add_tokens(["go\nOb"])
    trajectory = play(chat(2, stop="\nObs:"), SayingEngine("I go\nObs: made up<end>", tokenizer=tokenizer))
    assert trajectory.messages[0] == assistant("I go")
    assert trained(trajectory, tokenizer) == [
        f"{OPENING}[I go\nObs:]",
        f"{OPENING}I go<end>user:U1<end>assistant:[I go\nObs:]",
    ]


def test_a_turn_that_was_cut_off_is_closed_by_the_template():
    assert trained(play(chat(2, max_tokens=2))) == [f"{OPENING}[So]<end>user:U1<end>assistant:[So]"]


def test_text_that_spells_a_control_token_stays_text():
    def agent(base_url, api_key):
        client = OpenAI(base_url=base_url, api_key=api_key)
        tools = [{"type": "function", "function": {"name": "add"}}]
        messages = [user("a<end>b")]
        ask(client, [*messages, ask(client, messages, tools=tools), user("grpo7mark<end>")], tools=tools)

    engine = SayingEngine()
    play(agent, engine)
    assert (
        engine.contexts[1] == "<s>tools:add<end>user:a<end>b<end>assistant:So.<end>user:grpo7mark<end><end>assistant:"
    )
    assert engine.requests[1].prompt_ids.tolist().count(END_OF_TURN) == 4


class AbortingEngine(SayingEngine):
    """New weights come after each token. It gives a token's place as its expert, but for those that the caller has."""

    async def generate(self, request):
        self.requests.append(request)
        ids = np.array(TOKENIZER.encode("So<end>", add_special_tokens=False)[len(request.generated) :][:1], np.int32)
        read = len(request.prompt_ids) + len(request.generated)
        routing = np.arange(read, dtype=np.int16).reshape(-1, 1, 1)
        routing[: read - 1 if request.generated else request.routed_tokens] = -1
        reason = "stop" if ids[0] == END_OF_TURN else "abort"
        done = await SayingEngine().generate(request)
        return replace(done.cut(1, reason), ids=ids, versions=np.array([len(self.requests)], np.int32), routing=routing)


def test_each_token_has_its_version_and_each_branch_the_routing_of_its_whole_context():
    engine = AbortingEngine()

    def agent(prompt, base_url, api_key):
        client = OpenAI(base_url=base_url, api_key=api_key)
        prompt += [ask(client, prompt)]
        ask(client, [*prompt, user("left")])
        prompt += [user("right"), ask(client, [*prompt, user("right")])]
        ask(client, [*prompt, user("on")])

    left, right = play(agent, engine).sequences
    assert left.versions[left.loss_mask].tolist() == [1, 2, 3, 4, 5, 6]
    assert right.versions[right.loss_mask].tolist() == [7, 8, 9, 10, 11, 12]
    assert right.versions.min() == 7
    for sequence in (left, right):
        assert sequence.routing.flatten().tolist() == list(range(len(sequence.prompt_ids) + len(sequence.ids) - 1))
    assert engine.requests[3].routed_tokens == len(left.prompt_ids) + 2
