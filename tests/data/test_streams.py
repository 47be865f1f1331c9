from itertools import count

import pytest
from datasets import Dataset, IterableDataset

from grpo.curriculum import streamed
from grpo.data import splits
from grpo.data.config import EvalDataConfig
from grpo.runtime.errors import UserError
from tests.data.sources import open_source, prompts_of, saved, take
from tests.runs import assert_same_run, train


def stream(size=None, text=str):
    def rows():
        for number in count() if size is None else range(size):
            yield {"prompt": text(number)}

    return IterableDataset.from_generator(rows)


def texts(*numbers):
    return list(map(str, numbers))


def test_an_endless_stream_is_read_as_needed_after_its_held_out_rows():
    def text(number):
        assert number < 100
        return str(number)

    prompts, source = open_source(stream(text=text), shuffle_dataset=False, eval_size=2)
    assert prompts.is_endless
    assert (prompts_of(prompts.tables[1]), take(source, 98)) == (texts(0, 1), texts(*range(2, 100)))
    with pytest.raises(UserError, match=r"Cannot read on in train_dataset\. AssertionError"):
        source.next()


def test_a_stream_that_ends_starts_again_in_a_new_order(monkeypatch):
    monkeypatch.setattr(streamed, "SHUFFLE_BUFFER", 8)
    source = open_source(stream(30))[1]
    first, second = ([int(one) for one in take(source, 30)] for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(30))
    assert first != second
    assert all(number < place + 8 for place, number in enumerate(first))
    assert source.epoch == 1


def test_long_prompts_are_skipped_and_counted(monkeypatch, capsys):
    monkeypatch.setattr(streamed, "MAX_TOO_LONG_IN_A_ROW", 5)
    source = open_source(stream(text=lambda n: "x" * 20 if n % 2 or n > 20 else str(n)), shuffle_dataset=False)[1]
    assert (take(source, 11), source.too_long) == (texts(*range(0, 21, 2)), 10)
    assert "too long: 10." in capsys.readouterr().out
    with pytest.raises(UserError, match="5 prompts in a row"):
        source.next()


@pytest.mark.parametrize("remembered", [2, 100])
@pytest.mark.parametrize(("size", "drawn"), [(None, 25), (12, 0), (12, 12), (12, 26)])
def test_a_resume_finds_its_place_and_the_rows_in_flight(monkeypatch, size, drawn, remembered):
    monkeypatch.setattr(streamed, "SHUFFLE_BUFFER", 8)
    monkeypatch.setattr(streamed, "_ROWS_REMEMBERED", remembered)
    source, resumed = (open_source(stream(size))[1] for _ in range(2))
    in_flight = [source.next() for _ in range(drawn)][-5:]
    state, expected = saved(source), take(source, 15)
    for one in (resumed, source):  # an interrupted run goes back in the same process
        one.load_state_dict(state)
        assert [one.get(task.prompt_id).prompt for task in in_flight] == [task.prompt for task in in_flight]
        assert take(one, 15) == expected


def test_a_resume_with_other_data_is_refused():
    source, listed, shorter = (open_source(rows)[1] for rows in (stream(9), [{"prompt": "p"}], stream(3)))
    take(source, 5)
    for one, other in ((source, listed), (listed, source)):
        with pytest.raises(UserError, match="stream"):
            one.load_state_dict(saved(other))
    shorter.load_state_dict(saved(source))
    with pytest.raises(UserError, match="ends before"):
        shorter.next()


def test_a_resumed_run_equals_an_unbroken_one(tiny_model, tmp_path):
    train(tiny_model, tmp_path / "whole", rows=stream(), max_steps=3)
    for steps in (1, 3):
        train(tiny_model, tmp_path / "parts", rows=stream(), max_steps=steps, resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_a_held_out_stream_is_read_up_to_a_limit(monkeypatch):
    monkeypatch.setattr(splits, "MAX_STREAMED_EVAL_ROWS", 4)
    assert prompts_of(open_source(stream(), stream(4))[0].tables[1]) == texts(*range(4))
    assert prompts_of(open_source(stream(), stream(), eval_size=6)[0].tables[1]) == texts(*range(6))
    with pytest.raises(UserError, match="eval_dataset is a stream of more than 4 rows"):
        open_source(stream(), stream())


def test_bad_rows_and_curricula_are_refused():
    with pytest.raises(UserError, match="train_dataset, row 4: 'prompt' must be"):
        open_source(stream(text=lambda n: n if n == 3 else "p"))
    with pytest.raises(UserError, match="cannot go with a stream"):
        open_source(stream(), curriculum={"sampler": "learnability"})


def test_a_repository_is_streamed(tmp_path):
    """A folder laid out as on the Hub goes through the same `load_dataset` call."""
    for split, numbers in (("train", range(50)), ("test", range(50, 53))):
        Dataset.from_dict({"prompt": texts(*numbers)}).to_parquet(tmp_path / f"{split}.parquet")
    prompts, source = open_source(path=tmp_path, streaming=True, shuffle_dataset=False, eval_split="test")
    assert len(prompts.tables[0].rows) < 50
    assert take(source, 51) == texts(*range(50), 0)
    measured = splits.open_table_to_measure(EvalDataConfig(path=tmp_path, streaming=True), [])
    assert prompts_of(measured) == prompts_of(prompts.tables[1]) == texts(50, 51, 52)
