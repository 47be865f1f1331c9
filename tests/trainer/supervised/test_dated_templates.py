"""A chat template that writes today's date, as those of Llama 3.2, SmolLM3 and gpt-oss do."""

from datetime import datetime
from types import SimpleNamespace

import pytest

from grpo.cli import main
from tests import tiny
from tests.reward_models import PAIRS, chat, save_language_model, write_rows

ROWS = {"train-reward": PAIRS, "sft": [{"messages": chat(row["prompt"], row["chosen"])} for row in PAIRS]}
CHANGES = {"train-reward": {"rejected": "Other"}, "sft": {"messages": chat(PAIRS[0]["prompt"], "Other")}}


@pytest.mark.parametrize("command", ROWS)
def test_a_run_resumes_on_another_day_unless_a_response_changed(tmp_path, monkeypatch, capsys, command):
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = "{{ strftime_now('%d %b %Y') }}" + tokenizer.chat_template
    model = save_language_model(tmp_path / "base", tokenizer=tokenizer)

    def run(day, rows):
        today = SimpleNamespace(now=lambda: datetime(2027, 1, day))
        monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", today)
        path = write_rows(tmp_path / "rows.jsonl", rows)
        flags = f"--model {model} --data.path {path} --output_dir {tmp_path}/run --resume true --max_steps {day}"
        return main([command, *flags.split(), "--precision", "fp32"])

    first, *others = ROWS[command]
    assert run(1, [first, *others]) == 0
    assert run(2, [first, *others]) == 0
    assert run(3, [first | CHANGES[command], *others]) == 2
    assert "other training data" in capsys.readouterr().err
