"""Runs and evaluations on rows with images, in which every row asks the same question of another picture."""

import hashlib
import io
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch

from grpo import GRPOConfig, Learner, Sample
from grpo.cli import main
from grpo.learner.sharding.replicated import Replicated
from grpo.runtime.checkpoint import Checkpoints
from grpo.runtime.errors import UserError
from tests.evaluation.commands import error, results, write_rows
from tests.ranks.launching import launcher, make_project, run
from tests.report.pages import Page
from tests.report.test_pictures import pictures_in
from tests.runs import ROOT, SMALL, assert_same_run, low_ids, metrics, read_lines, rollouts, train
from tests.tiny import relative_error, save_classifier
from tests.tiny_vision import load_vlm, picture, plain_inputs, plain_logprobs, save_vlm, user_turn

PICTURES = [picture(seed) for seed in range(4)]
DIGESTS = [hashlib.sha256(data).hexdigest() for data in PICTURES]
CORNERS = [PIL.Image.open(io.BytesIO(data)).getpixel((0, 0))[0] for data in PICTURES]
OURS = "tests.trainer.test_images"


def corner(image, **_):
    return [one.getpixel((0, 0))[0] for one in image]


def corner_and_ids(image, completion_ids, **_):
    return [shade + low for shade, low in zip(corner(image), low_ids(completion_ids), strict=True)]


class Viewer:
    """An environment that names its picture's corner, and ends after two turns."""

    def __init__(self, scenario, seed):
        pass

    def reset(self, seed=None, image=None):
        self.turns = 0
        return f"It is {image.getpixel((0, 0))[0]}."

    def step(self, reply):
        self.turns += 1
        return "And?", sum(reply.encode()) % 7, self.turns == 2, {}

    def close(self):
        pass


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    return save_vlm(tmp_path_factory.mktemp("vlm"), "qwen3_vl")


def write_data(folder):
    for number, data in enumerate(PICTURES):
        (folder / f"{number}.png").write_bytes(data)
    return write_rows(folder / "rows.jsonl", [{"prompt": "What?", "image": f"{number}.png"} for number in range(4)])


@pytest.fixture
def data(tmp_path):
    return {"path": write_data(tmp_path)}


def assert_sampled_with_its_picture(model_folder, rows):
    """Each row's ids and log-probs are those of the model's own processor and forward pass. Returns the log-probs."""
    model, processor = load_vlm(model_folder)
    found = []
    for row in rows:
        pictures = [PICTURES[row["prompt_id"]]]
        assert row["images"] == [DIGESTS[row["prompt_id"]]]
        assert row["prompt_ids"] == plain_inputs(processor, row["prompt"], pictures)["input_ids"][0].tolist()
        mask = np.array(row["loss_mask"], bool)
        logprobs = plain_logprobs(model, processor, row["prompt"], pictures, row["completion_ids"])[mask]
        assert logprobs.tolist() == pytest.approx(np.array(row["logprobs"])[mask], abs=2e-4)
        found.append(logprobs)
    return model, found


def note_gradients(monkeypatch):
    """A dict that gets each trained weight's gradient at an update."""
    gradients = {}
    update = Replicated.update

    def noted(sharding):
        gradients.update({name.removeprefix("model."): one.grad.clone() for name, one in sharding.trained.items()})
        return update(sharding)

    monkeypatch.setattr(Replicated, "update", noted)
    return gradients


def gradient_error(gradients, model, rows, logprobs):
    """How far `gradients` are from the policy gradient of the plain model's `logprobs`, one tensor for each row."""
    total = sum(row["advantage"] * own.sum() for row, own in zip(rows, logprobs, strict=True))
    (-total / sum(map(len, logprobs))).backward()
    expected = torch.cat([model.get_parameter(name).grad.flatten() for name in gradients])
    return relative_error(torch.cat([one.flatten() for one in gradients.values()]), expected)


@pytest.mark.parametrize("episodes", [{}, {"env": f"{OURS}:Viewer", "columns": ["image"], "max_turn_length": 2}])
def test_responses_and_the_gradient_are_those_of_each_rows_own_picture(vlm, data, tmp_path, monkeypatch, episodes):
    gradients = note_gradients(monkeypatch)
    settings = {"episodes": episodes, "rollout": {"group_size": 2, "max_completion_length": 60 if episodes else 3}}
    train(vlm, tmp_path / "run", [corner, low_ids], None, data=data, max_steps=1, loss={"beta": 0.1}, **settings)
    rows = rollouts(tmp_path / "run")
    assert [row["rewards"]["corner"] for row in rows] == [CORNERS[row["prompt_id"]] for row in rows]
    if episodes:
        assert rows[0]["prompt"] == user_turn(f"What?\n\nIt is {CORNERS[rows[0]['prompt_id']]}.")
    assert metrics(tmp_path / "run")[-1]["kl"] < 1e-9, "the reference pass saw other pictures"

    model, logprobs = assert_sampled_with_its_picture(vlm, rows)
    assert gradient_error(gradients, model, rows, logprobs) < 2e-4


def test_the_console_shows_the_question_and_not_the_prefill(vlm, data, tmp_path, capsys):
    train(
        vlm, tmp_path / "run", low_ids, None, data=data | {"prefill": "It is"}, max_steps=1, num_completions_to_print=1
    )
    assert "prompt: [image] What?" in capsys.readouterr().out


def test_a_script_samples_from_pictures_and_trains_on_them(vlm, tiny_model):
    config = GRPOConfig(**SMALL)
    with Learner(vlm, config, tokenizer=load_vlm(vlm)[1]) as learner:
        groups = learner.sample(["What?", *({"prompt": "What?", "image": data} for data in PICTURES[:2])])
        sequences = [group[0].sequences[0] for group in groups]
        samples = [sequence.to_sample() for sequence in sequences]
        for found, sequence in zip(learner.logprobs(samples), sequences, strict=True):
            assert found.tolist() == pytest.approx(sequence.logprobs, abs=2e-4)
    assert [[image.digest for image in sample.images] for sample in samples] == [[], DIGESTS[:1], DIGESTS[1:2]]
    with pytest.raises(UserError, match="Sample 0: it has images, and this learner's model cannot see"):
        Learner(tiny_model, config).logprobs([Sample([1, 2, 3], [0, 0, 1], images=samples[1].images)])


@pytest.mark.slow
def test_a_run_is_evaluated_ranked_and_reported_with_its_pictures(vlm, data, tmp_path, capsys):
    folder = tmp_path / "run"
    train(vlm, folder, [corner, low_ids], None, data=data | {"eval_path": data["path"]})
    assert metrics(folder)[0]["eval/rewards/corner/mean"] == np.mean(CORNERS)

    rollout = {"group_size": 2, "max_completion_length": 3}
    settings = {"model": str(folder), "baseline": vlm, "data": data, "rewards": [f"{OURS}:corner"], "rollout": rollout}
    measured = results("eval", tmp_path / "eval", **settings)
    assert measured["reward"] == measured["baseline"]["reward"] == np.mean(CORNERS)
    assert [row["images"][0] for row in read_lines(tmp_path / "eval/responses.jsonl")[::2]] == DIGESTS

    ranking = {"rollouts": str(folder), "rewards": [f"{OURS}:corner"], "trusted": [f"{OURS}:corner_and_ids"]}
    results("eval-reward", tmp_path / "ranked", **ranking)
    for row in read_lines(tmp_path / "ranked/scores.jsonl"):
        assert set(row["scores"]) == {CORNERS[DIGESTS.index(row["images"][0])]}
    for name in ("run", "eval", "ranked"):
        assert pictures_in(Page(tmp_path / "page.html", tmp_path / name)).keys() == set(DIGESTS)

    save_classifier(tmp_path / "classifier")
    by_text = settings | {"rewards": [str(tmp_path / "classifier")]}
    assert "reads only text" in error(capsys, "eval", tmp_path / "blind", **by_text)
    (tmp_path / "0.png").write_bytes(picture(9))
    assert "differs in the images" in error(capsys, "eval", tmp_path / "eval", **settings)
    assert "Row 1 of" in error(capsys, "eval-reward", tmp_path / "again", **ranking)


@pytest.mark.slow
def test_a_baseline_is_shown_the_pictures_as_the_run_showed_them(tmp_path, data):
    base = save_vlm(tmp_path / "base", "smolvlm")
    loading = {"processor_kwargs": {"do_image_splitting": False}}
    train(base, tmp_path / "run", low_ids, None, data=data, loading=loading, max_steps=1, optim={"learning_rate": 0})
    settings = {"data": data, "rewards": ["tests.runs:low_ids"], "rollout": {"max_completion_length": 8}}
    beside = results("eval", tmp_path / "beside", model=str(tmp_path / "run"), baseline=base, **settings)
    alone = results("eval", tmp_path / "alone", model=base, **settings)
    assert beside["reward"] == beside["baseline"]["reward"] != alone["reward"]


KILLER = """
import os, pathlib

def low_ids(completion_ids, image, trainer_state, **_):
    if trainer_state.global_step == 3 and pathlib.Path("armed").exists():
        os.kill(os.getpid(), 9)
    return [one.getpixel((0, 0))[0] * sum(ids) / len(ids) / 1e4 for one, ids in zip(image, completion_ids)]
"""


@pytest.mark.slow
def test_a_killed_run_goes_on_as_an_unbroken_one(vlm, data, tmp_path, monkeypatch):
    arguments = make_project(tmp_path, vlm, KILLER, data=data, max_steps=5, save_steps=2, lora={"rank": 2})
    (tmp_path / "armed").touch()
    killed = subprocess.run([sys.executable, *map(str, arguments)], cwd=tmp_path, capture_output=True, check=False)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    (tmp_path / "armed").unlink()
    monkeypatch.chdir(tmp_path)
    assert main(["train", "--config", "c.yaml", "--resume", "true"]) == 0
    assert main(["train", "--config", "c.yaml", "--output_dir", "whole"]) == 0
    assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.slow
def test_a_ray_workers_groups_keep_their_pictures_through_a_checkpoint(vlm, data, tmp_path):
    rollout = {"engine": "local", "max_staleness": 1, "max_completion_length": 3, "ray": {"workers": 1, "gpus": 0}}
    settings = {"data": data, "rollout": rollout, "save_steps": 1, "optim": {"learning_rate": 0}, "max_steps": 3}
    folder = tmp_path / "run"
    train(vlm, folder, [corner, low_ids], None, **settings)
    held = Checkpoints(folder / "checkpoints").load(2)["scheduler"]["buffer"]["groups"]
    assert len(held) == 2
    shutil.rmtree(folder / "checkpoints/step-3")
    train(vlm, folder, [corner, low_ids], None, resume=True, **settings)
    rows = rollouts(folder)
    assert [row["rewards"]["corner"] for row in rows] == [CORNERS[row["prompt_id"]] for row in rows]
    assert_sampled_with_its_picture(vlm, without_placeholders(vlm, rows))
    assert max(row["sampling/logprob_gap"] for row in metrics(folder)) < 1e-4


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two ranks need two GPUs, or none")
def test_two_ranks_sample_and_train_on_each_rows_own_picture(vlm, data, tmp_path):
    arguments = make_project(tmp_path, vlm, data=data, max_steps=1)
    run([*launcher("zero3"), *arguments], tmp_path, env={**os.environ, "PYTHONPATH": str(ROOT)})
    assert_sampled_with_its_picture(vlm, without_placeholders(vlm, rollouts(tmp_path / "run")))
    assert metrics(tmp_path / "run")[-1]["sampling/logprob_gap"] < 1e-4


def without_placeholders(model_folder, rows):
    """The model's own forward pass fails on a placeholder that was sampled."""
    config = json.loads(Path(model_folder, "config.json").read_text())
    placeholders = {config["image_token_id"], config["video_token_id"]}
    return [row for row in rows if placeholders.isdisjoint(row["completion_ids"])]
