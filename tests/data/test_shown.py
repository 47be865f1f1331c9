"""A message that the chat template would leave out is refused."""

import pytest

from grpo.data.config import DataConfig
from grpo.data.prompts import make_tasks
from grpo.data.splits import open_tables
from grpo.runtime.errors import UserError
from tests.tiny import make_tokenizer


def rendered(template, role):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = template
    prompt = [{"role": role, "content": "be brief"}, {"role": "user", "content": "is ice cold"}]
    table = open_tables(DataConfig(), train=[{"prompt": prompt}])[0]
    return tokenizer.decode(make_tasks(table, DataConfig(), tokenizer, None)[0].prompt_ids)


@pytest.mark.parametrize("role", ["system", "developer", "human"])
def test_a_role_that_the_template_skips(role):
    with pytest.raises(UserError, match=f"row 1: .* leaves out the message whose role is '{role}'"):
        rendered("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}", role)


def test_a_template_that_reads_only_parts():
    with pytest.raises(UserError, match="leaves out"):
        rendered("q{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}", "user")


def test_a_template_may_change_the_text():
    template = "{% for m in messages %}{{ m.content | replace(' ', '-') }};{% endfor %}"
    assert rendered(template, "system") == "be-brief;is-ice-cold;"
