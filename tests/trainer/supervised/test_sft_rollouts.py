"""A run's best responses as the data of `grpo sft`."""

import json
import shutil
import tarfile
from dataclasses import replace
from functools import partial

import pytest

from grpo.cli import main
from grpo.data.digests import prompt_key
from grpo.records import Group, Trajectory
from grpo.runtime.errors import UserError
from grpo.runtime.run_folder import RunFolder
from grpo.trainer.logs import rollout_rows
from tests.runs import ROOT, ROWS, read_lines, rollouts, train
from tests.tiny import END_OF_TURN, make_model, make_sequence, make_tokenizer
from tests.trainer.supervised.conversations import (
    read,
    real_template,
    save_with_template,
    trained_texts,
    turns,
    user,
    write_jsonl,
)

TOKENIZER = make_tokenizer()
PROMPT = [user("So?")]
PROMPT_IDS = TOKENIZER.apply_chat_template(PROMPT, add_generation_prompt=True)["input_ids"]


def response(text, reward, finish_reason="stop"):
    ids = [*TOKENIZER.encode(text, add_special_tokens=False), END_OF_TURN]
    return Trajectory(
        PROMPT, (make_sequence(PROMPT_IDS, ids),), finish_reason, text, reward=reward, scores={"right": reward}
    )


def write_run(folder, model, *groups):
    """A run with a step for each group, as the trainer logs it."""
    run = RunFolder(folder)
    with run.locked():
        run.describe({"model": model}, {})
        for step, trajectories in enumerate(groups, 1):
            run.write_rollouts(step, rollout_rows([Group(step, 0, 0, tuple(trajectories))], step, 10_000))
    return folder


def taught(model, folder, **data):
    objective, examples = read(model, folder, **data)
    return [text.removesuffix("<end>") for example in examples for text in trained_texts(objective, example)]


@pytest.fixture(scope="module")
def stopping_model(tmp_path_factory):
    """Many tokens end a response, so some end before their limit."""
    folder = tmp_path_factory.mktemp("model")
    model = make_model()
    model.generation_config.eos_token_id = [END_OF_TURN, *range(0, 256, 6)]
    model.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return str(folder)


def test_failures_cut_off_responses_missing_rewards_and_duplicates_are_not_taught(tiny_model, tmp_path):
    write_run(
        tmp_path,
        tiny_model,
        [response("wrong", 0), response("right", 1), response("best", 1.1), response("best", 1.1)],
        [response("wrong in good form", 0.1), response("wrong", 0)],
        [response("cut off", 1.1, "length"), response("unscored", None), response("wrong", 0)],
        [response("best", 1.1), response("wrong", 0)],
        [response("easy", 1.1), response("also easy", 1.1)],
    )
    assert taught(tiny_model, tmp_path) == ["best", "easy"]
    assert taught(tiny_model, tmp_path, best_per_group=2) == ["best", "right", "easy", "also easy"]
    assert taught(tiny_model, tmp_path, min_reward=0.1) == ["best", "wrong in good form", "easy"]
    with pytest.raises(UserError, match="None of the 13 responses"):
        taught(tiny_model, tmp_path, min_reward=2)


@pytest.mark.parametrize("others", [30 * [0], [-10, *15 * [0], *15 * [1]]], ids=["rare success", "rare penalty"])
def test_a_failure_that_earned_a_little_is_not_taught(others, tiny_model, tmp_path):
    rest = [response("other", reward, "length") for reward in others]
    write_run(tmp_path, tiny_model, [response("right", 1)], [response("wrong", 0.1)], rest)
    assert taught(tiny_model, tmp_path) == ["right"]


def test_a_run_whose_rewards_are_all_equal_needs_a_least_reward(tiny_model, tmp_path):
    write_run(tmp_path, tiny_model, [response("a", 1.0), response("b", 1.0)])
    with pytest.raises(UserError, match=r"all may have failed.* data\.min_reward to 1\.0"):
        taught(tiny_model, tmp_path)
    assert taught(tiny_model, tmp_path, min_reward=1) == ["a"]


def test_an_episode_keeps_its_masks_and_branches_and_needs_its_tokenizer(tiny_model, tmp_path):
    sequences = (
        make_sequence([1, 2], [3, 4, 5, 6], [1, 0, 0, 1]),
        make_sequence([1, 2, 3, 9], [10, 11]),
        make_sequence([1, 2, 3, 9, 10, 12], [13]),
    )
    episode = Trajectory(PROMPT, sequences, "stop", messages=[], reward=1.0, scores={"right": 1.0})
    run = write_run(tmp_path / "run", tiny_model, [episode, response("wrong", 0)])
    _, (example,) = read(tiny_model, run)
    expected = [([1, 2], [3]), ([1, 2, 3, 4, 5], [6]), ([1, 2, 3, 9], [10, 11]), ([1, 2, 3, 9, 10, 12], [13])]
    assert turns(example) == expected
    with pytest.raises(UserError, match=r"line 1: an episode .* another chat template"):
        read(tiny_model, run, chat_template=real_template("smollm2"))


def test_another_model_is_taught_the_text_under_its_own_template(tiny_model, tmp_path):
    sampler = save_with_template(tmp_path / "sampler", real_template("gemma3"))
    student = save_with_template(tmp_path / "student", real_template("smollm2"), ["<|im_end|>"])
    run = write_run(tmp_path / "run", sampler, [response("Hm.</think>Yes.", 1), response("No.", 0)])
    objective, (example,) = read(student, run)
    assert trained_texts(objective, example) == ["<think>\nHm.</think>Yes.<|im_end|>"]
    prompt = objective.model.tokenizer.apply_chat_template(PROMPT, add_generation_prompt=True)
    assert turns(example)[0][0] == prompt["input_ids"]


def best_ended(rows, group_key):
    """The best row of each group, of those that were not cut off."""
    ended = sorted((row for row in rows if row["finish_reason"] == "stop"), key=lambda row: row["reward"])
    best = {row[group_key]: row for row in ended}
    assert len(best) > 1
    return [best[key] for key in sorted(best)]


def test_a_real_run_gives_the_very_ids_that_it_sampled(stopping_model, tmp_path):
    train(stopping_model, tmp_path, data={"system_prompt": "Be brief."})
    _, examples = read(stopping_model, tmp_path, min_reward=-1)
    best = best_ended(rollouts(tmp_path), "group_id")
    assert list(map(turns, examples)) == [[(row["prompt_ids"], row["completion_ids"])] for row in best]
    retokenized = [TOKENIZER.encode(row["completion"], add_special_tokens=False) for row in best]
    assert retokenized != [row["completion_ids"] for row in best]


def test_another_system_prompt_replaces_the_runs(tiny_model, tmp_path):
    prompt = [{"role": "system", "content": "Old."}, *PROMPT]
    write_run(tmp_path, tiny_model, [replace(response("Yes.", 1), prompt=prompt), response("No.", 0)])
    RunFolder(tmp_path).describe({"model": tiny_model, "data": {"system_prompt": "Old."}}, {})
    _, (example,) = read(tiny_model, tmp_path, system_prompt="New.")
    assert TOKENIZER.decode(example.samples[0].ids) == "<s>system:New.<end>user:So?<end>assistant:Yes.<end>"


@pytest.mark.parametrize("chat", ["auto", "false"])
def test_a_real_evaluation_gives_the_ids_that_it_sampled(chat, stopping_model, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", ROWS[:3])
    flags = "--rewards tests.runs:low_ids --rollout.max_completion_length 8 --rollout.group_size 4 --scoring.workers 0"
    places = ["--model", stopping_model, "--data.path", rows, "--output_dir", str(tmp_path / "eval")]
    assert main(["eval", *places, *flags.split(), "--data.chat", chat]) == 0
    _, examples = read(stopping_model, tmp_path / "eval", min_reward=-1)
    best = best_ended(read_lines(tmp_path / "eval/responses.jsonl"), "prompt_id")
    encode = TOKENIZER if chat == "false" else partial(TOKENIZER.apply_chat_template, add_generation_prompt=True)
    prompts = [encode(row["prompt"])["input_ids"] for row in best]
    assert list(map(turns, examples)) == [
        [(ids, row["completion_ids"])] for ids, row in zip(prompts, best, strict=True)
    ]


def test_the_first_releases_run_opens(tiny_model, tmp_path):
    """Its responses were all cut off at four tokens, so the test marks those of one step as ended."""
    with tarfile.open(ROOT / "tests/promises/stored/1004eb5.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    run = next(tmp_path.rglob("full"))
    assert json.loads((run / "run.json").read_text())["format_version"] == 1
    log = run / "rollouts/step-000001.jsonl"
    write_jsonl(log, [row | {"finish_reason": "stop"} for row in read_lines(log)])
    _, examples = read(tiny_model, run, min_reward=-1)
    best = best_ended(rollouts(run), "group_id")
    assert list(map(turns, examples)) == [[(row["prompt_ids"], row["completion_ids"])] for row in best]


def test_a_folder_with_images_or_no_responses_is_refused(tiny_model, tmp_path):
    write_run(tmp_path, tiny_model, [response("a", 1), response("b", 0)])
    log = tmp_path / "rollouts/step-000001.jsonl"
    write_jsonl(log, [row | {"images": ["0123"]} for row in read_lines(log)])
    with pytest.raises(UserError, match="sampled with images"):
        read(tiny_model, tmp_path)
    shutil.rmtree(tmp_path / "rollouts")
    with pytest.raises(UserError, match="holds no responses"):
        read(tiny_model, tmp_path)


@pytest.mark.parametrize("chat", [True, False])
def test_a_held_out_prompt_is_known_whatever_the_run_put_around_it(stopping_model, tmp_path, chat):
    shots = [{"prompt": "One?", "completion": "Yes."}]
    around = {"system_prompt": "Be brief.", "few_shot": shots, "prefill": "Well,", "chat": chat}
    train(stopping_model, tmp_path / "run", data=around)
    _, examples = read(stopping_model, tmp_path / "run", min_reward=-2)
    keys = {prompt_key(example.prompt) for example in examples}
    assert keys and keys <= {prompt_key(row["prompt"]) for row in ROWS}


def test_an_empty_response_is_not_taught(tiny_model, tmp_path):
    write_run(tmp_path, tiny_model, [response(" ", 1), response("short", 0.9), response("wrong", 0)])
    assert taught(tiny_model, tmp_path) == ["short"]


def test_episodes_on_rows_that_are_alike_are_told_apart_by_their_first_words(tiny_model, tmp_path):
    run = RunFolder(tmp_path)
    with run.locked():
        run.describe({"model": tiny_model, "episodes": {"env": "game.py:Game"}}, {})
        for step in (1, 2):
            episode = replace(response(f"Go {step}", 1), prompt=[user(f"So?\n\nRoom {step}")])
            run.write_rollouts(step, rollout_rows([Group(step, 0, 0, (episode,), prompt=PROMPT)], step, 10_000))
    _, examples = read(tiny_model, tmp_path, min_reward=1)
    assert len({prompt_key(example.prompt) for example in examples}) == 2


def test_an_evaluation_of_a_run_folder_and_of_named_sets(stopping_model, tmp_path, capsys):
    train(stopping_model, tmp_path / "run", max_steps=1)
    sets = f"{{easy: {write_jsonl(tmp_path / 'rows.jsonl', ROWS[:2])}}}"
    flags = ["--model", str(tmp_path / "run"), "--data.eval_path", sets, "--output_dir", str(tmp_path / "eval")]
    assert main(["eval", *flags, "--rewards", "grpo.rewards:length", "--rollout.max_completion_length", "8"]) == 0
    with pytest.raises(UserError, match=r"Give one of them, such as .*easy"):
        read(stopping_model, tmp_path / "eval")
    _, examples = read(stopping_model, tmp_path / "eval/easy", min_reward=-100)
    assert examples and "not on their ids" not in capsys.readouterr().out
