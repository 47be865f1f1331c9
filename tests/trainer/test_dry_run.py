import re
from itertools import count

import pytest
import yaml

from grpo.cli import main
from tests.runs import SMALL, rollouts
from tests.tiny import make_tokenizer


@pytest.fixture
def command(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "d.csv").write_text("prompt\n" + "".join(f"[b]Q{number}\n" for number in range(30)))
    settings = {"model": tiny_model, "output_dir": "run", "data": {"path": "d.csv"}, "rewards": "tests.runs:low_ids"}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(SMALL | settings))
    return lambda flags: main(["train", "--config", "c.yaml", *flags.split()])


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_it_shows_what_the_run_then_trains_on_and_leaves_nothing(command, tmp_path, capsys):
    before = contents(tmp_path)
    assert command("--dry_run --save_steps 1") == 0
    shown = capsys.readouterr().out
    assert contents(tmp_path) == before

    assert command("--save_steps 1") == 0
    assert "dry_run" not in (tmp_path / "run/config.yaml").read_text()
    group = rollouts(tmp_path / "run")[:4]
    assert f"\n<s>user:[b]Q{group[0]['prompt_id']}<end>assistant:[the response starts here]\n" in shown
    for row in group:
        figures = f"reward {row['reward']:.3g} (low_ids {row['reward']:.3g}), advantage {row['advantage']:.3g}"
        assert figures in shown and repr(make_tokenizer().decode(row["completion_ids"])) in shown
    saved = [*tmp_path.glob("run/checkpoints/*/*.safetensors"), *tmp_path.glob("run/final/*.safetensors")]
    estimate = float(re.search(r"Disk: (\S+) kB for final/ and 2 checkpoints", shown)[1])
    assert estimate == pytest.approx(sum(path.stat().st_size for path in saved) / 1e3, rel=0.1)  # headers

    before = contents(tmp_path)
    assert command("--dry_run") == 2  # as the run would be refused
    assert command("--dry_run --resume --max_steps 9") == 0
    assert "for 7 steps" in capsys.readouterr().out
    assert contents(tmp_path) == before


def test_the_time_counts_every_step_and_evaluation(command, monkeypatch, capsys):
    monkeypatch.setattr("grpo.trainer.dry_run.perf_counter", count(step=6).__next__)
    assert command("--dry_run --max_steps 25 --eval_steps 10 --data.eval_size 20") == 0
    # At steps 0, 10, 20 and 25. 8 of the 20 prompts took 6 s.
    assert "Time: 3.5 minutes for 25 steps of 6.0 s and 4 evaluations of 15.0 s" in capsys.readouterr().out


def test_a_reward_that_always_fails_fails_it(command, tmp_path, capsys):
    (tmp_path / "r.py").write_text("def broken(**_):\n    return 1 / 0\n")
    before = contents(tmp_path)
    assert command("--dry_run --rewards r.py:broken") == 1
    assert "ZeroDivisionError" in capsys.readouterr().err
    assert contents(tmp_path) == before
