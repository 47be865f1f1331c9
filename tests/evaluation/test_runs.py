"""An evaluation prompts and scores as the run did."""

import json
import shutil

import pytest

from grpo.cli import main
from grpo.evaluation.config import EvalConfig
from grpo.evaluation.runs import prompted_as_trained
from tests.evaluation.commands import error, results, write_rows
from tests.runs import read_lines, rollouts, train
from tests.tiny_vision import picture

LENGTH = ["grpo.rewards:length"]
ONE_TOKEN = {"group_size": 1, "max_completion_length": 1}
SHAPING = {
    "system_prompt": "Be brief.",
    "few_shot": [{"prompt": "1?", "completion": "1"}],
    "prefill": "So",
    "prompt_template": "Say {word}.",
}


class Echo:
    def __init__(self, scenario, seed):
        pass

    def reset(self, **_):
        return "Go."

    def step(self, text):
        if len(text) % 3 == 0:
            raise OSError("broken")
        return "Again.", float(len(text)), False, {}


def by_shape(prompts, completions, env_reward=None, **_):
    """Differs between strings and messages, and between an episode and its transcript."""
    returns = env_reward or [0] * len(prompts)
    return [len(prompts[0]) + 100 * len(one) + 10_000 * value for one, value in zip(completions, returns, strict=True)]


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    data = {"path": write_rows(folder / "words.jsonl", [{"word": "a"}, {"word": "b"}]), **SHAPING}
    train(tiny_model, folder / "run", LENGTH, None, data=data, max_steps=1)
    return folder / "run"


def first_prompt(folder, model, rows, *flags, **settings):
    data = {"path": write_rows(folder.with_suffix(".jsonl"), rows)}
    found = results("eval", folder, *flags, model=str(model), rewards=LENGTH, data=data, rollout=ONE_TOKEN, **settings)
    return [turn["content"] for turn in read_lines(folder / "responses.jsonl")[0]["prompt"]], found


def test_a_trained_policy_is_prompted_as_in_its_run(run, tiny_model, tmp_path):
    expected = ["Be brief.", "1?", "1", "Say c.", "So"]
    moved = shutil.copytree(run / "checkpoints/step-1", tmp_path / "best")
    for number, model in enumerate([run, run / "final", moved]):
        assert first_prompt(tmp_path / str(number), model, [{"word": "c"}])[0] == expected
    assert first_prompt(tmp_path / "beside", tiny_model, [{"word": "c"}], baseline=str(run))[0] == expected


def test_the_users_settings_and_own_prompts_win(run, tmp_path):
    flags = ["--data.system_prompt", "null", "--data.prefill", "Well"]
    assert first_prompt(tmp_path / "out", run, [{"prompt": "Hi"}], *flags)[0] == ["1?", "1", "Hi", "Well"]


def test_prompts_from_the_training_data_are_counted(run, tmp_path, capsys):
    assert first_prompt(tmp_path / "out", run, [{"word": "c"}, {"word": "b"}])[1]["prompts_trained_on"] == 1
    assert "1 of these 2 prompts are in the data" in capsys.readouterr().out


def test_an_edited_chat_template_is_another_evaluation(tiny_model, tmp_path, capsys):
    (template := tmp_path / "chat.jinja").write_text("{{ messages[0].content }}")
    data = {"path": write_rows(tmp_path / "rows.jsonl", [{"prompt": "Hi"}]), "chat_template": str(template)}
    settings = {"model": tiny_model, "rewards": LENGTH, "data": data, "rollout": ONE_TOKEN}
    results("eval", tmp_path / "out", **settings)
    template.write_text("Q: {{ messages[0].content }}")
    assert "differs in the chat template" in error(capsys, "eval", tmp_path / "out", **settings)


@pytest.mark.parametrize(
    "settings",
    [{}, {"data": {"chat": True}}, {"episodes": {"env": f"{__name__}:Echo", "max_turns": 2, "max_turn_length": 4}}],
    ids=["strings", "messages", "episodes"],
)
def test_stored_responses_get_the_scores_that_training_gave_them(tiny_model, tmp_path, settings):
    rewards = [f"{__name__}:by_shape"]
    data = {"path": write_rows(tmp_path / "rows.jsonl", [{"prompt": "Hello"}, {"prompt": "Hey"}])}
    settings = settings | {"data": data | settings.get("data", {}), "rollout": {"max_completion_length": 96}}
    train(tiny_model, tmp_path / "run", rewards, None, max_steps=1, **settings)
    results("eval-reward", tmp_path / "out", rollouts=str(tmp_path / "run"), rewards=rewards, trusted=rewards)
    scores = [score for row in read_lines(tmp_path / "out/scores.jsonl") for score in row["scores"]]
    logged = [row["reward"] for row in rollouts(tmp_path / "run")]
    assert scores == [reward for reward in logged if reward is not None]
    assert (None in logged) == ("episodes" in settings)  # a crashed one is scored by neither


def test_a_policy_from_grpo_sft_is_prompted_as_in_its_run(tiny_model, tmp_path):
    rows = [{"word": word, "completion": word} for word in "abcd"]
    data = {"path": write_rows(tmp_path / "rows.jsonl", rows), "prompt_template": "Say {word}.", "eval_size": 1}
    settings = {"model": tiny_model, "max_steps": 1, "data": data | {"system_prompt": "Be brief."}}
    (tmp_path / "sft.yaml").write_text(json.dumps(settings))
    assert main(["sft", "--config", str(tmp_path / "sft.yaml"), "--output_dir", str(tmp_path / "sft")]) == 0
    prompt, _ = first_prompt(tmp_path / "out", tmp_path / "sft", [{"word": "e"}], "--data.eval_size", 1)
    assert prompt == ["Be brief.", "Say e."]

    with_images = EvalConfig(model=str(tmp_path / "sft"), data={"path": str(tmp_path / "pictures.jsonl")})
    (tmp_path / "a.png").write_bytes(picture(1))
    write_rows(tmp_path / "pictures.jsonl", [{"prompt": "What?", "image": "a.png"}])
    assert "image" in prompted_as_trained(with_images).data.image_columns
