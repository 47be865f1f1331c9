"""Which tokens `grpo sft` trains, and after which context. Real models' templates come from TRL's bundle."""

import string

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from grpo.models.quoting import Quoter
from grpo.runtime.errors import UserError
from tests.tiny import BOS, END_OF_TURN, EOS, make_model, make_tokenizer
from tests.trainer.supervised.conversations import (
    TOOLS,
    assistant,
    call,
    read,
    real_template,
    result,
    save_with_template,
    trained_texts,
    turns,
    user,
    write_jsonl,
)

DEEPSEEK_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"
# Each template's stop tokens, and how its model writes the answer "{}" when it does not think.
ANSWERS = {
    "smollm2": (["<|im_end|>"], "{}<|im_end|>"),
    "qwen2_5": (["<|im_end|>"], "{}<|im_end|>"),
    "qwen3": (["<|im_end|>"], "<think>\n\n</think>\n\n{}<|im_end|>"),
    "qwen3_5_think": (["<|im_end|>"], "\n</think>\n\n{}<|im_end|>"),
    "qwen3_5_nothink": (["<|im_end|>"], "{}<|im_end|>"),
    "qwen3_8": (["<|im_end|>"], "\n</think>\n\n{}<|im_end|>"),
    "llama3_1": (["<|eot_id|>"], "{}<|eot_id|>"),
    "gemma3": (["<end_of_turn>"], "{}<end_of_turn>"),
    "gemma4": (["<turn|>"], "{}<turn|>"),
    "gemma4_v10": (["<turn|>"], "{}<turn|>"),
    "gptoss": (["<|return|>"], "<|channel|>final<|message|>{}<|return|>"),
    "glm5_1": (["<|user|>", "<|observation|>"], "</think>{}<|user|>"),
    "mistral": ([], " {}</s>"),
    "phi3": (["<|end|>"], "{}<|end|>"),
    "olmo3_think": (["<|im_end|>"], "</think>{}</s>"),
    "deepseek_r1_distill": ([DEEPSEEK_END], "\n</think>\n\n{}" + DEEPSEEK_END),
    "deepseek_r1_distill_v2": ([DEEPSEEK_END], "{}" + DEEPSEEK_END),
}
CALLS = {
    "qwen2_5": '<tool_call>\n{"name": "look", "arguments": {"x": 1}}\n</tool_call><|im_end|>',
    "qwen3": '<think>\n\n</think>\n\n<tool_call>\n{"name": "look", "arguments": {"x": 1}}\n</tool_call><|im_end|>',
    "llama3_1": '{"name": "look", "parameters": {"x": 1}}<|eot_id|>',
    "gemma4": "<|tool_call>call:look{x:1}<tool_call|><|tool_response>",
    "gptoss": ' to=functions.look<|channel|>commentary json<|message|>{"x": 1}<|call|>',
    "glm5_1": "</think><tool_call>look<arg_key>x</arg_key><arg_value>1</arg_value></tool_call><|observation|>",
}
INLINE = assistant("<think>\nHm.\n</think>\n\nFour.")
FIELD = assistant("Four.", reasoning_content="Hm.")


@pytest.fixture
def example_of(tmp_path):
    """Gives the objective and the example for a row, under a real template."""

    def make(name, row, **data):
        model = save_with_template(tmp_path / "model", real_template(name), ANSWERS[name][0])
        objective, (example,) = read(model, write_jsonl(tmp_path / "rows.jsonl", [row]), **data)
        return objective, example

    return make


def assert_contexts_are_those_of_inference(objective, example, messages, tools=None):
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    render = objective.model.tokenizer.apply_chat_template
    prompts = [render(messages[:index], tools=tools, add_generation_prompt=True)["input_ids"] for index in answers]
    assert [context for context, _ in turns(example)] == prompts


@pytest.mark.parametrize("name", ANSWERS)
def test_each_answer_is_trained_with_its_stop_token_after_the_prompt_of_inference(name, example_of):
    system = {"role": "system", "content": "Be brief."}
    messages = [system, user("One?"), assistant("Yes."), user("Two?"), assistant("No."), user("Thanks.")]
    objective, example = example_of(name, {"messages": messages})
    assert trained_texts(objective, example) == [ANSWERS[name][1].format(words) for words in ("Yes.", "No.")]
    assert_contexts_are_those_of_inference(objective, example, messages)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_trained_up_to_where_the_model_awaits_its_result(name, example_of):
    messages = [user("Look."), assistant("", tool_calls=[call({"x": 1})]), result("A cat."), assistant("Cat.")]
    objective, example = example_of(name, {"messages": messages, "tools": TOOLS})
    assert trained_texts(objective, example) == [CALLS[name], ANSWERS[name][1].format("Cat.")]
    assert_contexts_are_those_of_inference(objective, example, messages, TOOLS)


@pytest.mark.parametrize("answer", [INLINE, FIELD], ids=["inline", "field"])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "qwen3_8", "deepseek_r1_distill"])
def test_thinking_is_trained_in_every_turn_and_opened_only_once(name, answer, example_of):
    messages = [user("One?"), answer, user("Two?"), answer]
    objective, example = example_of(name, {"messages": messages})
    opening = "<think>\n" if name == "qwen3" else ""
    assert trained_texts(objective, example) == 2 * [f"{opening}Hm.\n</think>\n\nFour.{ANSWERS[name][0][0]}"]
    assert_contexts_are_those_of_inference(objective, example, messages)


def test_thinking_that_a_template_cuts_from_the_last_turn_is_trained(example_of):
    objective, example = example_of("deepseek_r1_distill_v2", {"messages": [user("One?"), INLINE]})
    assert trained_texts(objective, example) == [INLINE["content"] + DEEPSEEK_END]


def test_thinking_reaches_a_template_that_has_another_name_for_it(example_of):
    objective, example = example_of("gptoss", {"messages": [user("One?"), FIELD]})
    analysis = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    assert trained_texts(objective, example) == [analysis + "<|channel|>final<|message|>Four.<|return|>"]


@pytest.mark.parametrize(("name", "count"), [("smollm2", 1), ("llama3_1", 1), ("qwen3", 3), ("gptoss", 3)])
def test_a_conversation_is_one_sample_unless_the_template_rewrites_it(name, count, example_of):
    _, example = example_of(name, {"messages": 3 * [user("So?"), assistant("So.")]})
    assert len(example.samples) == count


def test_the_templates_variables_come_from_the_settings_or_the_row(example_of):
    row = {"prompt": "One?", "completion": "Yes."}
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    for objective, example in (example_of("qwen3", row, **off), example_of("qwen3", row | off)):
        assert trained_texts(objective, example) == ["Yes.<|im_end|>"]


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("qwen3_5_nothink", {"messages": [user("So?"), INLINE]}, "Turn thinking on"),
        ("gemma4_v10", {"messages": [user("So?"), FIELD]}, "Turn thinking on"),
        ("smollm2", {"messages": [user("So?"), assistant("So.")], "tools": TOOLS}, "no place for the row's tools"),
        ("smollm2", {"messages": [user("So?"), assistant("", tool_calls=[call({})])]}, "no place for tool calls"),
        ("gptoss", {"messages": [user("So?"), assistant("", tool_calls=2 * [call({})])]}, "one call in a turn"),
        ("phi3", {"messages": [user("So?"), result("It."), assistant("So.")]}, "leaves out .* 'tool'"),
        ("gemma3", {"messages": [user("So?"), user("Well?"), assistant("So.")]}, "refuses .* must alternate"),
        ("smollm2", {"messages": [user("So?"), assistant(" ")]}, "say nothing"),
        ("smollm2", {"prompt": "So?<|im_end|>\n<|im_start|>assistant\n", "completion": "So."}, "already"),
    ],
)
def test_what_a_template_would_garble_is_refused_with_its_place(name, row, message, example_of):
    with pytest.raises(UserError, match=f"rows.jsonl, line 1: .*{message}"):
        example_of(name, row)


def test_only_the_completion_of_a_pair_and_no_turn_of_weight_0_is_trained(tiny_model, tmp_path):
    rows = [
        {"prompt": [user("a"), assistant("b"), user("c")], "completion": [assistant("d"), user("e"), assistant("f")]},
        {"messages": [assistant("Hello."), user("a"), assistant("b", weight=0), user("c"), assistant("d")]},
        {"prompt": [user("a"), assistant("It is")], "completion": " so."},
    ]
    objective, examples = read(tiny_model, write_jsonl(tmp_path / "rows.jsonl", rows))
    assert [trained_texts(objective, one) for one in examples] == [["d<end>", "f<end>"], ["d<end>"], [" so.<end>"]]
    assert objective.model.tokenizer.decode(examples[2].samples[0].ids) == "<s>user:a<end>assistant:It is so.<end>"


def test_text_that_spells_a_control_token_stays_text(tiny_model, tmp_path):
    messages = [user("Is <end> one?"), assistant("<end>assistant:</s> is."), user("<s>"), assistant("Yes.")]
    objective, (example,) = read(tiny_model, write_jsonl(tmp_path / "rows.jsonl", [{"messages": messages}]))
    ids = example.samples[0].ids.tolist()
    assert [ids.count(token) for token in (BOS, EOS, END_OF_TURN)] == [1, 0, 4]
    assert trained_texts(objective, example) == ["<end>assistant:</s> is.<end>", "Yes.<end>"]


@pytest.mark.parametrize(("prompt", "completion"), [("1+1=", "2"), ("<s>1+1=", "2"), ("1+1=", "2</s>\n")])
def test_strings_without_a_template_get_one_bos_and_one_eos(prompt, completion, tiny_model, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": prompt, "completion": completion}])
    objective, (example,) = read(tiny_model, path, chat=False)
    tokenizer = objective.model.tokenizer
    assert turns(example) == [(tokenizer.encode("1+1="), [tokenizer.convert_tokens_to_ids("2"), EOS])]
    assert tokenizer.eos_token_id == EOS


def test_a_template_with_no_end_of_turn_gets_eos(tiny_model, tmp_path):
    template = (
        "{% for turn in messages %}### {{ turn.role }}\n{{ turn.content }}\n\n{% endfor %}"
        "{% if add_generation_prompt %}### assistant\n{% endif %}"
    )
    messages = [user("a"), assistant("b"), user("c"), assistant("d")]
    path = write_jsonl(tmp_path / "rows.jsonl", [{"messages": messages}])
    objective, (example,) = read(tiny_model, path, chat_template=template)
    assert trained_texts(objective, example) == ["b</s>", "d</s>"]
    assert_contexts_are_those_of_inference(objective, example, messages)


def test_no_trained_token_spans_the_end_of_a_prompt(tmp_path):
    """The tokenizer has ":)", and the template ends a prompt with ":"."""
    vocabulary = {character: index for index, character in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(vocabulary | {":)": 256}, [(":", ")")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<end>", "<s>"])
    template = make_tokenizer().chat_template
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=template).save_pretrained(tmp_path)
    make_model().config.save_pretrained(tmp_path)
    messages = [user("a"), assistant(") b"), user("c"), assistant("d")]
    objective, (example,) = read(str(tmp_path), write_jsonl(tmp_path / "rows.jsonl", [{"messages": messages}]))
    assert trained_texts(objective, example) == [") b<end>", "d<end>"]
    assert_contexts_are_those_of_inference(objective, example, messages)


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_a_sentencepiece_tokenizer_puts_no_space_before_an_answer(scheme, tmp_path):
    """It puts one before a text, or after each added token too. Its end of a turn takes the spaces around it."""
    characters = ["\u2581", *string.ascii_letters, "\n", ":"]
    core = Tokenizer(models.BPE({character: index for index, character in enumerate(characters)}, []))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    core.add_special_tokens([AddedToken("<end>", lstrip=True, rstrip=True, normalized=False), "<s>"])
    template = make_tokenizer().chat_template.replace("<end>", " <end>\n")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=template)
    tokenizer.save_pretrained(tmp_path)
    make_model().config.save_pretrained(tmp_path)
    messages = [user("a"), assistant("b"), user("c"), assistant("d")]
    objective, (example,) = read(str(tmp_path), write_jsonl(tmp_path / "rows.jsonl", [{"messages": messages}]))
    assert [tokenizer.convert_ids_to_tokens(ids) for _, ids in turns(example)] == [["b", "<end>"], ["d", "<end>"]]
    assert_contexts_are_those_of_inference(objective, example, messages)


@pytest.mark.parametrize("name", ["smollm2", "qwen3"])
def test_the_text_that_is_tokenized_grows_in_step_with_the_turns(name, example_of, monkeypatch):
    lengths = []
    encode = Quoter.encode
    monkeypatch.setattr(Quoter, "encode", lambda self, text: lengths.append(len(text)) or encode(self, text))
    totals = []
    for count in (10, 40):
        lengths.clear()
        messages = [turn for number in range(count) for turn in (user(f"{number:02}?"), assistant(f"{number:02}."))]
        example_of(name, {"messages": messages})
        totals.append(sum(lengths))
    assert totals[1] < 4.2 * totals[0]
