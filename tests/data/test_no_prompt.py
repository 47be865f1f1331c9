"""Files whose rows need no prompt, since an environment or an agent sets the task."""

import pytest

from grpo.data.config import DataConfig
from grpo.data.splits import open_tables
from grpo.runtime.errors import UserError

EMPTY = [{"role": "user", "content": ""}]


def rows_of(path, text, **settings):
    path.write_text(text)
    table, _ = open_tables(DataConfig(path=str(path), prompt_optional=True, **settings), wanted=["start"])
    return list(table.rows.values())


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("text", ["start,note\n1,a\n", "My tasks\n\nStart ;note\n1 ;a\n", "prompt,start,note\n ,1,a\n"])
def test_the_header_is_the_line_with_the_columns_that_are_asked_for(tmp_path, text, streaming, capsys):
    assert rows_of(tmp_path / "a.csv", text, streaming=streaming) == [{"prompt": EMPTY, "start": "1", "note": "a"}]
    assert " ".join(capsys.readouterr().out.split()).endswith("set data.prompt_column: note.")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("no_header.csv", "Go.,1\nGo on.,2\n"),
        ("other_separator.csv", "prompt:start\nGo.:1\n"),
        ("wrapped.json", '{"rows": [{"prompt": "Go.", "start": 1}]}'),
    ],
)
def test_a_misread_file_does_not_pass_for_rows_with_no_prompt(tmp_path, name, text):
    with pytest.raises(UserError, match=r"has no column 'prompt'\. Its columns are: .*If the rows need no prompt"):
        rows_of(tmp_path / name, text)
