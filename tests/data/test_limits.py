"""Input that would take gigabytes is refused by a process that has far less."""

import json
import subprocess
import sys

import pytest

from grpo.data.config import DataConfig
from grpo.data.prompts import make_tasks
from grpo.data.splits import open_tables
from grpo.runtime.errors import UserError
from tests.runs import ROOT
from tests.tiny import make_tokenizer

CAPPED = """
import resource, sys
from pathlib import Path
from grpo.data.json_files import read_json
from grpo.data.csv_files import read_csv
from grpo.runtime.config import read_yaml
from grpo.runtime.errors import UserError

resource.setrlimit(resource.RLIMIT_DATA, (2**28, 2**28))
for path in map(Path, sys.argv[1:]):
    try:
        list({".yaml": read_yaml, ".csv": lambda path: read_csv(path, ["prompt"])}.get(path.suffix, read_json)(path))
    except UserError as error:
        print(error)
"""


def refusals(folder, cases, size=None):
    """`size` lengthens each file with a hole, which takes no disk."""
    for name, (text, _) in cases.items():
        with (folder / name).open("w") as file:
            file.write(text)
            file.truncate(size)
    command = [sys.executable, "-c", CAPPED, *(folder / name for name in cases)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert not result.stderr
    for (name, (_, message)), line in zip(cases.items(), result.stdout.splitlines(), strict=True):
        assert name in line and message in line


def test_files_of_ten_gigabytes(tmp_path):
    cases = {
        "a.jsonl": ('{"prompt": "q"}\n{"prompt": "', "line 2: longer than the limit"),
        "a.json": ('[{"prompt": "q"},\n{"prompt": "' + "x" * 21_000_000, "line 2, row 2: longer than the limit"),
        "a.csv": ("prompt\nq\n", "line 3: longer than the limit"),
        "a.yaml": ("model: ", "longer than the 1,000,000 characters"),
    }
    refusals(tmp_path, cases, 10**10)


def test_small_files_that_stand_for_huge_values(tmp_path):
    def doubling(form):
        return "a0: &a0 {k: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {form % (n, n)}\n" for n in range(60))

    cases = {
        "lists.yaml": (doubling("[*a%d, *a%d]"), "100,000 values"),
        "merges.yaml": (doubling("{<<: [*a%d, *a%d]}"), "100,000 values"),
        "key.yaml": (doubling("[*a%d, *a%d]") + "? *a60\n: 1", "100,000 values"),
        "text.yaml": (f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 200}]", "1,000,000 characters"),
        "cycle.yaml": ("a: &a [*a]", "100 levels"),
        "deep.yaml": ("a:\n" + "- " * 5000, "100 levels"),
        "deep.jsonl": ('{"a": ' * 1_000_000, "100 levels"),
        "wide.csv": ("prompt," + ",".join(map(str, range(200_000))), "1,000 columns"),
    }
    refusals(tmp_path, cases)


def test_a_prompt_far_past_the_context_is_left_out_from_its_start_alone(monkeypatch, capsys):
    tokenizer, config, seen = make_tokenizer(), DataConfig(), []
    call = type(tokenizer).__call__
    monkeypatch.setattr(
        type(tokenizer), "__call__", lambda self, texts, **how: seen.extend(map(len, texts)) or call(self, texts, **how)
    )
    table = open_tables(config, train=[{"prompt": "x" * 2_000_000}, {"prompt": "q"}])[0]
    assert [task.prompt_id for task in make_tasks(table, config, tokenizer, 100)] == [1]
    assert max(seen) == 100_000 and "Left out 1 of 2" in capsys.readouterr().out


def test_a_row_that_the_template_refuses_is_named_by_its_line(tmp_path):
    rows = [{"prompt": [{"role": "user", "content": content}]} for content in ("a", "b", "c")]
    (tmp_path / "a.jsonl").write_text("\n\n".join(map(json.dumps, rows)))
    (tmp_path / "b.csv").write_text("prompt\nq")
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "{{ raise_exception('No.') if messages[0].content == 'c' else messages[0].content }}"
    mixture = [{"path": tmp_path / "b.csv"}, {"path": tmp_path / "a.jsonl"}]
    for config in (DataConfig(path=tmp_path / "a.jsonl"), DataConfig(mixture=mixture)):
        with pytest.raises(UserError, match=r"refuses .*a\.jsonl, line 5: "):
            make_tasks(open_tables(config)[0], config, tokenizer, 100)
