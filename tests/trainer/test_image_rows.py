"""Runs on rows with images, from the data's side: what is read when, and what a resume notices."""

import json
import shutil
from collections import Counter
from io import BytesIO

import datasets
import numpy as np
import pytest
import yaml
from PIL import Image

from grpo.cli import main
from grpo.data.builtin import BUILT_IN, circles
from grpo.data.pictures import Picture
from grpo.runtime.checkpoint import Checkpoints
from grpo.runtime.errors import UserError
from tests.evaluation.commands import error, results
from tests.runs import ROOT, low_ids, make_trainer, metrics, read_lines, rollouts, train
from tests.tiny_vision import load_vlm, picture, save_vlm

SHORT = {"group_size": 1, "max_completion_length": 2}


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    return save_vlm(tmp_path_factory.mktemp("vlm"))


def write_rows(folder, count):
    """Each row's picture is as wide as its column `width` says."""
    rows = [{"prompt": "What?", "image": f"{number}.png", "width": 40 + number} for number in range(count)]
    for row in rows:
        (folder / row["image"]).write_bytes(picture(width=row["width"]))
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "rows.jsonl"


def has_its_picture(image, width, **_):
    return [float(one.width == expected) for one, expected in zip(image, width, strict=True)]


@pytest.mark.parametrize(
    "settings",
    [
        {"data": {"streaming": True}},
        {"curriculum": {"parameters": {"width": {"min_value": 40, "max_value": 59, "integer": True}}}},
    ],
    ids=["stream", "curriculum"],
)
def test_each_task_has_its_own_image(vlm, tmp_path, settings):
    data = {"path": write_rows(tmp_path, 20), "eval_size": 2, **settings.get("data", {})}
    train(vlm, tmp_path / "run", [low_ids, has_its_picture], rows=None, **settings | {"data": data, "max_steps": 1})
    assert metrics(tmp_path / "run")[-1]["rewards/has_its_picture/mean"] == 1


def test_a_training_image_is_loaded_when_it_is_drawn_and_a_resume_notices_a_change(vlm, tmp_path, monkeypatch, capsys):
    loaded = []
    load = Picture.load
    monkeypatch.setattr(Picture, "load", lambda self: loaded.append(self) or load(self))
    settings = {"rows": None, "data": {"path": write_rows(tmp_path, 20), "eval_size": 2}}
    _, processor = load_vlm(vlm)
    trainer = make_trainer(vlm, tmp_path / "run", arguments={"processing_class": processor}, max_steps=1, **settings)
    assert len(loaded) == 2  # the held-out ones
    assert type(trainer.processing_class) is type(processor)
    trainer.train()
    assert len(loaded) == 4
    assert type(load_vlm(tmp_path / "run/final")[1]) is type(processor)

    (tmp_path / loaded[-1].cell.name.strip("'")).write_bytes(picture(seed=1))
    capsys.readouterr()
    train(vlm, tmp_path / "run", resume=True, **settings)
    assert "the training data" in capsys.readouterr().out
    assert metrics(tmp_path / "run")[-1]["step"] == 2


def test_a_stream_that_began_with_text_refuses_a_later_image(vlm, tmp_path):
    rows = [{"prompt": f"Why {number}?", "image": picture() if number == 32 else None} for number in range(40)]
    stream = datasets.Dataset.from_list(rows).to_iterable_dataset()
    source = make_trainer(vlm, tmp_path, rows=stream)._plan.inputs.source
    with pytest.raises(UserError, match=r"row 33: .*loaded for text alone"):
        [source.next() for _ in rows]


def test_a_streams_later_rows_must_be_images_too(vlm, tmp_path):
    path = write_rows(tmp_path, 32)
    path.write_text(path.read_text() + '\n{"prompt": "What?", "image": "img/3", "width": 1}')
    trainer = make_trainer(vlm, tmp_path / "run", has_its_picture, None, data={"path": path, "streaming": True})
    with pytest.raises(UserError, match="line 33: the image 'img/3'"):
        [trainer._plan.inputs.source.next() for _ in range(33)]


def test_an_evaluation_shows_the_runs_columns_and_reads_each_image_as_it_is_sampled(vlm, tmp_path, monkeypatch, capsys):
    path = write_rows(tmp_path, 6)
    path.write_text(path.read_text().replace('"image"', '"photo"'))
    with pytest.raises(UserError, match=r"data\.image_columns: .* has no 'foto'"):
        make_trainer(vlm, tmp_path / "run", rows=None, data={"path": path, "image_columns": ["foto"]})
    train(vlm, tmp_path / "run", rows=None, max_steps=1, data={"path": path, "image_columns": ["photo"]})

    log = tmp_path / "eval/responses.jsonl"
    had_begun = []
    load = Picture.load
    monkeypatch.setattr(Picture, "load", lambda self: had_begun.append(log.parent.exists()) or load(self))
    settings = {"model": str(tmp_path / "run"), "rewards": ["grpo.rewards:length"], "rollout": SHORT}
    measured = results("eval", log.parent, data={"path": str(path)}, **settings)
    assert [len(row["images"]) for row in read_lines(log)] == [1] * 6
    assert measured["prompts_trained_on"] == 6
    assert had_begun == [True] * 6
    typo = {"path": str(path), "image_columns": ["foto"]}
    assert "has no 'foto'" in error(capsys, "eval", tmp_path / "other", data=typo, **settings)


@pytest.mark.parametrize("way", ["setting", "path"])
def test_a_run_from_before_images_goes_on_without_them(vlm, tmp_path, way):
    old = tmp_path / "old"
    data = {"path": str(write_rows(tmp_path, 6))}
    train(vlm, old, rows=None, max_steps=1, data=data | {"image_columns": []})
    state = Checkpoints(old / "checkpoints").load(1)
    del state["config"]["data"]["image_columns"]
    Checkpoints(tmp_path / "aside").save(1, state)
    shutil.rmtree(old / "checkpoints")
    (tmp_path / "aside").rename(old / "checkpoints")
    (old / "config.yaml").write_text(yaml.safe_dump(state["config"]))

    if way == "setting":
        results("eval", tmp_path / "eval", model=str(old), data=data, rewards=["grpo.rewards:length"], rollout=SHORT)
        assert not any("images" in row for row in read_lines(tmp_path / "eval/responses.jsonl"))
        folder = old
        train(vlm, folder, rows=None, data=data, resume=True)
    else:
        folder = tmp_path / "new"
        make_trainer(vlm, folder, rows=None, data=data).train(old / "checkpoints/step-1")
    make_trainer(vlm, folder, rows=None, data=data, max_steps=3).train(resume_from_checkpoint=True)
    assert rollouts(folder)[-1]["step"] == 3
    assert not any("images" in row for row in rollouts(folder))


def test_a_dry_run_shows_where_the_image_is(vlm, tmp_path, capsys):
    flags = f"--model {vlm} --data.path {write_rows(tmp_path, 1)} --output_dir {tmp_path}/run --dry_run --max_steps 1"
    flags += " --rewards [grpo.rewards:length] --scoring.workers 0 --rollout.max_completion_length 2"
    assert main(["train", *flags.split(), "--rollout.prompts_per_step", "1"]) == 0
    assert "[image 1: 40 x 32 pixels, " in " ".join(capsys.readouterr().out.split())


def test_the_recipe_runs_shrunk_on_pictures_that_alone_tell_the_answer(vlm, tmp_path, monkeypatch):
    rows = circles()
    assert len({row["prompt"] for row in rows}) == 1
    assert Counter(row["answer"] for row in rows) == dict.fromkeys("123456", 100)
    for row in rows:
        is_ink = np.asarray(Image.open(BytesIO(row["image"])).convert("L")) < 255
        assert is_ink[42::85, 42::85].sum() == int(row["answer"])  # the middles of the nine cells

    monkeypatch.setitem(BUILT_IN, "builtin:circles", lambda: rows[:8])
    flags = f"--model {vlm} --output_dir {tmp_path} --max_steps 1 --precision fp32 --scoring.workers 0"
    flags += " --data.eval_size 2 --rollout.prompts_per_step 2"
    side = {"longest_edge": 64}  # at which this tower gives 16 embeddings
    resized = ["--loading.processor_kwargs", json.dumps({"size": side, "max_image_size": side})]
    assert main(["train", "--config", str(ROOT / "recipes/circles.yaml"), *flags.split(), *resized]) == 0
    assert metrics(tmp_path)[-1]["rewards/math_answer/mean"] is not None
    assert load_vlm(vlm)[1].image_seq_len != 16
    assert json.loads((tmp_path / "final/processor_config.json").read_text())["image_seq_len"] == 16
