"""A resume, and `grpo eval`, after the data or the code has changed."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import TrainerCallback

from grpo.cli import main
from grpo.records import Group
from grpo.rollout.scheduler_state import with_rewards_dropped
from grpo.runtime.errors import UserError
from grpo.runtime.run_folder import RunFolder
from tests import tiny
from tests.evaluation.commands import error, results, write_rows
from tests.promises.store import STORED
from tests.runs import assert_same_run, make_trainer, read_lines, rollouts, train

ROLLOUT = {"group_size": 2, "prompts_per_step": 4, "max_completion_length": 2}
LENGTH = ["grpo.rewards:length"]


def questions(count, start=0):
    return [{"prompt": f"Q{number}", "level": number} for number in range(start, start + count)]


def prompts_in(responses):
    return [row["prompt"][-1]["content"] for row in responses]


def trained_on(run):
    return prompts_in(rollouts(run)[::2])


def changes(run):
    return [(one["step"], one["setting"]) for one in json.loads((run / "run.json").read_text())["changes"]]


def evaluated(run, out, *flags):
    words = ["--config", run / "config.yaml", "--rollout.group_size", 1, "--output_dir", out, *flags]
    assert main(["eval", *map(str, words)]) == 0
    return set(prompts_in(read_lines(out / "responses.jsonl")))


@pytest.mark.parametrize("way", [pytest.param("resume", marks=pytest.mark.slow), "resume_from_checkpoint"])
def test_after_rows_are_added_and_moved_the_epoch_goes_on_and_the_held_out_set_stays(tiny_model, tmp_path, way):
    run = tmp_path / "run"
    data = {"path": write_rows(tmp_path / "rows.jsonl", questions(20)), "eval_size": 8}
    settings = {"rewards": LENGTH, "rows": None, "data": data, "rollout": ROLLOUT}
    train(tiny_model, run, **settings)
    held = evaluated(run, tmp_path / "before")
    write_rows(tmp_path / "rows.jsonl", questions(32)[::-1])
    assert evaluated(run, tmp_path / "after") == held
    assert (
        results(
            "eval",
            tmp_path / "flags",
            model=str(run),
            rewards=LENGTH,
            data=data,
            rollout={"group_size": 1, "max_completion_length": 1},
        )["prompts_trained_on"]
        == 0
    )

    for steps in (3, 6):  # 24 prompts make one epoch
        trainer = make_trainer(tiny_model, run, **settings, max_steps=steps, resume=way == "resume")
        trainer.train(resume_from_checkpoint=way != "resume")
    assert sorted(trained_on(run)) == sorted({row["prompt"] for row in questions(32)} - held)
    assert evaluated(run, tmp_path / "resumed") == held
    assert (2, "the training data") in changes(run) and (3, "the training data") not in changes(run)
    ranked = results("eval-reward", tmp_path / "ranked", rollouts=str(run), rewards=LENGTH, trusted=LENGTH)
    assert ranked["groups"]["groups"] == 24


@pytest.mark.parametrize(
    "curriculum",
    [
        {"sampler": "learnability"},
        {"sampler": "learnability", "parameters": {"level": {"min_value": 0, "max_value": 99}}},
    ],
    ids=["rows", "columns"],
)
def test_a_curriculum_goes_on_with_more_rows(tiny_model, tmp_path, curriculum):
    settings = {"curriculum": curriculum, "rollout": ROLLOUT, "resume": True}
    train(tiny_model, tmp_path, rows=questions(6), max_steps=1, **settings)
    train(tiny_model, tmp_path, rows=questions(12)[::-1], max_steps=3, **settings)
    assert set(trained_on(tmp_path)) - {row["prompt"] for row in questions(6)}


def test_a_mixture_keeps_its_weights_when_one_set_grows(tiny_model, tmp_path):
    first = write_rows(tmp_path / "a.jsonl", questions(2))
    second = write_rows(tmp_path / "b.jsonl", questions(5, start=100))
    settings = {"rows": None, "data": {"mixture": [{"path": first}, {"path": second}]}, "rollout": ROLLOUT}
    train(tiny_model, tmp_path / "run", max_steps=2, **settings)
    write_rows(tmp_path / "a.jsonl", questions(9))
    train(tiny_model, tmp_path / "run", max_steps=3, resume=True, **settings)
    drawn = trained_on(tmp_path / "run")
    assert Counter(len(prompt) for prompt in drawn[8:]) == {2: 2, 4: 2}
    assert sorted([prompt for prompt in drawn if len(prompt) == 4][:5]) == [f"Q{n}" for n in range(100, 105)]


def test_a_fix_to_a_module_that_the_reward_imports(tiny_model, tmp_path, capsys):
    helper = tmp_path / "points_to_fix.py"
    helper.write_text("POINTS = 1.0\n")
    (tmp_path / "reward.py").write_text(
        "def points(completions, **_):\n    from points_to_fix import POINTS\n    return [POINTS] * len(completions)\n"
    )
    run = tmp_path / "run"
    rewards = [f"{tmp_path}/reward.py:points"]
    data = {"path": write_rows(tmp_path / "rows.jsonl", questions(2))}
    evaluation = {"model": tiny_model, "rewards": rewards, "data": data, "rollout": {"max_completion_length": 1}}
    results("eval", tmp_path / "out", **evaluation)
    for steps in (1, 2):
        train(tiny_model, run, rewards, max_steps=steps, resume=True)
    helper.write_text("POINTS = 2.0\n")
    assert "differs in the code behind points" in error(capsys, "eval", tmp_path / "out", **evaluation)
    train(tiny_model, run, rewards, max_steps=3, resume=True)
    assert "After step 2, the code behind points changes" in capsys.readouterr().out
    assert [one for one in changes(run) if one[1] != "max_steps"] == [(2, "the code behind points")]


def test_a_changed_answer_is_recorded_and_costs_nothing(tiny_model, tmp_path):
    train(tiny_model, tmp_path / "whole", rows=questions(7), max_steps=3)
    train(tiny_model, tmp_path / "parts", rows=questions(7), max_steps=1)
    train(tiny_model, tmp_path / "parts", rows=[row | {"level": 0} for row in questions(7)], max_steps=3, resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert (1, "the training data") in changes(tmp_path / "parts")


def test_groups_that_wait_with_old_rewards_are_scored_again_from_their_own_tokens(tiny_model, tmp_path):
    """The state is that of an asynchronous run, in which two groups were scored ahead of the learner."""
    calls = []

    def reward(completion_ids, **_):
        calls.append(completion_ids)
        return [float(len(calls))] * len(completion_ids)

    trainer = make_trainer(tiny_model, tmp_path, reward, questions(4), max_steps=1, rollout={"prompts_per_step": 1})
    scheduler = trainer._state.scheduler
    for task in (scheduler.source.get(0), scheduler.source.get(1)):
        scored = [tiny.make_trajectory(task.prompt_ids, [65 + token], [1], [-1.0], reward=-7.0) for token in range(4)]
        group_id = scheduler.buffer.start_group(task.prompt_id, 0)
        scheduler.buffer.add_group(Group(group_id, task.prompt_id, 0, tuple(scored)))
    scheduler.load_state_dict(with_rewards_dropped(scheduler.state_dict(), {0: None, 1: 1}))
    trainer.train()
    assert calls == [[[65], [66], [67], [68]]]
    assert [(row["prompt_id"], row["reward"]) for row in rollouts(tmp_path)] == [(1, 1.0)] * 4
    assert trainer.state.log_history[-1]["groups/dropped/stale"] == 1


@pytest.mark.slow
def test_an_asynchronous_run_trains_on_no_reward_from_before_a_change(tiny_model, tmp_path):
    code = "def level(level, bonus=0, **_):\n    return [{} + bonus + one for one in level]\n"
    (tmp_path / "reward.py").write_text(code.format(0))
    reward = {"function": f"{tmp_path}/reward.py:level"}
    data = {"path": write_rows(tmp_path / "rows.jsonl", questions(40))}
    rollout = ROLLOUT | {"engine": "local", "ray": {"workers": 1, "gpus": 0}}
    settings = {"rows": None, "data": data, "rollout": rollout, "resume": True}
    checkpoints = RunFolder(tmp_path / "options").checkpoints
    waiting = []

    class StopWhenGroupsWait(TrainerCallback):
        def on_save(self, args, state, control, **_):
            groups = checkpoints.load(state.global_step)["scheduler"]["buffer"]["groups"]
            waiting[:] = [group["prompt_id"] for group in groups if group["trajectories"]]
            if len(waiting) > 1:
                raise KeyboardInterrupt

    arguments = {"callbacks": [StopWhenGroupsWait()]}
    with pytest.raises(KeyboardInterrupt):
        train(tiny_model, tmp_path / "options", [reward], arguments=arguments, max_steps=60, save_steps=1, **settings)
    step = checkpoints.steps()[-1]
    shutil.copytree(tmp_path / "options", tmp_path / "code")

    def levels_after_a_resume(name, rewards, bonus):
        train(tiny_model, tmp_path / name, rewards, max_steps=step + 2, **settings)
        rows = [row for row in rollouts(tmp_path / name) if row["step"] > step]
        levels = [int(prompt[1:]) for prompt in prompts_in(rows)]
        assert [row["reward"] for row in rows] == [bonus + level for level in levels]
        return set(levels)

    assert levels_after_a_resume("options", [reward | {"options": {"bonus": 100}}], 100) >= set(waiting)
    (tmp_path / "reward.py").write_text(code.format(200))
    write_rows(tmp_path / "rows.jsonl", [row for row in questions(43)[::-1] if row["level"] != waiting[0]])
    assert levels_after_a_resume("code", [reward], 200) >= set(waiting[1:])


def test_a_fix_to_a_module_that_the_generator_imports(tiny_model, tmp_path):
    (tmp_path / "words_to_fix.py").write_text("WORD = 'a'\n")
    (tmp_path / "tasks.py").write_text("import words_to_fix\ndef task(seed, level):\n    return {'prompt': 'Q'}\n")
    parameters = {"level": {"min_value": 0, "max_value": 1}}
    curriculum = {"generator": f"{tmp_path}/tasks.py:task", "parameters": parameters}
    for steps in (1, 2, 3):
        if steps == 3:
            (tmp_path / "words_to_fix.py").write_text("WORD = 'b'\n")
        train(tiny_model, tmp_path / "run", rows=None, curriculum=curriculum, max_steps=steps, resume=True)
    assert [step for step, setting in changes(tmp_path / "run") if setting.startswith("the code")] == [2]


def test_a_streamed_file_that_has_grown_is_noticed(tiny_model, tmp_path):
    data = {"path": str(tmp_path / "rows.jsonl"), "streaming": True, "eval_size": 2, "shuffle_dataset": False}
    for steps, count in ((1, 40), (2, 41)):
        write_rows(tmp_path / "rows.jsonl", questions(count))
        train(tiny_model, tmp_path / "run", rows=None, data=data, max_steps=steps, resume=True)
    assert (1, "the training data") in changes(tmp_path / "run")
    assert trained_on(tmp_path / "run")[::2] == ["Q2", "Q3", "Q4", "Q5"]


def test_a_users_own_split_file_is_not_overwritten(tiny_model, tmp_path):
    (tmp_path / "split.json").write_text('{"train": [1]}')
    with pytest.raises(UserError, match=r"holds split\.json"):
        train(tiny_model, tmp_path)


@pytest.fixture
def old_run(tmp_path, monkeypatch):
    """A run of the first release, whose 30 rows have 15 prompts. Gives the row numbers that it held out."""
    shutil.unpack_archive(STORED / "1004eb5-held-out.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    yield sorted(np.random.default_rng(0).permutation(30)[:4].tolist())
    torch.set_num_threads(threads)


def resume(steps):
    return main(["train", "--config", "run/config.yaml", "--resume", "true", "--max_steps", str(steps)])


@pytest.mark.parametrize("appended", [pytest.param(0, marks=pytest.mark.slow), 4])
def test_a_run_of_the_first_release_keeps_its_split(old_run, appended):
    run = Path("run")
    rows = json.loads(Path("rows.json").read_text())
    Path("rows.json").write_text(json.dumps(rows + questions(appended, start=100)))
    held = {rows[number]["prompt"] for number in old_run}
    assert evaluated(run, Path("before")) == held
    assert (resume(4), resume(13 + appended // 2)) == (0, 0)
    assert sorted(row["prompt_id"] for row in rollouts(run)[::4]) == sorted(set(range(30 + appended)) - set(old_run))
    assert evaluated(run, Path("after")) == held
    assert [row["prompt_id"] for row in read_lines(Path("after/responses.jsonl"))] == old_run


def test_a_run_of_the_first_release_is_refused_rows_that_have_moved(old_run, capsys):
    Path("rows.json").write_text(json.dumps(json.loads(Path("rows.json").read_text())[::-1]))
    assert (resume(3), main(["eval", "--config", "run/config.yaml"])) == (2, 2)
    assert capsys.readouterr().err.count("is not as it was") == 2


def test_an_evaluation_of_the_first_release_goes_on_with_its_sample(old_run):
    lines = Path("eval/responses.jsonl").read_text().splitlines(keepends=True)
    Path("eval/responses.jsonl").write_text("".join(lines[:8]))
    assert main(["eval", "--config", "eval/config.yaml"]) == 0
    responses = read_lines(Path("eval/responses.jsonl"))
    assert [row["prompt_id"] for row in responses[::4]] == old_run
    assert not any(row.get("string_prompt") for row in responses)
