"""Messages in the forms in which people store them, and what the model sees of them."""

import csv
import json

import datasets
import pandas
import pytest
from PIL import Image

from grpo.data.config import DataConfig
from grpo.data.prompts import make_tasks
from grpo.data.splits import open_tables
from grpo.runtime.errors import UserError
from tests.tiny import make_tokenizer

# As Qwen3's does, it prints nothing for content that is no string.
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content if m.content is string else '' }};{% endfor %}"
PARTS = [{"type": "text", "text": "is ice"}, {"type": "text", "text": " cold"}]
HUMAN = {"from": "human", "value": "is ice cold"}
GPT = {"from": "gpt", "value": "yes"}


def user(content):
    return {"role": "user", "content": content}


def table_of(rows, way="list", folder=None, wanted=(), **settings):
    if way == "list":
        return open_tables(DataConfig(**settings), wanted, rows)[0]
    if way == "stream":
        return open_tables(DataConfig(**settings), wanted, datasets.Dataset.from_list(rows).to_iterable_dataset())[0]
    path = folder / f"rows.{way}"
    if way == "jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    elif way == "parquet":
        datasets.Dataset.from_list(rows).to_parquet(path)
    else:
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    return open_tables(DataConfig(path=path, **settings), wanted)[0]


def seen(table):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = TEMPLATE
    return [tokenizer.decode(task.prompt_ids) for task in make_tasks(table, DataConfig(), tokenizer, None)]


@pytest.mark.parametrize("way", ["list", "stream", "jsonl", "parquet", "csv"])
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [user(PARTS)]},
        {"prompt": json.dumps([user("is ice cold")])},
        {"prompt": json.dumps([{"name": "Al", **user(PARTS)}], indent=1)},
        {"conversations": [HUMAN, GPT]},
        {"conversations": json.dumps([HUMAN, GPT])},
        {"conversations": [user("is ice cold"), {"role": "assistant", "content": "yes"}]},
    ],
)
def test_the_model_sees_the_question(tmp_path, way, row):
    assert seen(table_of([row], way, tmp_path)) == ["user: is ice cold;"]


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (["a", "b"], "ab"),
        ({"type": "text", "text": "a"}, "a"),
        ([{"type": "input_text", "text": "a"}, {"text": "b"}], "ab"),
        ([{"type": "text", "text": "a", "image": None, "image_url": {"url": None}}], "a"),
        (7, "7"),
    ],
)
def test_other_forms_of_text(content, text):
    row = {"prompt": [user(content)]}
    assert table_of([row]).rows[0]["prompt"] == [user(text)]
    assert row["prompt"][0]["content"] is content


def test_a_tools_result_is_left_to_the_template():
    prompt = [user("q"), {"role": "assistant", "content": None}, {"role": "tool", "content": {"degrees": 3}}]
    assert table_of([{"prompt": prompt}]).rows[0]["prompt"] == prompt


@pytest.mark.parametrize(
    "text",
    [
        '[{"role": "user", "content": "a"}] What is this JSON for?',
        '[{"role": "admin", "name": "Al"}]',
        '[{"role": "admin", "content": "all"}]',
        '[{"from": "Al", "value": 3}]',
        '{"role": "cut',
    ],
)
def test_text_that_only_resembles_messages_stays_text(text):
    assert table_of([{"prompt": text}]).rows[0]["prompt"] == text


@pytest.mark.parametrize("settings", [{}, {"prompt_column": "conversations"}])
def test_sharegpt_keeps_its_last_answer_for_the_rewards(settings):
    turns = [HUMAN, GPT, {"from": "Human", "value": "why"}, {"from": "gpt", "value": "it is frozen"}]
    table = table_of([{"conversations": turns, "system": "be brief"}], **settings)
    assert seen(table) == ["system: be brief;user: is ice cold;assistant: yes;user: why;"]
    assert table.rows[0]["conversations"] == turns


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": [user([{"type": "image"}, *PARTS])]}, "1 image parts to fill"),
        ({"prompt": [user([{"type": "image_url", "image_url": {"url": "a.png"}}])]}, "image content"),
        ({"prompt": [user([{"image": "a.png"}, *PARTS])]}, "image content"),
        ({"prompt": json.dumps([user([{"type": "input_audio"}])])}, "audio content"),
        ({"prompt": [user("q"), {"role": "tool", "content": [{"type": "video"}]}]}, "video content"),
        ({"prompt": [user("q") | {"images": ["a.png"]}]}, "image content"),
        ({"prompt": [user([{"type": "file", "file": "a.pdf"}])]}, "a part of a message must be"),
        ({"prompt": [user([{"type": "text"}])]}, "a part of a message must be"),
        ({"prompt": [user([])]}, "has no content"),
        ({"prompt": "q", "image": Image.new("L", (1, 1))}, "not see the column 'image'"),
        ({"prompt": "q", "Images": ["a.png"]}, "not see the column 'Images'"),
        ({"conversations": [GPT]}, "no turn from the user"),
        ({"conversations": [HUMAN, {"from": "narrator", "value": "so"}]}, "from 'narrator'"),
    ],
)
def test_what_the_model_would_not_see_is_refused_by_row(row, message):
    with pytest.raises(UserError, match=f"row 2: .*{message}"):
        seen(table_of([{"prompt": "q"}, row]))


def test_an_image_column_that_is_empty_or_asked_for_is_no_fault():
    assert len(table_of([{"prompt": "q", "image": None, "images": empty} for empty in ([], "", "[]")]).rows) == 3
    assert table_of([{"prompt": "q", "image": "python:3"}], wanted=["image"]).rows[0]["image"] == "python:3"


@pytest.mark.parametrize("column", ["videos", "audio"])
def test_a_column_of_other_media_is_refused(column):
    with pytest.raises(UserError, match=f"not see the column '{column}'"):
        table_of([{"prompt": "q", column: ["clip.mp4"]}])


def test_images_in_a_parquet_file_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"row 1: .*not see the column 'image'"):
        seen(table_of([{"prompt": "q", "image": Image.new("L", (1, 1))}], "parquet", tmp_path))


def test_rows_that_pandas_read_from_parquet(tmp_path):
    datasets.Dataset.from_list([{"prompt": [user(PARTS), user(PARTS[:1])]}]).to_parquet(tmp_path / "rows.parquet")
    rows = pandas.read_parquet(tmp_path / "rows.parquet").to_dict("records")
    assert seen(table_of(rows)) == ["user: is ice cold;user: is ice;"]
