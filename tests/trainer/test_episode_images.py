"""Runs in which tools and environments show pictures. The reference is plain transformers, on each whole episode."""

import re
import shutil
from itertools import count

import numpy as np
import PIL.Image
import pytest

from grpo.cli import main
from grpo.rollout.agents.template import Template
from grpo.rollout.agents.tool_calls import ToolCall
from grpo.runtime.checkpoint import Checkpoints
from grpo.runtime.errors import UserError
from tests.envs import screens
from tests.evaluation.commands import results, write_rows
from tests.report.pages import Page
from tests.report.test_pictures import pictures_in
from tests.rollout.agents.test_observations import make_seeing
from tests.runs import ROWS, low_ids, metrics, read_lines, rollouts, train
from tests.servers import CPU_VLLM, SHAPE
from tests.tiny_vision import load_vlm, make_vlm, opened, picture, plain_sequence_logprobs, save_vlm
from tests.trainer.test_images import gradient_error, note_gradients

SCREEN = {"env": "tests.envs.screens:Screen", "images": True}
CAMERA = {"environment_factory": "tests.envs.screens:Camera"}
SNAP = {"tools": ["tests.envs.screens:snap"], "images": True}
SHORT = {"max_turns": 3, "max_turn_length": 2}


def run(model, folder, episodes, rollout=(), **more):
    settings = {"max_steps": 1, "rollout": {"max_completion_length": 400, **dict(rollout)}} | more
    return train(model, folder, low_ids, episodes=episodes | SHORT, **settings)


def save(folder, model, processor):
    """Saves a model, made all but sure not to sample a placeholder, which plain transformers could not read."""
    head = model.get_output_embeddings().weight.data
    head *= 3
    head[model.config.image_token_id] = 0
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def save_caller(folder):
    """A model under Qwen3-VL's own template, which has a place for tools."""
    return save(folder, *make_seeing("qwen3_vl", "qwen3_vl", max_position_embeddings=2048))


def plain_logprobs_of(model, processor, row):
    """Those of the policy's tokens, with the frames that the episode's words name. They must be the sampler's."""
    ids = row["prompt_ids"] + row["completion_ids"]
    numbers = re.findall(r"Frame (\d)\.", processor.tokenizer.decode(ids))
    assert len(numbers) == len(row.get("images", ()))
    logprobs = plain_sequence_logprobs(model, processor, ids, [screens.frame_file(int(one)) for one in numbers])
    mask = np.array(row["loss_mask"], bool)
    logprobs = logprobs[-len(mask) :][mask]
    assert logprobs.tolist() == pytest.approx(np.array(row["logprobs"])[mask], abs=5e-4)
    return logprobs


@pytest.mark.parametrize(
    ("kind", "episodes", "engine"),
    [
        *((kind, SCREEN, "local") for kind in ("smolvlm", "qwen3_5", "gemma3")),
        ("caller", CAMERA, "local"),
        pytest.param("caller", SNAP, "local", marks=pytest.mark.slow),
        pytest.param("smolvlm", SCREEN, "vllm", marks=pytest.mark.slow),
    ],
    ids=["smolvlm", "qwen3_5", "gemma3", "TRL's form", "a tool in a process", "vllm"],
)
def test_log_probs_and_gradient_are_those_of_the_pictures_shown(tmp_path, monkeypatch, kind, episodes, engine):
    def most_turns_call(self, ids, follows_result=False):
        return "", [] if ids[0] % 3 == 0 else [ToolCall("snap", {})]

    gradients = note_gradients(monkeypatch)
    if kind == "caller":  # random weights write no call
        folder = save_caller(tmp_path / "model")
        monkeypatch.setattr(Template, "read_calls", most_turns_call)
    else:
        folder = save(tmp_path / "model", *make_vlm(kind, **SHAPE if engine == "vllm" else {}))
    rollout = {"engine": engine, "vllm": {"executable": CPU_VLLM}}
    run(folder, tmp_path / "run", episodes, rollout, loss={"beta": 0.1})

    rows = rollouts(tmp_path / "run")
    assert max(len(row.get("images", ())) for row in rows) == (2 if episodes is SNAP else 3)
    assert len({tuple(row.get("images", ())) for row in rows}) > 1, "all episodes saw the same"
    assert metrics(tmp_path / "run")[-1]["kl"] < 1e-9, "the reference pass saw other pictures"
    model, processor = load_vlm(folder, attn_implementation="eager")
    logprobs = [plain_logprobs_of(model, processor, row) for row in rows]
    assert gradient_error(gradients, model, rows, logprobs) < 5e-4


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    return save_vlm(tmp_path_factory.mktemp("vlm"), "qwen3_vl")


def test_rewards_get_the_first_picture_and_a_mark_for_each_later_one(vlm, tmp_path):
    seen = []

    def reward(prompts, completions, **_):
        seen.extend(zip(prompts, completions, strict=True))
        return [len(str(completion)) for completion in completions]

    rows = [{"prompt": [{"role": "user", "content": "Look."}], "seed": 3}] * 4
    train(vlm, tmp_path, reward, rows, max_steps=1, episodes=SCREEN | SHORT, rollout={"max_completion_length": 400})
    assert len(seen) == 8
    for (question,), completion in seen:
        words, part = question["content"]
        assert words["text"] == "Look.\n\nFrame 3."
        assert part["image"].tobytes() == screens.frame(3)[1].tobytes()
        assert completion[1]["content"][1] == {"type": "image"}


def first_observations(model, folder, arguments, **episodes):
    """The content of each episode's prompt, as rewards get it."""
    seen = []

    def reward(prompts, completion_ids, **_):
        seen.extend(prompt[0]["content"] for prompt in prompts)
        return low_ids(completion_ids)

    rows = [{"prompt": [{"role": "user", "content": "Look."}]}] * 4
    episodes |= SHORT | {"images": True}
    train(
        model, folder, reward, rows, arguments, max_steps=1, episodes=episodes, rollout={"max_completion_length": 400}
    )
    assert len(seen) == 8
    return seen


@pytest.mark.parametrize("form", ["text", "TRL's", "TRL's, async"])
def test_episodes_that_draw_on_one_canvas_each_show_their_own_drawing(vlm, tmp_path, form):
    canvas = PIL.Image.new("RGB", (32, 32))
    shades = count(1)

    def draw():
        shade = next(shades)
        canvas.paste((shade, 0, 0), (0, 0, 32, 32))
        return [f" {shade}", canvas]

    class Text(screens.Screen):
        def reset(self, seed=None):
            return draw(), {}

    class Plain:
        def reset(self):
            return draw()

    class Async:
        async def reset(self):
            return draw()

    arguments = (
        {"env_factory": Text} if form == "text" else {"environment_factory": Async if "async" in form else Plain}
    )
    for words, part in first_observations(vlm, tmp_path, arguments):
        assert part["image"].getpixel((0, 0))[0] == int(words["text"].split()[-1])


BOARD = picture(width=1000, height=1000)


class Board(screens.Screen):
    """Every episode shows one image, which PIL has opened and not yet loaded."""

    image = opened(BOARD)

    def reset(self, seed=None):
        return "Here.", self.image


def test_episodes_in_threads_share_an_image_that_is_not_yet_loaded(vlm, tmp_path):
    for _, part in first_observations(vlm, tmp_path, {}, env=f"{__name__}:Board"):
        assert part["image"].tobytes() == opened(BOARD).tobytes()


def test_a_bare_array_from_reset_is_shown_as_numbers(vlm, tmp_path):
    class Grid(screens.Screen):
        def reset(self, seed=None):
            return np.eye(2, dtype=int), {}

    assert set(first_observations(vlm, tmp_path, {"env_factory": Grid})) == {"Look.\n\n[[1, 0], [0, 1]]"}


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_tools_image_that_does_not_load_is_an_error_and_never_a_repr(tmp_path, monkeypatch, workers):
    monkeypatch.setattr(Template, "read_calls", lambda *_, **__: ("", [ToolCall("snap_half", {})]))
    episodes = {"tools": ["tests.envs.screens:snap_half"], "images": True}
    run(save_caller(tmp_path / "model"), tmp_path / "run", episodes, scoring={"workers": workers})
    for row in rollouts(tmp_path / "run"):
        assert row["extras"]["messages"][1]["content"].startswith("Error: OSError: image file is truncated")


def test_a_picture_that_does_not_fit_ends_the_episode_before_it(vlm, tmp_path):
    run(vlm, tmp_path, SCREEN, {"max_completion_length": 40})
    rows = rollouts(tmp_path)
    assert {(row["extras"]["end"], len(row["images"]), len(row["extras"]["messages"])) for row in rows} == {
        ("tokens", 1, 1)
    }


@pytest.mark.parametrize("episodes", [{"env": SCREEN["env"]}, CAMERA | {"images": False}])
def test_a_run_that_left_the_tower_out_names_the_setting(tmp_path, episodes):
    with pytest.raises(UserError, match=r"gave an image, and the model cannot see.*set episodes\.images to true"):
        run(save_caller(tmp_path / "model"), tmp_path / "run", episodes)


@pytest.mark.slow
def test_the_commands_rehearse_evaluate_and_report_them(vlm, tmp_path, capsys):
    data = write_rows(tmp_path / "rows.jsonl", ROWS)
    flags = {
        "model": vlm,
        "data.path": data,
        "rewards": "grpo.rewards:episode_return",
        "rollout.max_completion_length": 400,
        "rollout.group_size": 2,
        "rollout.prompts_per_step": 2,
        "max_steps": 1,
        "output_dir": tmp_path / "run",
        **{f"episodes.{name}": value for name, value in (SCREEN | SHORT).items()},
    }
    command = ["train", *(f"--{name}={value}" for name, value in flags.items())]
    assert main([*command, "--dry_run", "true"]) == 0
    assert "[image 3: " in capsys.readouterr().out
    assert main(command) == 0
    results("eval", tmp_path / "eval", model=str(tmp_path / "run"), baseline=vlm, data={"path": data})
    for name, rows in (("run", rollouts(tmp_path / "run")), ("eval", read_lines(tmp_path / "eval/responses.jsonl"))):
        assert {len(row["images"]) for row in rows} == {3}
        shown = pictures_in(Page(tmp_path / "page.html", tmp_path / name))
        assert shown.keys() == {digest for row in rows for digest in row["images"]}


@pytest.mark.slow
def test_a_ray_workers_episodes_keep_their_pictures_through_a_checkpoint(vlm, tmp_path):
    rollout = {"engine": "local", "max_staleness": 1, "ray": {"workers": 1, "gpus": 0}}
    settings = {"save_steps": 1, "optim": {"learning_rate": 0}, "max_steps": 3}
    run(vlm, tmp_path, SCREEN, rollout, **settings)
    assert Checkpoints(tmp_path / "checkpoints").load(2)["scheduler"]["buffer"]["groups"]
    shutil.rmtree(tmp_path / "checkpoints/step-3")
    run(vlm, tmp_path, SCREEN, rollout, resume=True, **settings)
    assert {len(row["images"]) for row in rollouts(tmp_path)} == {3}
    assert max(row["sampling/logprob_gap"] for row in metrics(tmp_path)) < 1e-4
