import gzip
import json

import datasets
import pytest

from grpo.data.config import PreferenceConfig
from grpo.data.preferences import MAX_CANDIDATES, read_preferences
from grpo.runtime.errors import UserError


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def gpt(text):
    return {"from": "gpt", "value": text}


def read(path, rows=None, **settings):
    if rows is not None:
        path = path / "rows.jsonl"
        path.write_text("\n".join(map(json.dumps, rows)))
    return list(read_preferences(PreferenceConfig(path=path, **settings)))


HUMAN = {"from": "human", "value": "Q"}
SYSTEM = {"role": "system", "content": "S"}
PLAIN = "Q", ["good", "bad"], [1, 0]
CHAT = [user("Q")], [[assistant("good")], [assistant("bad")]], [1, 0]
SECOND = "Q", ["bad", "good"], [0, 1]
SCORED = "Q", ["a", "b", "c"], [2, 5, 0.5]


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"prompt": "Q", "chosen": "good", "rejected": "bad"}, {}, PLAIN),
        ({" Question": "Q", "Chosen": "good", "REJECTED ": "bad"}, {}, PLAIN),
        (
            {"q": "Q", "y": "good", "n": "bad"},
            {"prompt_column": "q", "chosen_column": "Y", "rejected_column": "n"},
            PLAIN,
        ),
        ({"chosen": "Q good", "rejected": "Q bad"}, {}, ("Q", [" good", " bad"], [1, 0])),
        ({"chosen": "It is blue", "rejected": "It is black"}, {}, ("It is", [" blue", " black"], [1, 0])),
        ({"prompt": [user(parts("Q"))], "chosen": [assistant(parts("go", "od"))], "rejected": CHAT[1][1]}, {}, CHAT),
        ({"chosen": [user(parts("Q")), assistant("good")], "rejected": [user("Q"), assistant("bad")]}, {}, CHAT),
        ({"conversations": [HUMAN], "chosen": gpt("good"), "rejected": gpt("bad")}, {}, CHAT),
        ({"chosen": [HUMAN, gpt("good")], "rejected": [HUMAN, gpt("bad")]}, {}, CHAT),
        (
            {"prompt": "Q", "chosen": [user("R"), assistant("a")], "rejected": [user("T"), assistant("b")]},
            {},
            ([user("Q")], [[user("R"), assistant("a")], [user("T"), assistant("b")]], [1, 0]),
        ),
        ({"chosen": "\n\nHuman: Q\n\nAssistant: good", "rejected": "\n\nHuman: Q\n\nAssistant: bad"}, {}, CHAT),
        ({"prompt": str([user("Q")]), "chosen": json.dumps(CHAT[1][0]), "rejected": str(CHAT[1][1])}, {}, CHAT),
        ({"instruction": "Q", "input": "", "output_1": "good", "output_2": "bad", "preference": 1}, {}, PLAIN),
        ({"instruction": "Q", "input": "R", "chosen": "good", "rejected": "bad"}, {}, ("Q\n\nR", *PLAIN[1:])),
        ({"system": "S", "question": "Q", "chosen": "good", "rejected": "bad"}, {}, ([SYSTEM, user("Q")], *PLAIN[1:])),
        (
            {"prompt": [SYSTEM], "chosen": [user("Q"), assistant("good")], "rejected": [user("Q"), assistant("bad")]},
            {},
            ([SYSTEM, user("Q")], *CHAT[1:]),
        ),
        ({"prompt": "Q", "chosen": 4, "rejected": ""}, {}, ("Q", ["4", ""], [1, 0])),
        ({"prompt": "Q", "chosen": "good", "rejected": "bad"}, {"chat": True}, ([user("Q")], *PLAIN[1:])),
        ({"prompt": [user("Q")], "chosen": [assistant("good")], "rejected": [assistant("bad")]}, {}, CHAT),
        ({"prompt": "Q", "chosen": [assistant("good")], "rejected": [assistant("bad")]}, {}, CHAT),
        ({"chosen": [user("Q"), assistant("good")], "rejected": [user("Q"), assistant("bad")]}, {}, CHAT),
        (
            {"prompt": "Q", "chosen": [user("Q"), assistant("good")], "rejected": [user("Q"), assistant("bad")]},
            {},
            CHAT,
        ),
        (
            {"chosen": [user("Q"), assistant("a"), user("R"), assistant("b")], "rejected": [user("Q"), assistant("c")]},
            {},
            ([user("Q")], [[assistant("a"), user("R"), assistant("b")], [assistant("c")]], [1, 0]),
        ),
        ({"prompt": "Q", "chosen": ["a"], "rejected": ["b", "c"]}, {}, ("Q", ["a", "b", "c"], [1, 0, 0])),
        ({"input": "Q", "output_1": "bad", "output_2": "good", "label": 2}, {}, SECOND),
        ({"input": "Q", "output_1": "good", "output_2": "bad", "label": "1.0"}, {}, PLAIN),
        ({"prompt": "Q", "response_0": "bad", "response_1": "good", "better_response_id": 1}, {}, SECOND),
        ({"prompt": "Q", "response_a": "bad", "response_b": "good", "winner": "model_b"}, {}, SECOND),
        ({"prompt": "Q", "Response A": "good", "Response B": "bad", "label": "A"}, {}, PLAIN),
        (
            {"prompt": "Q", "response_a": "x", "response_b": "y", "winner": "tie (bothbad)"},
            {},
            ("Q", ["x", "y"], [0, 0]),
        ),
        (
            {"prompt": "Q", "l": "bad", "r": "good", "best": "R"},
            {"response_columns": ["l", "r"], "label_column": "best"},
            SECOND,
        ),
        ({"prompt": "Q", "response_a": "bad", "response_b": "good", "label": 1}, {"labels": [0, 1]}, SECOND),
        ({"prompt": "Q", "responses": ["a", "b", "c"], "scores": [2, "5", 0.5]}, {}, SCORED),
        (
            {"prompt": "Q", "x": ["a", "b", "c"], "y": [2, 5, 0.5]},
            {"response_columns": ["x"], "score_column": "y"},
            SCORED,
        ),
        (
            {
                "instruction": "Q",
                "completions": [{"response": r, "overall_score": s} for r, s in zip(*SCORED[1:], strict=True)],
            },
            {},
            SCORED,
        ),
    ],
)
def test_each_form_of_row(tmp_path, row, settings, expected):
    (example,) = read(tmp_path, [row], **settings)
    assert (example.prompt, example.completions, example.truth) == expected


def test_a_rows_own_prompt_counts_though_the_first_row_needs_none(tmp_path):
    whole = {"chosen": [user("Q"), assistant("good")], "rejected": [user("Q"), assistant("bad")]}
    found = read(tmp_path, [whole, {"Prompt": "Q", "chosen": "good", "rejected": "bad"}])
    assert [(one.prompt, one.completions, one.truth) for one in found] == [CHAT, PLAIN]


def test_a_row_for_each_candidate_in_any_order(tmp_path):
    (path := tmp_path / "rated.csv").write_text("prompt,response,rating\nQ,a,2\nR,x,1\nQ ,b,5\nR,y,0\nQ,c,0.5\n")
    found = [(one.prompt, one.completions, one.truth) for one in read(path)]
    assert found == [SCORED, ("R", ["x", "y"], [1, 0])]


def test_files_as_people_save_them_and_folders_of_subsets(tmp_path):
    row = {"prompt": "Q", "chosen": "good", "rejected": "bad", "answer": "007"}
    (tmp_path / "a.csv").write_text("\ufeffInput\n\nPrompt;Chosen;Rejected;answer\r\n;;;\r\nQ;good;bad;007\r\n")
    (tmp_path / "b.json").write_text(json.dumps([row | {"Subset": "own"}, row | {"subset": None}], indent=1))
    datasets.Dataset.from_list([row]).to_parquet(tmp_path / "c.parquet")
    (tmp_path / "LICENSE").write_text("not data")
    (tmp_path / "more").mkdir()
    (tmp_path / "more" / "d.jsonl.gz").write_bytes(gzip.compress(json.dumps(row).encode()))
    found = read(tmp_path)
    assert [one.subset for one in found] == ["a", "own", "b", "c", "more/d"]
    assert all((one.prompt, one.completions, one.truth, one.columns["answer"]) == (*PLAIN, "007") for one in found)


@pytest.mark.parametrize("how", ["files", "save_to_disk"])
def test_a_data_sets_split_is_the_one_to_measure_on(tmp_path, how):
    rows = {split: [{"prompt": split, "chosen": "a", "rejected": "b"}] for split in ("train", "test")}
    if how == "files":
        for split, (row,) in rows.items():
            (tmp_path / f"{split}.jsonl").write_text(json.dumps(row))
    else:
        datasets.DatasetDict({split: datasets.Dataset.from_list(own) for split, own in rows.items()}).save_to_disk(
            tmp_path
        )
    assert [one.prompt for one in read(tmp_path)] == ["test"]
    assert [one.prompt for one in read(tmp_path, split="train")] == ["train"]


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([], {}, "has no rows"),
        ([{"prompt": "Q", "good": "a", "bad": "b"}], {}, "Its columns are: prompt, good, bad. Set data.chosen_column"),
        (
            [{"chosen": "a", "rejected": "b"}],
            {"prompt_column": "query"},
            "data.prompt_column: .* has no column 'query'",
        ),
        ([{"chosen": "Q a", "rejected": "Q b"}, {"chosen": "a"}], {}, "line 2: 'rejected' is empty"),
        ([{"query": "Q", "chosen": "good", "rejected": "glib"}], {}, "line 1: there is no prompt.*are: query"),
        ([{"chosen": [assistant("a")], "rejected": [assistant("b")]}], {}, "line 1: there is no prompt"),
        (
            [{"chosen": [SYSTEM, user("Q"), assistant("a")], "rejected": [SYSTEM, user("R"), assistant("b")]}],
            {},
            "line 1: there is no prompt",
        ),
        ([{"prompt": [user("")], "chosen": "a", "rejected": "b"}], {}, "line 1: there is no prompt"),
        (
            [{"chosen": "It a", "rejected": "It b"}, {"prompt": "Q", "chosen": "It a", "rejected": "It b"}],
            {},
            "line 1: there is no prompt, though line 2 has one",
        ),
        ([{"prompt": "Q", "chosen": "a", "rejected": "b", "images": ["a.png"]}], {}, "line 1: .* not see the column"),
        ([{"prompt": [user([{"type": "image"}])], "chosen": "a", "rejected": "b"}], {}, "line 1: .* image content"),
        ([{"prompt": " ", "chosen": "a", "rejected": "b"}], {}, "line 1: 'prompt' is empty"),
        ([{"chosen": "a", "rejected": float("nan")}], {}, "expected a string .* not nan"),
        ([{"chosen": "[{'role': 'a'} {'role': 'b'}]", "rejected": "b"}], {}, "looks like messages saved as text"),
        ([{"chosen": ["a"], "rejected": []}], {}, "'rejected' is empty"),
        ([{"chosen": {"text": "a"}, "rejected": "b"}], {}, "expected a string or a list of messages"),
        ([{"input": "Q", "output_1": "a", "output_2": "b", "label": 0}], {}, "label 0 names neither.*--data.labels"),
        ([{"prompt": "Q", "responses": ["a", "b"], "scores": [1]}], {}, "2 responses and 1 scores"),
        ([{"prompt": "Q", "responses": ["a", "b"], "scores": [1, "high"]}], {}, "'high' is not a number"),
        ([{"prompt": "Q", "responses": "a, b", "scores": "1, 2"}], {}, "must hold lists"),
        ([{"prompt": "Q", "chosen": ["a"], "rejected": ["b"] * MAX_CANDIDATES}], {}, "limit of 1,024 responses"),
    ],
)
def test_a_mistake_is_named_with_its_place(tmp_path, rows, settings, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, rows, **settings)
