"""Rows as people save them, read as demonstrations."""

import json

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from grpo.data.demonstrations import Demonstration, DemonstrationReader
from grpo.runtime.errors import UserError
from tests.trainer.supervised.conversations import TOOLS, assistant, call, result, user, write_jsonl

SYSTEM = {"role": "system", "content": "Be brief."}
EPISODE = [user("Look."), assistant("", tool_calls=[call({"x": 1})]), result("A cat."), assistant("Cat.")]
WITH_TOOLS = Demonstration(EPISODE[:1], EPISODE[1:], EPISODE[:3], TOOLS)


def read(path, messages="messages", prompt="prompt", completion="completion", template=None):
    reader = DemonstrationReader(messages, prompt, completion, template)
    return [demonstration for _, demonstration in reader.read(str(path), None, "train")]


def read_row(folder, row, **columns):
    (demonstration,) = read(write_jsonl(folder / "rows.jsonl", [row]), **columns)
    return demonstration


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [SYSTEM, user("a"), assistant("b")]},
        {"Messages ": json.dumps([SYSTEM, user("a"), assistant("b")]), "prompt": "a"},
        {"messages": [SYSTEM, {"role": "User", "content": [{"type": "text", "text": "a"}]}, assistant("b")]},
        {"system": "Be brief.", "conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
        {"prompt": [SYSTEM, user("a")], "completion": [assistant("b")]},
        {"prompt": [SYSTEM, user("a")], "completion": assistant("b")},
        {"prompt": [SYSTEM, user("a")], "completion": "b", "messages": None, "tools": None, "images": []},
    ],
)
def test_each_form_of_a_conversation_is_the_same(row, tmp_path):
    prompt = [SYSTEM, user("a")]
    assert read_row(tmp_path, row) == Demonstration(prompt, [assistant("b")], prompt)


def test_columns_can_be_named_or_filled_into_a_template(tmp_path):
    row = {"question": "1+1?", "answer": 2, "chat": [user("a"), assistant("b")]}
    assert read_row(tmp_path, row, prompt="question", completion="answer") == Demonstration("1+1?", "2", "1+1?")
    assert read_row(tmp_path, row, template="Q: {question}", completion="answer").prompt == "Q: 1+1?"
    assert read_row(tmp_path, row, messages="chat").completion == [assistant("b")]


@pytest.mark.parametrize(
    "turns",
    [
        [{"role": "assistant", "tool_calls": [call('{"x": 1}')]}, {"role": "tool", "content": "A cat."}],
        [assistant(None, tool_calls=json.dumps([{"name": "look", "arguments": {"x": 1}}])), result("A cat.")],
        [assistant(None, function_call=call('{"x": 1}')["function"]), {"role": "function", "content": "A cat."}],
    ],
)
@pytest.mark.parametrize("tools", [TOOLS, json.dumps(TOOLS), [json.dumps(TOOLS[0])], [TOOLS[0]["function"]]])
def test_each_form_of_a_call_is_the_same(turns, tools, tmp_path):
    assert read_row(tmp_path, {"messages": [EPISODE[0], *turns, EPISODE[3]], "tools": tools}) == WITH_TOOLS


def test_sharegpt_has_calls_too(tmp_path):
    said = {"human": "Look.", "function_call": json.dumps(call({"x": 1})["function"]), "observation": "A cat."}
    turns = [{"from": speaker, "value": value} for speaker, value in (said | {"gpt": "Cat."}).items()]
    assert read_row(tmp_path, {"conversations": turns, "tools": json.dumps(TOOLS)}) == WITH_TOOLS


def test_arrows_padding_and_a_csvs_strings_give_what_json_lines_does(tmp_path):
    other_tool = {
        "name": "add",
        "description": "Adds.",
        "parameters": {"type": "object", "properties": {"y": {"type": "string"}}},
    }
    rows = [
        {"messages": EPISODE, "tools": TOOLS},
        {
            "messages": [user("Add."), {"role": "assistant", "tool_calls": [call({"y": "2"}, "add")]}],
            "tools": [{"type": "function", "function": other_tool}],
        },
        {"messages": [user("a"), assistant("b")], "tools": None},
    ]
    expected = read(write_jsonl(tmp_path / "rows.jsonl", rows))
    assert expected[0] == WITH_TOOLS
    table = pa.Table.from_pylist(rows)
    assert table.to_pylist()[0]["messages"][1]["tool_calls"][0]["function"]["arguments"] == {"x": 1, "y": None}
    parquet.write_table(table, tmp_path / "rows.parquet")
    write_jsonl(tmp_path / "exported.jsonl", table.to_pylist())
    pd.DataFrame(rows).to_csv(tmp_path / "rows.csv", index=False)
    for name in ("rows.parquet", "exported.jsonl", "rows.csv"):
        assert read(tmp_path / name) == expected, name


@pytest.mark.parametrize("arguments", [{"x": None}, '{"x": null}'])
def test_a_null_that_was_written_on_purpose_stays(arguments, tmp_path):
    demonstration = read_row(tmp_path, {"messages": [user("a"), assistant("", tool_calls=[call(arguments)])]})
    assert demonstration.completion[0]["tool_calls"] == [call({"x": None})]


def test_a_role_that_may_be_a_misspelt_assistant_gets_a_warning(tmp_path, capsys):
    read_row(tmp_path, {"messages": [user("a"), assistant("b"), user("c"), {"role": "asistant", "content": "d"}]})
    assert "'asistant' are not trained on" in "".join(capsys.readouterr())


def test_a_row_is_given_before_the_next_is_read(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a", "completion": "b"}\nnot JSON\n')
    rows = DemonstrationReader("messages", "prompt", "completion", None).read(
        str(tmp_path / "rows.jsonl"), None, "train"
    )
    assert next(rows)[1].completion == "b"
    with pytest.raises(UserError, match="line 2"):
        next(rows)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "a", "answer": "b"}, "The columns are: question, answer. Name yours in data.messages_column"),
        ({"prompt": "a", "completion": " "}, "'completion' is empty"),
        ({"prompt": None, "completion": "b"}, "'prompt' is empty"),
        ({"prompt": "a", "completion": ["b", "c"]}, "must be a list of messages"),
        ({"prompt": "a", "completion": [user("b")]}, "no turn of the assistant's"),
        ({"messages": "Hello"}, "must be a list of messages"),
        ({"messages": [user("a"), {"role": "bot", "content": "b"}]}, "no answer .* roles are: user, bot"),
        ({"messages": [user(None), assistant("b")]}, "no content"),
        ({"messages": [user("a"), assistant("b", weight=0.5)]}, "weight must be 0 or 1"),
        ({"messages": [user("a"), assistant("", tool_calls=[call('{"x": ')])]}, "arguments must be a JSON object"),
        ({"messages": [user("a"), assistant("b")], "tools": [{"description": "So."}]}, "a tool has no name"),
        ({"messages": [user([{"type": "image"}]), assistant("b")]}, "text alone"),
        ({"prompt": "a", "completion": "b", "image": "cat.png"}, "would not see the column 'image'"),
    ],
)
def test_a_bad_row_is_refused_with_its_place(row, message, tmp_path):
    with pytest.raises(UserError, match=f"rows.jsonl, line 2: .*{message}"):
        read(write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "a", "completion": "b"}, row]))
