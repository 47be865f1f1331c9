import pytest

from grpo.data.config import DataConfig
from grpo.data.splits import open_tables
from grpo.runtime.errors import UserError

ROW = {"Question": "{a} + 1?", "a": "007", "answer": "8", "two words": 1.0, "numbers": [1, 2], "none": None}


def filled(template):
    return open_tables(DataConfig(prompt_template=template), train=[ROW])[0].rows[0]


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("{question} {a} {two words} {numbers}", "{a} + 1? 007 1.0 [1, 2]"),
        (r"{a} \boxed{} \boxed{{}} \text{\boxed{}}", r"007 \boxed{} \boxed{} \text{\boxed{}}"),
        (r"{a} \boxed{answer} \frac{1}{2}", r"007 \boxed{answer} \frac{1}{2}"),
        (r"x^{{n}} \sqrt{{{a}}} \n{a}", r"x^{n} \sqrt{007} \n007"),
        ('{"x": {"y": {a}}} { }', '{"x": {"y": 007}} { }'),
    ],
)
def test_columns_are_filled_in_and_other_braces_stay(template, prompt):
    assert filled(template) == ROW | {"prompt": prompt}


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{qestion}", r"no column 'qestion'. Its columns are: Question, a, .* write \{\{qestion\}\}"),
        ("{none}", "row 1: data.prompt_template needs 'none'"),
        (r"\boxed{}", "names no column"),
    ],
)
def test_a_bad_template_names_its_fault(template, message):
    with pytest.raises(UserError, match=message):
        filled(template)


def test_a_tables_header_is_found_by_the_templates_columns(tmp_path):
    (path := tmp_path / "a.csv").write_text("My sums\nx;y\n01;2\n")
    assert open_tables(DataConfig(path=path, prompt_template="{x}+{y}"))[0].rows[0]["prompt"] == "01+2"
    with pytest.raises(UserError, match=r"data\.prompt_template: .* no column 'z'"):
        open_tables(DataConfig(path=path, prompt_template="{z}"))
