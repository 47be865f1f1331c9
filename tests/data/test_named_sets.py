"""Several held-out sets by name: what holds for a single set holds for each, whatever the others are."""

import json
from pathlib import Path

import pytest
from datasets import Dataset, DatasetDict

from grpo import GRPOConfig
from grpo.cli.flags import parse_flags
from grpo.data.config import DataConfig, PreferenceConfig
from grpo.data.held_out import Split
from grpo.data.saved_splits import read_split, write_split
from grpo.data.splits import open_tables
from grpo.runtime.config import validate
from grpo.runtime.errors import UserError
from tests.data.sources import open_source, prompts_of, take
from tests.data.test_held_out import questions
from tests.evaluation.commands import write_rows


def divided(rows, held_out=None, split=None, **data):
    training, held = open_tables(DataConfig(**data), (), rows, held_out, split)
    return prompts_of(training), {name: prompts_of(table) for name, table in held.items()}


def bare(count, start):
    """Rows with no other column, so that nothing but the prompt tells one set's row from another's."""
    return [{"prompt": row["prompt"]} for row in questions(count, start)]


@pytest.mark.parametrize("form", ["files", "dict", "DatasetDict"])
def test_no_prompt_of_any_set_is_trained_on(tmp_path, form):
    sets = {"easy": questions(2), "hard": questions(3, start=4)}
    if form == "files":
        found = divided(
            questions(6), eval_path={name: write_rows(tmp_path / f"{name}.jsonl", sets[name]) for name in sets}
        )
    elif form == "dict":
        found = divided(questions(6), sets)
    else:
        found = divided(questions(6), DatasetDict({name: Dataset.from_list(sets[name]) for name in sets}))
    assert found == (["Q2", "Q3"], {"easy": ["Q0", "Q1"], "hard": ["Q4", "Q5", "Q6"]})


def test_a_stream_skips_the_prompts_of_every_set():
    stream = Dataset.from_list(questions(6)).to_iterable_dataset()
    _, source = open_source(stream, {"a": questions(1), "b": questions(2, start=3)}, shuffle_dataset=False)
    assert take(source, 4) == ["Q1", "Q2", "Q5", "Q1"]


def test_eval_size_takes_from_each_set_what_it_would_take_from_that_set_alone():
    sets = {"a": bare(30, 100), "b": bare(30, 200), "overlapping": bare(30, 115)}
    alone = {name: divided(bare(4, 0), rows, eval_size=5)[1][""] for name, rows in sets.items()}
    assert [len(prompts) for prompts in alone.values()] == [5, 5, 5]
    assert divided(bare(4, 0), sets, eval_size=5)[1] == alone


def test_each_set_keeps_its_rows_through_split_json(tmp_path):
    split = Split()
    _, before = divided(questions(6), {"a": questions(10, 100), "b": questions(10, 200)}, split, eval_size=3)
    write_split(tmp_path, split)
    assert list(json.loads((tmp_path / "split.json").read_text())["sets"]) == ["a", "b"]

    grown = {"b": questions(60, 200), "a": questions(60, 100)[::-1], "new": questions(4, 4)}
    assert divided(questions(6), grown, eval_size=3)[1]["b"] != before["b"], "a new run would measure the same rows"
    training, after = divided(questions(6), grown, read_split(tmp_path, {}, ()), eval_size=3)
    assert (sorted(after["a"]), after["b"]) == (before["a"], before["b"])
    assert (len(training), after["new"]) == (6, ["Q6", "Q7"])  # Q4 and Q5 have been trained on


def test_a_set_that_is_dropped_stays_untrained():
    split = Split()
    divided(questions(4), {"a": questions(1), "b": questions(1, 1)}, split)
    later = Split()
    later.load_state_dict(split.state_dict())
    assert divided(questions(4), {"a": questions(1)}, later) == (["Q2", "Q3"], {"a": ["Q0"]})


def test_a_flag_and_python_give_the_mapping():
    expected = {"easy": "a.jsonl", "2024": "data/*.csv"}
    _, flags = parse_flags(GRPOConfig, "grpo train", ["--data.eval_path", "{easy: a.jsonl, 2024: data/*.csv}"])
    assert validate(GRPOConfig, flags).data.eval_path == expected
    assert DataConfig(eval_path={"easy": Path("a.jsonl"), 2024: "data/*.csv"}).eval_path == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"a/b": "a.jsonl"}, "'a/b' cannot name a held-out set"),
        ({"..": "a.jsonl"}, "'..' cannot name a held-out set"),
        ({"": "a.jsonl"}, "'' cannot name a held-out set"),
        ({"easy": None}, "the set easy needs a path"),
        ({"easy": {"path": "a.jsonl"}}, "the set easy needs a path"),
        (["a.jsonl", "b.jsonl"], "several held-out sets need names"),
        ("{a: a.jsonl, a: b.jsonl}", "twice"),
    ],
)
def test_a_bad_mapping_is_refused(given, message):
    with pytest.raises(UserError, match=f"data.eval_path.*{message}"):
        validate(GRPOConfig, {"data": {"eval_path": given}})


@pytest.mark.parametrize(
    ("held_out", "message"),
    [
        ({"prompt": ["Q7"], "answer": ["7"]}, "For a dict of columns, pass datasets.Dataset.from_dict"),
        ({"a": questions(1), "b": [{"question": "?"}]}, r"eval_dataset\['b'\].*prompt"),
        ({"a": "a.jsonl"}, r"eval_dataset\['a'\] must be a Dataset"),
        ({"a": questions(1), "b": []}, r"eval_dataset\['b'\]"),
        ({}, "empty dict"),
    ],
)
def test_a_bad_eval_dataset_is_refused(held_out, message):
    with pytest.raises(UserError, match=message):
        divided(questions(4), held_out)


def test_a_reward_is_measured_on_one_set():
    with pytest.raises(UserError, match=r"names sets \(a, b\)\. This measures one"):
        _ = PreferenceConfig(eval_path={"a": "a.jsonl", "b": "b.jsonl"}).to_measure
