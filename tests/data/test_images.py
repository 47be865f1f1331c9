"""Rows with images, in the forms in which people store them, and the tasks that they become."""

import base64
import json
import pickle
import tracemalloc
from functools import cache
from io import BytesIO

import datasets
import numpy as np
import pandas
import pytest
from PIL import Image

from grpo.data import image_cells
from grpo.data.config import DataConfig
from grpo.data.held_out import Split
from grpo.data.prompts import make_tasks
from grpo.data.sight import say_what_is_not_shown
from grpo.data.splits import open_tables
from grpo.models.vision.prompt_encoder import OutlineEncoder, PromptEncoder
from grpo.runtime.errors import UserError
from tests.tiny import make_tokenizer
from tests.tiny_vision import KINDS, make_vlm, our_processor, picture, plain_inputs, user_turn

A = picture(1)
B = picture(2, width=32, height=64)
URL = "data:image/png;base64," + base64.b64encode(A).decode()
WHAT = {"type": "text", "text": "What?"}


@cache
def processors(kind="smolvlm"):
    model, theirs = make_vlm(kind)
    return our_processor(model, theirs), theirs


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def pil(file):
    return Image.open(BytesIO(file))


def pixels(files):
    return [np.asarray(pil(file)).tolist() for file in files]


def tasks_of(rows=None, kind="smolvlm", wanted=(), limit=None, **settings):
    config = DataConfig(**settings)
    processor, _ = processors(kind)
    table, _ = open_tables(config, wanted, rows)
    return make_tasks(table, config, processor.tokenizer, limit, encoder=PromptEncoder(processor))


def assert_shows(task, messages, files, kind="smolvlm"):
    assert task.prompt_ids.tolist() == plain_inputs(processors(kind)[1], messages, files)["input_ids"][0].tolist()
    assert pixels(image.data for image in task.images) == pixels(files)
    assert json.loads(json.dumps(task.prompt)) == messages
    json.dumps(task.columns)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Has a.png and b.png, and so does `data/` in it, where they are swapped."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for name, file in {"a.png": A, "\u00e9.png": A, "b.png": B, "data/a.png": B, "data/b.png": A}.items():
        (tmp_path / name).write_bytes(file)
    return tmp_path


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "What?", "image": "a.png"},
        {"prompt": "What?", "Image ": " a.png"},
        {"prompt": "What?", "image": "data\\b.png"},
        {"prompt": "What?", "image": "e\u0301.png"},
        {"prompt": "What?", "image": pil(A)},
        {"prompt": "What?", "image": A},
        {"prompt": "What?", "image": np.asarray(pil(A))},
        {"prompt": user({"type": "image", "image": URL}, WHAT), "image": "a.png"},
        {"prompt": "What?", "image": URL},
        {"prompt": "What?", "image": {"bytes": A, "path": "gone.png"}},
        {"prompt": "What?", "image": {"bytes": None, "path": "a.png"}},
        {"prompt": "What?", "images": ["a.png"], "image": float("nan")},
        {"prompt": "What?", "images": "['a.png']"},
        {"prompt": "What?", "images": np.array(["a.png"], object)},
        {"prompt": user(WHAT), "image": "a.png"},
        {"prompt": user({"type": "image", "text": None}, WHAT), "images": [pil(A)]},
        {"prompt": user({"type": "image", "image": pil(A)}, WHAT)},
        {"prompt": user({"type": "image", "path": "a.png"}, WHAT)},
        {"prompt": user({"type": "image", "url": URL}, WHAT)},
        {"prompt": user({"type": "image", "base64": URL.partition(",")[2]}, WHAT)},
        {"prompt": json.dumps(user({"type": "image_url", "image_url": {"url": URL, "detail": "low"}}, WHAT))},
        {"prompt": user({"type": "input_image", "image_url": URL}, {"type": "input_text", "text": "What?"})},
        {"prompt": [{"role": "user", "content": "What?", "images": ["a.png"]}]},
        {"conversations": [{"from": "human", "value": "What?"}, {"from": "gpt", "value": "A"}], "image": "a.png"},
        {"conversations": user({"type": "image", "image": pil(A)}, WHAT)},
    ],
)
def test_every_form_of_an_image(folder, row):
    before = repr(row)
    with_image, without = tasks_of([row, {"prompt": "Why?"}])
    assert_shows(with_image, user_turn("What?"), [A])
    assert without.images == ()
    assert with_image.columns.keys() == without.columns.keys()
    assert repr(row) == before


@pytest.mark.parametrize("kind", KINDS)
def test_messages_place_images_after_the_few_shot_lead(folder, kind):
    prompt = user(WHAT, {"type": "image", "image": "b.png"}, WHAT, {"type": "image"})
    shots = [{"prompt": "One?", "completion": "1"}]
    (task,) = tasks_of([{"prompt": prompt, "image": "a.png"}], kind, few_shot=shots)
    lead = [{"role": "user", "content": "One?"}, {"role": "assistant", "content": "1"}]
    assert_shows(task, lead + user(WHAT, {"type": "image"}, WHAT, {"type": "image"}), [B, A], kind)
    assert task.columns == {"image": task.images[1].digest, "images": [image.digest for image in task.images]}


@pytest.mark.parametrize("path", ["data/r.jsonl", "data/r.csv", "data/r.parquet", "data/*.jsonl", "data"])
@pytest.mark.parametrize("streaming", [False, True])
def test_a_path_starts_from_the_data_files_folder(folder, path, streaming):
    frame = pandas.DataFrame([{"prompt": "What?", "images": ["a.png", "b.png"]}])
    if path.endswith("csv"):
        frame.to_csv(path, index=False)
    elif path.endswith("parquet"):
        frame.to_parquet(path)
    else:
        frame.to_json("data/r.jsonl", orient="records", lines=True)
    (task,) = tasks_of(path=path, streaming=streaming)
    assert_shows(task, user_turn("What?", images=2), [B, A])


@pytest.mark.parametrize("way", ["dataset", "stream", "parquet", "saved"])
@pytest.mark.parametrize("column", ["image", "images"])
def test_the_image_feature_is_not_decoded(tmp_path, monkeypatch, way, column):
    cells = [pil(A), pil(B), None] if column == "image" else [[pil(A)], [pil(B)], []]
    feature = datasets.Image() if column == "image" else datasets.List(datasets.Image())
    features = datasets.Features({"prompt": datasets.Value("string"), column: feature})
    rows = datasets.Dataset.from_dict({"prompt": ["What?"] * 3, column: cells}, features).select([1, 0, 2])
    rows.to_parquet(tmp_path / "r.parquet")
    rows.save_to_disk(tmp_path / "saved")
    given = {
        "dataset": {"rows": rows},
        "stream": {"rows": rows.to_iterable_dataset()},
        "parquet": {"path": tmp_path / "r.parquet"},
        "saved": {"path": tmp_path / "saved"},
    }
    with monkeypatch.context() as patch:
        patch.delattr(datasets.Image, "decode_example")
        tasks = tasks_of(**given[way])
    assert [pixels(image.data for image in task.images) for task in tasks] == [pixels([B]), pixels([A]), []]
    assert rows.features == features


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "gone.png"}, "the image 'gone.png': there is no such file"),
        ({"image": "data"}, "no such file"),
        ({"image": "a\0.png"}, "no such file"),
        ({"image": "https://example.invalid/a.png"}, "nothing is fetched"),
        ({"image": A[:-40]}, "it is broken"),
        ({"image": "data:image/png;base64,A"}, "not an image"),
        ({"image": 7}, "the image 7: it must be a path"),
        ({"image": "img/3"}, "no such file"),
        ({"image": URL.partition(",")[2]}, r"the image .{100}: it looks like base64, which needs `data:;base64,`"),
        ({"image": "x" * 700}, r"the image .{100}: (it cannot be read \(File name too long\)|there is no such file)"),
        ({"image": np.zeros((3, 8, 8))}, "an array of float64"),
        ({"prompt": user({"type": "image", "image": B}, WHAT), "image": A}, r"data.image_columns: with \[\]"),
        ({"image": picture(width=60, height=60)}, "60 x 60 pixels, and data.max_image_pixels = 3,000"),
        ({"image": Image.new("RGB", (60, 60))}, "60 x 60 pixels"),
        ({"images": [A] * 3}, "3 images, and data.max_images = 2"),
        ({"prompt": user({"type": "image"}, WHAT), "images": [A, B]}, "1 image parts to fill, and its columns have 2"),
        ({"prompt": [{"role": "system", "content": "Look."}], "image": A}, "no message from the user"),
        ({"prompt": [*user(WHAT), {"role": "assistant", "content": [{"type": "image"}]}]}, "assistant's message"),
    ],
)
@pytest.mark.parametrize("wanted", [[], ["image"]])
def test_a_mistake_is_named_by_row(folder, row, message, wanted):
    rows = [{"prompt": "Why?", "image": "a.png"}, {"prompt": "What?"} | row]
    with pytest.raises(UserError, match=f"row 2: .*{message}"):
        tasks_of(rows, wanted=wanted, max_images=2, max_image_pixels=3000)


def test_what_the_processor_refuses_is_named_by_row():
    with pytest.raises(UserError, match="row 1: The model's processor cannot take"):
        tasks_of([{"prompt": "What?", "image": Image.new("RGB", (500, 1))}], "qwen3_vl")


def test_a_text_model_passes_other_data_called_image():
    columns = {"image": "python:3", "images": 0}
    table, _ = open_tables(DataConfig(), (), [{"prompt": "q", **columns}])
    (task,) = make_tasks(table, DataConfig(), make_tokenizer(), None)
    assert task.columns == columns


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"decoded_image": pil(A)}, {}, "'decoded_image' seems to hold images"),
        ({"image": "a.png"}, {"prompt_template": "{image}: {prompt}"}, "'image' is filled into the prompt as text"),
        ({"image": "img/3"}, {}, "not shown the column 'image' of train_dataset: 'img/3' is no image"),
    ],
)
def test_a_run_on_text_alone_says_so(row, settings, message, capsys):
    config = DataConfig(**settings)
    table, _ = open_tables(config, (), [{"prompt": "What?", **row}])
    say_what_is_not_shown([table], config)
    said = " ".join(capsys.readouterr().out.split())
    assert "text alone" in said
    assert message in said


def test_only_the_processors_own_tokens_are_quoted():
    model, theirs = make_vlm("gemma3")
    theirs.tokenizer.add_tokens(["<revision>"])
    encoder = PromptEncoder(our_processor(model, theirs))
    assert encoder.quote("A <revision>") == "A <revision>"
    assert encoder.is_quoted(encoder.quote(theirs.tokenizer.eoi_token))


def test_pictures_that_the_policy_is_not_shown_are_no_part_of_a_key():
    rows = [{"prompt": f"Draw {number % 4}.", "image": picture(number)} for number in range(8)]
    blind = Split(can_see=lambda: False)
    training, held_out = open_tables(DataConfig(eval_size=2), ["image"], rows, split=blind)
    assert len(training.rows) == 4
    on_text = Split()
    open_tables(DataConfig(eval_size=2, image_columns=[]), ["image"], rows, split=on_text)
    stored = Split()
    stored.load_state_dict(on_text.state_dict())
    assert blind.keys(held_out[""]) == stored.keys(held_out[""])
    assert blind.trained == on_text.trained


def test_an_image_needs_the_chat_template():
    with pytest.raises(UserError, match="row 1: only a chat template"):
        tasks_of([{"prompt": "What?", "image": A}], chat=False)


def test_a_column_called_image_may_be_other_data(folder):
    docker = [{"prompt": "q", "image": "python:3"}, {"prompt": "r", "image": 7}]
    for tasks in (tasks_of(docker, wanted=["image"]), tasks_of(docker, image_columns=[])):
        assert [(task.columns["image"], task.images) for task in tasks] == [("python:3", ()), (7, ())]
    (task,) = tasks_of([{"image": "a.png"}], prompt_template="Is {image} a PNG?")
    assert task.images == ()
    (task,) = tasks_of([{"prompt": "What?", "image": "a.png"}], wanted=["image"])
    assert_shows(task, user_turn("What?"), [A])
    (task,) = tasks_of([{"prompt": "What?", "left": B, "right": A}], image_columns=["right", "left"])
    assert_shows(task, user_turn("What?", images=2), [A, B])


@pytest.mark.parametrize(
    "cell", ["gone.png", {"path": "gone"}, URL, A, [A, "gone.png"], {"bytes": A, "path": "a.png"}, pil(A)], ids=type
)
def test_a_text_model_leaves_an_image_to_the_reward_that_asks_for_it(folder, cell):
    table, _ = open_tables(DataConfig(), ["image"], [{"prompt": "Draw it.", "image": cell}])
    (task,) = make_tasks(table, DataConfig(), make_tokenizer(), None)
    assert pickle.loads(pickle.dumps(task.columns)) == {"image": cell}
    assert task.images == ()


def test_a_text_models_reward_gets_the_image_feature_decoded(folder):
    rows = datasets.Dataset.from_dict({"prompt": ["Draw it."] * 2, "image": [{"path": "a.png"}, {"bytes": B}]})
    table, _ = open_tables(DataConfig(), ["image"], rows.cast_column("image", datasets.Image()))
    tasks = make_tasks(table, DataConfig(), make_tokenizer(), None)
    assert [task.columns["image"].size for task in tasks] == [(48, 32), (32, 64)]


@pytest.mark.parametrize("kind", KINDS)
def test_text_that_spells_a_placeholder_stays_text(kind):
    processor, _ = processors(kind)
    tokenizer = processor.tokenizer
    spelled = f"Is {processor.marker} or {tokenizer.decode([processor.placeholder_id])} a tag?"
    text = {"type": "text", "text": spelled}
    rows = [{"prompt": user({"type": "image"}, text, {"type": "image"}, text), "images": [A, B]}, {"prompt": spelled}]
    task, without = tasks_of(rows, kind)

    plain = user({"type": "image"}, WHAT, {"type": "image"}, WHAT)
    expected = plain_inputs(processors(kind)[1], plain, [A, B])["input_ids"][0]
    assert tokenizer.decode(task.prompt_ids) == tokenizer.decode(expected).replace("What?", spelled)
    places = np.flatnonzero(task.prompt_ids == processor.placeholder_id)
    assert len(places) == (expected == processor.placeholder_id).sum()
    assert places.tolist() == [place for image in task.images for place in image.places]
    assert processor.placeholder_id not in without.prompt_ids
    assert spelled in tokenizer.decode(without.prompt_ids)


@pytest.mark.parametrize("kind", KINDS)
def test_outlines_keep_the_same_prompts_within_the_limit(kind):
    processor, _ = processors(kind)
    sizes = [(48, 32), (32, 48), (100, 30), (64, 64)]
    rows = [{"prompt": "?" * words, "image": Image.new("RGB", size)} for size in sizes for words in (1, 20, 21, 90)]
    table, _ = open_tables(DataConfig(), (), rows)
    lengths = [len(task.prompt_ids) for task in tasks_of(rows, kind)]
    limit = lengths[1]
    outlines = make_tasks(table, DataConfig(), processor.tokenizer, limit, encoder=OutlineEncoder(processor, limit))
    assert [task.prompt_id for task in outlines] == [row for row, length in enumerate(lengths) if length <= limit]
    assert all(lengths[task.prompt_id] <= len(task.prompt_ids) <= limit for task in outlines)


def test_the_same_words_with_another_image_are_another_prompt():
    rows = [{"prompt": "What?", "image": picture(seed % 6)} for seed in range(12)] + [{"prompt": "Why?"}]
    training, held_out = open_tables(DataConfig(), (), rows, [{"prompt": "What?", "image": URL}])
    assert [number for number in range(13) if number not in training.rows] == [1, 7]
    assert len(held_out[""].rows) == 1


def test_a_mixture_keeps_each_rows_images(folder):
    for path in ("r.jsonl", "data/r.jsonl"):
        (folder / path).write_text('{"prompt": "Why?"}\n{"prompt": "What?", "image": "a.png"}')
    tasks = tasks_of(mixture=[{"path": "r.jsonl"}, {"path": "data/r.jsonl"}])
    assert [[image.data for image in task.images] for task in tasks] == [[], [A], [], [B]]


def test_a_table_does_not_hold_its_images(tmp_path, monkeypatch):
    monkeypatch.setattr(image_cells, "_BYTES_IN_MEMORY", 100_000)
    file = picture(width=200, height=200)
    row = {"prompt": user({"type": "image", "base64": base64.b64encode(file).decode()}, WHAT)}
    (tmp_path / "r.jsonl").write_text("\n".join([json.dumps(row)] * 100))
    tracemalloc.start()
    table, _ = open_tables(DataConfig(path=tmp_path / "r.jsonl"))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100 * len(file) / 3
    assert table.pictures[99][0].load() == file
