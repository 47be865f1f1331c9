"""Templates of the user's own and prefilled turns, through whole runs."""

import pytest
from transformers import AutoTokenizer

from grpo.runtime.errors import UserError
from tests.evaluation.commands import results, write_rows
from tests.runs import ROWS, low_ids, make_trainer, read_lines, rollouts, train
from tests.tiny import make_model, make_tokenizer

OWN = (
    "{% for turn in messages %}[{{ turn.role }}]{{ turn.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% if enable_thinking is false %}(quick){% endif %}{% endif %}"
)
QUICK = {"chat_template": OWN, "chat_template_kwargs": {"enable_thinking": False}}
ECHO = {"env": "tests.envs.toys:Echo", "max_turn_length": 3, "pool_size": 8}
decode = make_tokenizer().decode


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    make_model().save_pretrained(folder)
    make_tokenizer(chat=False).save_pretrained(folder)
    return str(folder)


def test_a_base_model_trains_on_strings(base_model, tmp_path):
    train(base_model, tmp_path, rows=ROWS[:1], max_steps=1)
    assert {decode(row["prompt_ids"]) for row in rollouts(tmp_path)} == {"<s>Question 0"}


def test_a_template_and_a_prefill_reach_training_the_saved_tokenizer_and_evaluation(base_model, tmp_path):
    (file := tmp_path / "own.jinja").write_text(OWN)
    path, run, calls = write_rows(tmp_path / "rows.jsonl", [{"q": "hi"}]), tmp_path / "run", []

    def noted(prompts, completions, completion_ids, q, **_):
        calls.append((prompts[0], completions[0], completion_ids[0], q[0]))
        return low_ids(completion_ids)

    data = {**QUICK, "chat_template": str(file), "path": path, "prompt_template": "Say {q}", "prefill": "So"}
    train(base_model, run, noted, None, max_steps=1, data=data)
    assert {decode(row["prompt_ids"]) for row in rollouts(run)} == {"[user]Say hi<end>[assistant](quick)So"}
    prompt, completion, ids, column = calls[0]
    assert (prompt, column) == ("Say hiSo", "hi")
    assert completion == decode(ids, skip_special_tokens=True)
    assert AutoTokenizer.from_pretrained(run / "final").chat_template == OWN

    length, rollout = ["grpo.rewards:length"], {"max_completion_length": 4, "group_size": 1}
    results("eval", tmp_path / "eval", model=base_model, rewards=length, data=data, rollout=rollout)
    messages = [{"role": "user", "content": "Say hi"}, {"role": "assistant", "content": "So"}]
    assert read_lines(tmp_path / "eval/responses.jsonl")[0]["prompt"] == messages
    results("eval-reward", tmp_path / "ranks", rollouts=str(run), rewards=length, trusted=length)


def test_the_templates_variables_apply_to_every_turn_of_an_episode(base_model, tmp_path):
    rollout = {"max_completion_length": 120}
    train(base_model, tmp_path, max_steps=1, data=QUICK, episodes=ECHO, rollout=rollout)
    texts = [decode(row["prompt_ids"] + row["completion_ids"]) for row in rollouts(tmp_path)]
    assert all(text.count("[assistant](quick)") == text.count("[assistant]") for text in texts)
    assert max(text.count("[assistant]") for text in texts) > 1


def test_a_variable_that_the_template_lacks_is_pointed_out(tiny_model, tmp_path, capsys):
    make_trainer(tiny_model, tmp_path, data={**QUICK, "chat_template_kwargs": {"enable_thinkin_": False}})
    assert "mentions 'enable_thinkin_'" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": {"chat": True}}, "Give it one in data.chat_template"),
        ({"episodes": ECHO}, "Give it one in data.chat_template"),
        ({"data": {"chat_template": "gone.jinja"}}, "neither a Jinja template nor a file"),
        ({"data": {"chat_template": "word " * 100}}, "neither a Jinja template nor a file"),
        ({"data": {"chat_template": "{% for %}"}}, "The chat template refuses"),
        ({"data": {**QUICK, "prefill": "So"}, "episodes": ECHO}, "cannot start from a prefilled turn"),
    ],
)
def test_a_mistake_is_named_before_the_weights_load(base_model, tmp_path, no_weights, settings, message):
    with pytest.raises(UserError, match=message):
        make_trainer(base_model, tmp_path, **settings)
