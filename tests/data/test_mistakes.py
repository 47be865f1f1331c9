import pytest
import yaml

from grpo.data.config import DataConfig
from grpo.data.prompts import make_tasks
from grpo.data.splits import open_tables
from grpo.runtime.errors import UserError
from tests.tiny import make_tokenizer

TOKENIZER = make_tokenizer()


def seen(prompt, **settings):
    config = DataConfig(**settings)
    table = open_tables(config, train=[{"prompt": "q"}, {"prompt": prompt}])[0]
    return TOKENIZER.decode(make_tasks(table, config, TOKENIZER, None)[1].prompt_ids)


def test_a_string_does_not_go_through_the_template_twice_unasked():
    templated = seen("hi")
    with pytest.raises(UserError, match="row 2: the prompt has been through the chat template"):
        seen(templated)
    assert seen(templated, chat=False) == templated
    assert seen(templated, chat=True).count("assistant:") == 2
    assert "what is <end> for" in seen("what is <end> for")


@pytest.mark.parametrize("setting", ["system_prompt", "prompt_template", "prefill"])
def test_latex_that_yaml_took_for_an_escape_is_refused(setting):
    with pytest.raises(UserError, match=rf"data\.{setting} .* what \\b becomes"):
        seen("hi", **yaml.safe_load(setting + r': "{prompt} \boxed{}"'))
    assert r"\boxed{}" in seen("hi", **yaml.safe_load(setting + r": '{prompt} \boxed{}'"))
