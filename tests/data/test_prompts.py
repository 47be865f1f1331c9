import pytest

from grpo.data.config import DataConfig
from grpo.data.prompts import make_tasks, prompt_limit
from grpo.data.splits import open_tables
from grpo.runtime.errors import UserError
from tests.tiny import make_tokenizer

LEAD = {"system_prompt": "S", "few_shot": [{"prompt": "q", "completion": "a"}]}
OWN_SYSTEM = [{"role": "system", "content": "own"}, {"role": "user", "content": "hi"}]
BEGUN = [{"role": "user", "content": "hi"}, {"role": "Assistant", "content": "Well, "}]


def tasks_of(prompts, template=True, limit=None, **settings):
    config = DataConfig(**settings)
    table, _ = open_tables(config, train=[{"prompt": prompt, "answer": "007"} for prompt in prompts])
    return make_tasks(table, config, make_tokenizer(template), limit)


@pytest.mark.parametrize(
    ("prompt", "settings", "seen"),
    [
        ("hi", {}, "<s>user:hi<end>assistant:"),
        ([{"role": " User", "content": "hi"}], {}, "<s>user:hi<end>assistant:"),
        ("hi", {"chat": False}, "<s>hi"),
        ("<s>hi", {"chat": False}, "<s>hi"),
        ("hi", {"template": False}, "<s>hi"),
        ("hi", LEAD, "<s>system:S<end>user:q<end>assistant:a<end>user:hi<end>assistant:"),
        ("hi", {**LEAD, "chat": False}, "<s>S\n\nq\na\n\nhi"),
        (OWN_SYSTEM, LEAD, "<s>system:own<end>user:q<end>assistant:a<end>user:hi<end>assistant:"),
        (BEGUN, {}, "<s>user:hi<end>assistant:Well, "),
        (BEGUN, {"prefill": "So"}, "<s>user:hi<end>assistant:Well, "),
        ("hi", {"prefill": "So\n"}, "<s>user:hi<end>assistant:So\n"),
        ("hi", {"prefill": "\nSo", "template": False}, "<s>hi\nSo"),
    ],
)
def test_what_the_model_sees(prompt, settings, seen):
    (task,) = tasks_of([prompt], **settings)
    assert make_tokenizer().decode(task.prompt_ids) == seen
    assert isinstance(task.prompt, str) == ("user:" not in seen)
    assert task.columns == {"answer": "007"}


def test_long_prompts_are_counted_and_left_out(capsys):
    tasks = tasks_of(["1234", "12345", "123"], chat=False, limit=5)
    assert [(task.prompt_id, len(task.prompt_ids)) for task in tasks] == [(0, 5), (2, 4)]
    assert "Left out 1 of 3" in capsys.readouterr().out
    with pytest.raises(UserError, match="All 1 prompts"):
        tasks_of(["12345"], limit=5)


def test_the_limit_is_the_context_less_the_completion():
    assert prompt_limit(DataConfig(), 1024, 24) == 1000
    assert prompt_limit(DataConfig(max_prompt_length=10), 1024, 24) == 10
    for config, completion in ((DataConfig(), 1024), (DataConfig(max_prompt_length=1001), 24)):
        with pytest.raises(UserError, match="context of 1024"):
            prompt_limit(config, 1024, completion)


def test_chat_needs_a_template():
    with pytest.raises(UserError, match=r"no chat template\. Give it one in data\.chat_template"):
        tasks_of([OWN_SYSTEM], template=False)
