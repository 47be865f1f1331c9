"""No copy of a held-out prompt is trained on, and a run's split outlasts changes to its rows."""

import random

import pytest
from datasets import IterableDataset

from grpo.data.config import DataConfig
from grpo.data.held_out import Split
from grpo.data.splits import open_tables
from grpo.runtime.errors import UserError
from tests.data.sources import open_source, prompts_of, saved, take
from tests.evaluation.commands import write_rows

LEVEL = {"level": {"min_value": 1, "max_value": 4, "integer": True}}


def questions(count, start=0):
    return [{"prompt": f"Q{number}", "answer": str(number)} for number in range(start, start + count)]


def divided(rows, held_out=None, split=None, **data):
    training, held = open_tables(DataConfig(**data), (), rows, held_out, split)
    return prompts_of(training), prompts_of(held[""]) if held else []


def resumed(split):
    later = Split()
    later.load_state_dict(split.state_dict())
    return later


def test_copies_are_left_out_whatever_their_form_and_their_other_columns():
    forms = (str, " {}\n".format, lambda text: [{"role": "User", "content": text}])
    rows = [{"prompt": form(f"Q {n}"), "n": n, "id": (n, id(form))} for n in range(8) for form in forms]
    table, held_out = open_tables(DataConfig(eval_size=3), (), rows)
    training, held = ([row["n"] for row in one.rows.values()] for one in (table, held_out[""]))
    assert len(set(held)) == len(held) == 3
    assert sorted(training) == sorted(3 * [n for n in range(8) if n not in held])
    with pytest.raises(UserError, match="24 rows have only 8 different prompts"):
        divided(rows, eval_size=8)


def test_the_choice_does_not_depend_on_the_order_of_the_rows():
    rows = questions(50)
    assert set(divided(rows, eval_size=9)[1]) == set(divided(rows[::-1], eval_size=9)[1])


def test_rows_that_a_separate_set_also_has_are_not_trained_on(capsys):
    assert divided(questions(4), questions(3, start=2)) == (["Q0", "Q1"], ["Q2", "Q3", "Q4"])
    assert "Left out 2 rows of train_dataset" in capsys.readouterr().out
    assert divided(questions(2), questions(2)) == (["Q0", "Q1"], ["Q0", "Q1"])
    assert "those of trained prompts" in capsys.readouterr().out


def test_a_prompt_that_two_sets_of_a_mixture_have(tmp_path):
    first = write_rows(tmp_path / "a.jsonl", questions(10))
    second = write_rows(tmp_path / "b.jsonl", [{"n": number} for number in range(10)])
    training, held = divided(None, mixture=[{"path": first}, {"path": second, "prompt_template": "Q{n}"}], eval_size=4)
    assert (len(set(held)), len(training), set(held) & set(training)) == (4, 12, set())


@pytest.mark.parametrize("is_separate", [False, True])
def test_a_stream_skips_copies_also_after_a_resume(is_separate):
    stream = IterableDataset.from_generator(lambda: ({"prompt": f"Q{n // 50 % 5}"} for n in range(500)))
    arguments = {"held_out": questions(2)} if is_separate else {"eval_size": 2}
    (prompts, source), (_, later) = (open_source(stream, **arguments) for _ in range(2))
    assert prompts_of(prompts.tables[1]) == ["Q0", "Q1"]
    assert set(take(source, 350)) == {"Q2", "Q3", "Q4"}
    later.load_state_dict(saved(source))
    assert take(later, 20) == take(source, 20)


@pytest.mark.parametrize("scene", [(), ("seed",)], ids=["alone", "with an environment"])
def test_one_prompt_with_different_columns_is_different_problems(scene):
    rows = [{"prompt": "Play", "seed": seed} for seed in range(10)] * 2
    table, held_out = open_tables(DataConfig(eval_size=4), (), rows, split=Split(scene))
    tables = [table, held_out[""]]
    training, held = ([row["seed"] for row in table.rows.values()] for table in tables)
    assert (len(set(held)), len(training), set(held) & set(training)) == (4, 12, set())


def test_an_environments_columns_tell_rows_apart_and_it_seeds_those_that_nothing_does():
    rows = [{"prompt": prompt, "map": number} for prompt in "ab" for number in range(5)]
    assert list(map(len, divided(rows, split=Split(["map", "seed"]), eval_size=4))) == [6, 4]
    assert list(map(len, divided([{"prompt": "Play"}] * 10, split=Split(["seed"]), eval_size=4))) == [6, 4]


def one_of_few(seed, level):
    return {"prompt": f"{level}: {random.Random(seed).randrange(level)}"}


def one_for_each_level(seed, level):
    return {"prompt": f"Level {level}"}


@pytest.mark.parametrize("sampler", ["uniform", "learnability"])
def test_a_generator_with_few_prompts_gives_all_but_those_held_out(sampler):
    curriculum = {"generator": f"{__name__}:one_of_few", "parameters": LEVEL, "sampler": sampler}
    prompts, source = open_source(curriculum=curriculum, eval_size=4)
    every = {f"{level}: {number}" for level in range(1, 5) for number in range(level)}
    assert set(take(source, 200)) == every - set(prompts_of(prompts.tables[1])) != set()


def test_a_generator_whose_prompts_would_all_be_held_out_is_refused():
    with pytest.raises(UserError, match="makes only 4 different ones"):
        open_source(curriculum={"generator": f"{__name__}:one_for_each_level", "parameters": LEVEL}, eval_size=8)


@pytest.mark.parametrize("size", [8, 3, 20, 0])
def test_a_run_keeps_its_held_out_prompts_among_new_and_moved_rows(size):
    _, before = divided(questions(20), split=(split := Split()), eval_size=8)
    training, held = divided(questions(200)[::-1] * 2, split=resumed(split), eval_size=size)
    assert set(held) <= set(before) and len(held) == min(size, 8)
    assert set(training) == {row["prompt"] for row in questions(200)} - set(before)


def test_a_reworded_template_keeps_the_split_unless_the_rows_moved_too():
    rows = [{"n": number} for number in range(20)]
    _, before = divided(rows, split=(split := Split()), eval_size=5, prompt_template="Q{n}")
    reworded = {"eval_size": 5, "prompt_template": "Q{n}?"}
    assert divided(rows, split=resumed(split), **reworded)[1] == [f"{prompt}?" for prompt in before]
    with pytest.raises(UserError, match="none of the 5 prompts that the run held out"):
        divided(rows[::-1], split=resumed(split), **reworded)


@pytest.mark.parametrize("answers", ["A", "AB"])
def test_rows_that_their_columns_do_not_tell_apart_are_reworded_only_in_place(answers):
    rows = [{"prompt": f"Q{number}", "answer": answers[number % 3 % len(answers)]} for number in range(21)]
    _, before = divided(rows, split=(split := Split()), eval_size=8)
    rows = [row | {"prompt": row["prompt"] + "?"} for row in rows]
    later = resumed(split)
    assert divided(rows, split=later, eval_size=8)[1] == [f"{prompt}?" for prompt in before]
    assert before[0] not in divided([{"prompt": before[0]}, *rows], split=resumed(later), eval_size=8)[0]
    shifted = [{"prompt": "New", "answer": "A"}, *rows]
    for moved in [shifted] if answers == "A" else [shifted, shifted[:-1]]:
        with pytest.raises(UserError, match="none of the 8 prompts that the run held out"):
            divided(moved, split=resumed(split), eval_size=8)


def test_a_streams_trained_row_does_not_replace_a_deleted_held_out_one(tmp_path):
    rows = [row | {"answer": "yes"} for row in questions(20)]
    data = {"path": write_rows(tmp_path / "rows.jsonl", rows), "streaming": True, "eval_size": 3}
    divided(None, split=(split := Split()), **data)
    write_rows(tmp_path / "rows.jsonl", rows[:2] + rows[3:])
    assert divided(None, split=resumed(split), **data)[1] == ["Q0", "Q1"]


def test_a_streams_waiting_group_does_not_go_on_with_a_held_out_row():
    _, source = open_source(IterableDataset.from_generator(lambda: iter(questions(5))), questions(1, start=2))
    assert source.get(1).prompt == "Q1"
    with pytest.raises(UserError, match="row 3, which is gone or held out"):
        source.get(2)


def test_a_trained_prompt_never_becomes_a_held_out_one():
    divided(questions(4), split=(split := Split()))
    assert divided(questions(4), questions(3, start=3), resumed(split)) == (["Q0", "Q1", "Q2", "Q3"], ["Q4", "Q5"])
    with pytest.raises(UserError, match="held no rows out"):
        divided(questions(4), split=resumed(split), eval_size=1)
