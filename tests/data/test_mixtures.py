import pytest
from datasets import Dataset, DatasetDict

from grpo.cli.eval import read_config
from grpo.runtime.errors import UserError
from tests.data.sources import open_source, prompts_of, saved, take
from tests.evaluation.commands import error, results, write_rows
from tests.runs import metrics, read_lines, train

A, B = [f"a{n}" for n in range(6)], [f"b{n}" for n in range(20)]


@pytest.fixture
def mixture(tmp_path):
    (tmp_path / "b.csv").write_text("n\n" + "\n".join(map(str, range(20))))
    first = write_rows(tmp_path / "a.jsonl", [{"question": one, "answer": "1"} for one in A])
    return [
        {"path": first, "weight": 3, "prompt_column": "question"},
        {"path": str(tmp_path / "b.csv"), "prompt_template": "b{n}"},
    ]


def test_sets_are_drawn_by_weight_each_through_its_own_epochs(mixture):
    prompts, source = open_source(mixture=mixture)
    drawn = take(source, 80)
    assert all(sum(one in A for one in drawn[at : at + 4]) == 3 for at in range(0, 80, 4))
    epochs = [[one for one in drawn if one in A][at : at + 6] for at in range(0, 60, 6)]
    assert all(sorted(epoch) == A for epoch in epochs)
    assert epochs[0] != epochs[1]
    assert sorted(one for one in drawn if one in B) == sorted(B)
    assert source.get(6).columns == {"question": None, "answer": None, "n": "0"}
    assert not prompts.is_endless


def test_a_resume_goes_on_exactly_and_needs_the_same_weights(mixture):
    source, resumed = (open_source(mixture=mixture)[1] for _ in range(2))
    take(source, 13)
    resumed.load_state_dict(saved(source))
    assert (take(resumed, 40), resumed.epoch) == (take(source, 40), 53 / 26)
    with pytest.raises(UserError, match=r"another data\.mixture"):
        open_source(mixture=[mixture[0], mixture[1] | {"weight": 2}])[1].load_state_dict(saved(source))


def test_held_out_rows_follow_the_weights(mixture):
    prompts, source = open_source(mixture=mixture, eval_size=4)
    held = prompts_of(prompts.tables[1])
    assert [one[0] for one in held] == list("aaab")
    assert set(take(source, 80)) == {*A, *B} - set(held)


def test_eval_split_is_that_of_each_set(tmp_path):
    for name in "ab":
        splits = {split: Dataset.from_dict({"prompt": [f"{name} {split}"]}) for split in ("train", "other", "test")}
        DatasetDict(splits).save_to_disk(tmp_path / name)
    mixture = [{"path": tmp_path / "a"}, {"path": tmp_path / "b", "split": "other"}]
    tables = open_source(mixture=mixture, eval_split="test")[0].tables
    assert list(map(prompts_of, tables)) == [["a train", "b other"], ["a test", "b test"]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"path": "a.csv"}, "either `path` or `mixture`"),
        ({"streaming": True}, "is not streamed"),
        ({"eval_size": 8}, r"leaves no row of .*a\.jsonl"),
        ({"eval_split": "test"}, "needs a Hub data set"),
        ({"curriculum": {"sampler": "learnability"}}, "cannot go with data.mixture"),
    ],
)
def test_what_a_mixture_cannot_do_is_refused(mixture, settings, message):
    with pytest.raises(ValueError, match=message):
        open_source(mixture=mixture, **settings)


def test_grpo_eval_measures_what_the_run_held_out(mixture, tiny_model, tmp_path, capsys):
    run, length = tmp_path / "run", ["grpo.rewards:length"]
    train(tiny_model, run, length, None, max_steps=1, data={"mixture": mixture, "eval_size": 4})
    found = results("eval", tmp_path / "out", "--config", run / "config.yaml", "--rollout.group_size", 1)
    assert found["reward"] == metrics(run)[-1]["eval/reward"]
    held = prompts_of(open_source(mixture=mixture, eval_size=4)[0].tables[1])
    assert [row["prompt"][0]["content"] for row in read_lines(tmp_path / "out/responses.jsonl")] == held
    assert not read_config(["--config", str(run / "config.yaml"), "--data.path", "c.csv"]).data.mixture
    results("eval-reward", tmp_path / "ranks", rollouts=str(run), rewards=length, trusted=length)
    assert "preference data" in error(capsys, "eval-reward", tmp_path / "no", rewards=length, data={"mixture": mixture})
