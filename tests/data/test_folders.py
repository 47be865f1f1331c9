"""A folder or a glob gives the rows of its files, each as it is read alone."""

import gzip
import json

import datasets
import pytest
from PIL import Image

from grpo.data.config import DataConfig
from grpo.data.saved_splits import check_same_files
from grpo.data.sources import read_rows
from grpo.data.splits import open_tables
from grpo.runtime.errors import UserError


def write(folder, *names):
    """Each file has one row, whose prompt is the file's name."""
    for name in names:
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        row = {"prompt": name, "answer": "007"}
        text = f"prompt;answer\n{name};007\n" if ".csv" in name.lower() else json.dumps(row)
        if name.endswith(".parquet"):
            datasets.Dataset.from_list([row]).to_parquet(path)
        else:
            path.write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())


def prompts(path, split="train", subset=None):
    return [row["prompt"] for _, row in read_rows(str(path), subset, split, ["prompt"])]


@pytest.mark.parametrize("streaming", [False, True])
def test_every_file_is_read_as_it_is_alone(tmp_path, streaming):
    names = ["B.CSV", "a.csv", "b.jsonl", "c.jsonl.gz", "d.parquet", "deeper/e.json"]
    write(tmp_path, *names, "a.xlsx", "test.py", "README.md", "._a.csv", ".ipynb_checkpoints/a.csv")
    (tmp_path / "deeper" / "back").symlink_to(tmp_path)
    table = open_tables(DataConfig(path=tmp_path, streaming=streaming))[0]
    assert list(table.rows.values()) == [{"prompt": name, "answer": "007"} for name in names]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        (["train.csv", "train_2.jsonl"], ["test.parquet"]),
        (["Training.csv"], ["Eval.csv"]),
        (["train/a.csv", "train/test_cases.csv"], ["test.csv"]),
        (["human_eval_train.jsonl"], ["human_eval_test.jsonl"]),
        (["data/train-00000-of-00001.parquet"], ["data/test-00000-of-00001.parquet"]),
    ],
)
def test_names_say_the_split(tmp_path, train, test):
    write(tmp_path, *train, *test)
    training, held_out = open_tables(DataConfig(path=tmp_path, eval_split="test"))
    tables = [training, held_out[""]]
    assert [[row["prompt"] for row in table.rows.values()] for table in tables] == [train, test]
    assert prompts(tmp_path, "auto") == test


@pytest.mark.parametrize("split", ["train", "test_sft", "train[1:]", "train[:67%]+test_sft"])
def test_a_repository_gives_the_rows_that_datasets_gives(tmp_path, split):
    folder = tmp_path / "repository"
    write(folder, *(f"data/train-0000{n}-of-00003.jsonl" for n in range(3)), "data/test_sft-00000-of-00001.jsonl")
    expected = datasets.load_dataset(str(folder), split=split, cache_dir=str(tmp_path / "cache"))
    assert prompts(folder, split) == list(expected["prompt"])


def test_a_card_says_which_files_a_subset_has(tmp_path, capsys):
    write(tmp_path, "a/x.csv", "a/y.jsonl", "z.csv", "b/train.csv", "b/test.csv", "stray.csv")
    (tmp_path / "README.md").write_text(
        "---\nconfigs:\n- {config_name: a, default: true, data_files: [z.csv, 'a/*']}\n"
        "- {config_name: b, data_dir: b}\n- {config_name: c, data_files: [z.csv, gone.csv]}\n---\n"
    )
    assert prompts(tmp_path) == ["z.csv", "a/x.csv", "a/y.jsonl"]
    assert prompts(tmp_path, "test", "b") == ["b/test.csv"]
    assert "".join(capsys.readouterr().out.split()).count("stray.csv") == 1
    with pytest.raises(UserError, match=r"Cannot read .*gone\.csv"):
        prompts(tmp_path, subset="c")
    with pytest.raises(UserError, match=r"data\.subset: a, b, c"):
        prompts(tmp_path, subset="d")


def test_notes_beside_the_data_are_named_and_left_out(tmp_path, capsys):
    write(tmp_path, "train.csv", "notes.txt")
    (tmp_path / "stats.json").write_text('{"rows": 1}')
    assert prompts(tmp_path) == ["train.csv"]
    said = "".join(capsys.readouterr().out.split())
    assert "notes.txt" in said and "stats.json" in said


def test_what_datasets_saved_and_its_files(tmp_path):
    rows = {split: datasets.Dataset.from_list([{"prompt": split}]) for split in ("train", "test")}
    datasets.DatasetDict(rows).save_to_disk(tmp_path)
    assert prompts(tmp_path) == ["train"]
    assert prompts(tmp_path, "test") == prompts(tmp_path / "test") == prompts(tmp_path / "test/*.arrow") == ["test"]


def test_a_folder_of_images_gives_them(tmp_path):
    Image.new("L", (2, 1)).save(tmp_path / "a.png")
    (tmp_path / "metadata.jsonl").write_text('{"file_name": "a.png", "prompt": "What is this?"}')
    table, _ = open_tables(DataConfig(path=tmp_path, streaming=True))
    assert [picture.size for picture in table.pictures[0]] == [(2, 1)]


def test_a_glob_gives_all_that_it_matches_whatever_the_names(tmp_path):
    write(tmp_path, "b.jsonl", "test.csv", "a/train.jsonl.gz", "a/c.jsonl", "README.md")
    assert prompts(tmp_path / "*.jsonl") == ["b.jsonl"]
    assert prompts(tmp_path / "**/*.jsonl*") == ["a/c.jsonl", "a/train.jsonl.gz", "b.jsonl"]
    for everything in ("*", "**"):
        assert prompts(tmp_path / everything) == ["a/c.jsonl", "a/train.jsonl.gz", "b.jsonl", "test.csv"]
    with pytest.raises(UserError, match="No data file matches"):
        prompts(tmp_path / "*.tsv")


@pytest.mark.parametrize(
    ("names", "settings", "message"),
    [
        (["train.csv", "more.csv"], {}, r"which split .*more\.csv"),
        (["train_test.csv"], {}, "two splits"),
        (["a.csv", "b.xlsx"], {}, r"Cannot read .*b\.xlsx"),
        (["a.jsonl", "b.jsonl.zst"], {"streaming": True}, r"Cannot read .*b\.jsonl\.zst"),
        (["test.csv"], {}, "no split 'train'.*: test"),
        (["a.csv"], {"eval_split": "test"}, "no split 'test'"),
        (["a.csv"], {"subset": "main"}, "declares 'main'"),
        (["a.csv"], {"split": "train[x]"}, "Cannot take the split"),
    ],
)
def test_a_folder_that_is_unclear_is_refused(tmp_path, names, settings, message):
    write(tmp_path, *names)
    with pytest.raises(UserError, match=message):
        open_tables(DataConfig(path=tmp_path, **settings))


def test_a_bad_row_is_named_by_its_file_and_line(tmp_path):
    write(tmp_path, "a.csv")
    (tmp_path / "b.csv").write_text("prompt,answer\nq,1\n,2\n")
    with pytest.raises(UserError, match=r"b\.csv, line 3: 'prompt' is empty"):
        open_tables(DataConfig(path=tmp_path))


def test_a_run_that_read_a_folder_through_datasets_gets_the_same_rows(tmp_path):
    folder = tmp_path / "data"
    write(folder, "train-10.jsonl", "train-9.jsonl", "train.jsonl", "more/train.jsonl", "test.jsonl")
    check_same_files(DataConfig(path=folder, eval_split="test"))
    before = datasets.load_dataset(str(folder), split="train", cache_dir=str(tmp_path / "cache"))
    assert prompts(folder) == list(before["prompt"])


@pytest.mark.parametrize(
    ("names", "files", "message"),
    [
        (["a.jsonl", "b.jsonl", "c.csv"], "[a.jsonl, b.jsonl]", r"It skipped .*c\.csv"),
        (["a_train.jsonl", "train.jsonl"], "[train.jsonl, a_train.jsonl]", r"They are now .*a_train\.jsonl"),
    ],
)
def test_a_run_that_would_get_other_rows_is_told_what_to_do(tmp_path, names, files, message):
    write(tmp_path, *names)
    for config in (DataConfig(path=tmp_path), DataConfig(mixture=[{"path": tmp_path, "split": "train[:1]"}])):
        with pytest.raises(UserError, match=message):
            check_same_files(config)
    (tmp_path / "README.md").write_text(f"---\nconfigs:\n- {{config_name: default, data_files: {files}}}\n---\n")
    check_same_files(DataConfig(path=tmp_path))
