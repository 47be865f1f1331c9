import io
import json
import math

import pytest
import torch

from grpo.runtime.checkpoint import Checkpoints
from grpo.runtime.console import say
from grpo.runtime.errors import UserError
from grpo.runtime.run_folder import RunFolder


def test_a_failed_save_leaves_the_older_checkpoint_and_no_newer(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    checkpoints.save(9, {"w": torch.ones(2)})
    with pytest.raises(TypeError):
        checkpoints.save(10, {"w": torch.zeros(2), "not json": object()}, keep=1)
    assert [path.name for path in tmp_path.iterdir()] == ["step-9"]
    (tmp_path / ".step-11.partial").mkdir()  # as a kill leaves it
    assert checkpoints.steps() == [9]
    checkpoints.save(10, {"w": torch.zeros(2)}, keep=1)
    assert [path.name for path in tmp_path.iterdir()] == ["step-10"]
    assert checkpoints.load(10)["w"].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tensors.safetensors", "cut", "is damaged"),
        ("state.json", "{", "is damaged"),
        ("state.json", json.dumps({"format_version": 99}), "Upgrade grpo"),
    ],
)
def test_a_checkpoint_that_cannot_be_read_says_why(tmp_path, name, content, message):
    Checkpoints(tmp_path).save(1, {"w": torch.ones(2)})
    (tmp_path / "step-1/checksums.json").unlink()  # as the first releases wrote it
    (tmp_path / "step-1" / name).write_text(content)
    with pytest.raises(UserError, match=message):
        Checkpoints(tmp_path).load(1)


def test_rewinding_drops_later_steps_and_a_torn_line(tmp_path):
    folder = RunFolder(tmp_path)
    for step in (1, 2, 3):
        folder.append_metrics({"step": step, "loss": math.nan})
        folder.write_rollouts(step, [{"step": step}])
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    folder.rewind(2)
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 1, "loss": null}\n{"step": 2, "loss": null}\n'
    assert len(list((tmp_path / "rollouts").iterdir())) == 2


@pytest.mark.parametrize("resume", [False, True])
def test_other_peoples_files_and_a_finished_model_are_safe(tmp_path, resume):
    folder = RunFolder(tmp_path)
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(UserError, match=r"holds config\.yaml"):
        folder.check(resume)
    with pytest.raises(UserError, match="not a folder"):
        RunFolder(tmp_path / "config.yaml/run").check(resume)
    folder.describe({}, {})
    folder.final.mkdir()
    with pytest.raises(UserError, match="finished run"):
        folder.check(resume)


def test_printed_text_stays_text(capsys):
    say("[/bold] \x1b[2J :smile:")
    assert capsys.readouterr().out == "[/bold] \\x1b[2J :smile:\n"


def test_text_that_the_terminal_cannot_encode_does_not_end_a_run(monkeypatch):
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    say("caf\u00e9")
    assert terminal.buffer.getvalue() == b"caf\\xe9\n"
