import csv
import gzip
import io
import json

import pytest
from datasets import Dataset

from grpo.data import json_files
from grpo.data.config import DataConfig
from grpo.data.rows import MAX_ROW_CHARACTERS
from grpo.data.splits import open_tables
from grpo.runtime.errors import UserError

ROWS = [
    {"prompt": 'Say "hi", twice;\nplease', "answer": "007"},
    {"prompt": "Ünï", "answer": "NA"},
    {"prompt": "42", "answer": "2024-01-01"},
]
CSV = 'prompt,answer\n"Say ""hi"", twice;\nplease",007\nÜnï,NA\n42,2024-01-01\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def separated(separator):
    return CSV.replace(",", separator).replace(f'""{separator} twice', '"", twice')


def read(folder, name, content, **settings):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(open_tables(DataConfig(path=folder / name, **settings), ["answer"])[0].rows.values())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CSV),
        ("UPPER.CSV", CSV.replace("prompt,answer", " Prompt , ANSWER")),
        ("semicolons.csv", separated(";")),
        ("tabs.tsv", separated("\t")),
        ("tabs.csv", separated("\t")),
        ("spaces.csv", separated(", ")),
        ("excel.csv", "\ufeffsep=;\r\n" + separated(";").replace("007\n", "007\r\n")),
        ("title.csv", "My sums, version 2\n\n" + CSV),
        ("empty.csv", CSV.replace("NA\n", "NA,,\n\n,\n") + ",\n"),
        ("joined.csv", CSV.replace("NA\n", "NA\nprompt,answer\n")),
        ("joined_exports.csv", CSV.replace("NA\n", 'NA\n\ufeff"Prompt","Answer",\n')),
        ("clean.csv.gz", gzip.compress(CSV.encode())),
        ("TABS.TSV.GZ", gzip.compress(("\ufeff" + separated("\t")).encode())),
        ("clean.jsonl.gz", gzip.compress(JSONL[:20].encode()) + gzip.compress(JSONL[20:].encode())),
        ("list.json.gz", gzip.compress(json.dumps(ROWS, indent=2).encode())),
        ("not[a]glob.jsonl", JSONL),
        ("clean.jsonl", JSONL),
        ("joined_exports.jsonl", JSONL.replace("\n{", "\n\ufeff{")),
        ("typed.jsonl", JSONL.replace('", "answer', '",\n "answer')),
        ("windows.jsonl", "\ufeff\r\n" + JSONL.replace("\n", "\r\n\r\n").replace('"answer"', '"Answer"', 1)),
        ("lines.json", JSONL),
        ("list.json", json.dumps(ROWS, indent=2)),
        ("list.jsonl", json.dumps(ROWS)),
        ("jq.json", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
        ("joined.json", json.dumps(ROWS[:2]) + "\n[]\n" + json.dumps(ROWS[2:])),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert read(tmp_path, name, content) == ROWS


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_cell_keeps_its_indentation(tmp_path, separator, quoting):
    cells = ["    return 1", " Paris", '  say("a, b")', "  if x:\n    y", "\tx", "x  ", "y"]
    rows = [{"prompt": prompt, "answer": answer, "more": prompt} for prompt in cells for answer in cells]
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], delimiter=separator, quoting=quoting)
    writer.writeheader()
    writer.writerows(rows)
    assert read(tmp_path, "a.csv", text.getvalue()) == rows


@pytest.mark.parametrize(
    "content",
    [
        'prompt, answer\nq, 1\nr,"  x, y"\n',
        'prompt,   answer\nq,        1\nr,        "  x, y"\n',
        'prompt | answer\nq      | 1\nr | "  x, y"\n',
        'prompt,answer\nq,1\nr, "  x, y"\n',
    ],
)
def test_spaces_that_only_lay_a_table_out_are_dropped(tmp_path, content):
    assert read(tmp_path, "a.csv", content) == [{"prompt": "q", "answer": "1"}, {"prompt": "r", "answer": "  x, y"}]


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.csv.gz"])
def test_the_limits_hold_after_unpacking(tmp_path, name):
    with pytest.raises(UserError, match="line 1: longer than the limit"):
        read(tmp_path, name, gzip.compress(b"x" * (MAX_ROW_CHARACTERS + 1)))
    with pytest.raises(UserError, match="limit of 200 times its size"):
        read(tmp_path, name, gzip.compress(b"\n" * 10**6) * 5000)


def test_a_parquet_cell_past_the_limit_is_refused(tmp_path):
    Dataset.from_dict({"prompt": ["q", "x" * (MAX_ROW_CHARACTERS + 1)]}).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(UserError, match="row 2: longer than the limit"):
        open_tables(DataConfig(path=tmp_path / "a.parquet"))


def test_a_row_that_looks_like_the_header_is_a_row(tmp_path):
    assert [row["prompt"] for row in read(tmp_path, "a.csv", ",prompt,kind\n0,p,x\n1,q,prompt\n")] == ["p", "q"]


def test_json_values_keep_their_types(tmp_path):
    answers = [1, 2.5, "007", 10**30, None, [1, "a"], {"x": 1}]
    rows = read(tmp_path, "a.json", json.dumps([{"prompt": "p", "answer": one} for one in answers] + [{"prompt": "p"}]))
    assert repr([row["answer"] for row in rows]) == repr([*answers, None])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,answer\nq,1\n", "no column 'prompt'. Its columns are: question, answer"),
        ("a.csv", "question;answer\nq, or r;1\n", "no column 'prompt'. Its columns are: question, answer"),
        ("a.jsonl", '{"question": "q", "level": 1}', "no column 'prompt'. Its columns are: question, level"),
        ("a.csv", "prompt,answer\nq,1\nq, or r,2\n", "line 3: 3 cells under a header of 2"),
        ("a.csv", 'prompt,answer\n"q,1\nr,2\n', "line 2: unexpected end of data"),
        ("a.csv", "prompt,answer\nq,1\n\n,2\n", "line 4: 'prompt' is empty"),
        ("a.csv", "prompt,a,a\nq,1,2\n", "two columns named 'a'"),
        ("a.csv", "prompt,answer\n", "has no rows"),
        ("a.csv", CSV.encode("utf-16"), "not UTF-8"),
        ("a.csv", "prompt\nok\nA café here\n".encode("cp1252"), "not UTF-8 text, at .*A caf. here"),
        ("a.jsonl", '{"prompt": "q"}\n{"prompt": "r", "prompt": "s"}', "line 2: the key 'prompt' is there twice"),
        ("a.json", '[{"prompt": "r", "a": 1, "a": 2}]', "line 1, row 1: the key 'a' is there twice"),
        ("a.jsonl", "", "has no rows"),
        ("a.jsonl", '{"prompt": "q"}\n\n{"prompt": }\n', "line 3: not valid JSON"),
        ("a.jsonl", '"just text"', "line 1: expected an object"),
        ("a.jsonl", '{"prompt": 5}', "line 1: 'prompt' must be a string or a list of messages"),
        ("a.jsonl", '{"prompt": [{"role": "assistant", "content": "4"}]}', "ends with the assistant's turn"),
        pytest.param("a.json", "[" * 100_000, "nested too deeply", id="deep"),
        ("a.json", '[\n{"prompt": "q"},\n\n{"prompt":\n " "}]', "line 4, row 2: 'prompt' is empty"),
        ("a.json", '[\n{"prompt": "q"},\n{"prompt":\n q}]', "line 4, row 2: not valid JSON"),
        ("a.json", '[{"prompt": "q"},\n{"prompt": "cut', "line 2, row 2: not valid JSON"),
        ("a.json", '[{"prompt": "q"}\n{"prompt": "r"}]', "line 2: not valid JSON"),
        ("a.json", '[{"prompt": "q"}', "line 1: not valid JSON"),
        ("a.jsonl", '\n{"prompt": "Hi \\ud83d"}', "line 2: .*ud83d' is half of a character"),
        ("a.jsonl", '{"prompt": [{"role": "User", "content": null}]}', "line 1: the User's message has no content"),
        ("a.csv", "prompt\n\"[{'role': 'user', 'cont\"", "line 2: .* looks like messages saved as text"),
        ("a.parquet", "not parquet", "Cannot load"),
        ("a.xlsx", "", "must end in one of"),
        ("a.parquet.gz", "", "must end in one of"),
        ("a.jsonl.gz", JSONL, "not a whole gzip file"),
        pytest.param("a.csv.gz", gzip.compress(CSV.encode())[:-12], "not a whole gzip file", id="cut"),
        pytest.param("a.csv.gz", gzip.compress(CSV.encode("utf-16")), "not UTF-8", id="utf-16"),
        ("a.csv", "prompt,answer\nq, 1\nr, 2\n", "line 2: the rows have a space after each ','"),
        ("a.csv", "prompt, answer\nq,     return 1\n", "line 2: the 5 spaces .* padding.* or indentation"),
    ],
)
def test_a_bad_file_names_its_fault(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, content)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_row_past_the_limit_is_refused(tmp_path, name):
    with pytest.raises(UserError, match="longer than the limit"):
        read(tmp_path, name, "x" * (MAX_ROW_CHARACTERS + 1))


@pytest.mark.parametrize("indent", [None, 1])
def test_a_list_longer_than_the_readers_window(tmp_path, monkeypatch, indent):
    rows = [{"prompt": "é" * (1 + number % 37), "answer": [False, -1.5e10, None]} for number in range(200)]
    monkeypatch.setattr(json_files, "MAX_ROW_CHARACTERS", 300)
    assert read(tmp_path, "a.json", json.dumps(rows, indent=indent)) == rows
    line = 2 + 8 * 150 if indent else 1
    for long in ("x" * 300, "x" * 3000, [False] * 1000):
        rows[150]["prompt"] = long
        with pytest.raises(UserError, match=f"line {line}, row 151: longer than the limit"):
            read(tmp_path, "a.json", json.dumps(rows, indent=indent))


def test_the_limits_on_nesting_and_columns_are_as_stated(tmp_path):
    def nested(levels):
        return '{"prompt": "q", "answer": ' + "[" * (levels - 1) + "1" + "]" * (levels - 1) + "}"

    def wide(columns):
        return "".join(f'{{"prompt": "q", "c{number}": 1}}\n' for number in range(columns - 1))

    assert len(read(tmp_path, "a.jsonl", nested(100))) == 1
    assert len(read(tmp_path, "a.jsonl", wide(1000))[0]) == 1000
    with pytest.raises(UserError, match="line 1: nested too deeply"):
        read(tmp_path, "a.jsonl", nested(101))
    with pytest.raises(UserError, match="line 1000: more than the limit of 1,000 columns"):
        read(tmp_path, "a.jsonl", wide(1001))


@pytest.mark.parametrize("save", [repr, json.dumps])
def test_messages_in_a_tables_cell_are_messages(tmp_path, save):
    chat = [{"role": "user", "content": "It's 2 + 2."}]
    assert read(tmp_path, "a.csv", 'prompt\n"' + save(chat).replace('"', '""') + '"') == [{"prompt": chat}]


def test_parquet_and_a_repository_with_subsets_and_splits(tmp_path):
    """A folder laid out as on the Hub goes through the same `load_dataset` call."""
    chat = [{"prompt": [{"role": "user", "content": "hi"}], "answer": "007"}]
    for name, rows in (("train", chat * 2), ("test", chat), ("other", ROWS)):
        Dataset.from_list(rows).to_parquet(tmp_path / f"{name}.parquet")
    (tmp_path / "README.md").write_text(
        "---\nconfigs:\n- config_name: other\n  data_files: other.parquet\n- config_name: main\n  data_files:\n"
        "  - {split: train, path: train.parquet}\n  - {split: test, path: test.parquet}\n---\n"
    )
    for config in (
        DataConfig(path=tmp_path, subset="main", eval_split="test"),
        DataConfig(path=tmp_path / "train.parquet", eval_path=tmp_path / "test.parquet", eval_size=50),
    ):
        training, held_out = open_tables(config)
        assert [list(table.rows.values()) for table in (training, held_out[""])] == [chat * 2, chat]
    with pytest.raises(UserError, match="validation"):
        open_tables(DataConfig(path=tmp_path, subset="main", split="validation"))


def test_held_out_rows_are_not_trained_on():
    training, held_out = open_tables(DataConfig(path="builtin:sums", eval_size=200))
    prompts = [{row["prompt"] for row in table.rows.values()} for table in (training, held_out[""])]
    assert (len(prompts[0]), len(prompts[1]), prompts[0] & prompts[1]) == (2300, 200, set())
    with pytest.raises(UserError, match="leaves none"):
        open_tables(DataConfig(eval_size=3), train=ROWS)
