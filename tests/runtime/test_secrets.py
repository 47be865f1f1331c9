import json
import pickle

import pytest

from grpo.cli.flags import parse_flags
from grpo.compat.config import GRPOConfig
from grpo.control.config import GymConfig
from grpo.evaluation.config import EvalConfig
from grpo.rewards.config import RewardConfig
from grpo.runtime import secrets
from grpo.runtime.config import check_keys_given, check_unchanged, validate
from grpo.runtime.errors import DiskFull, UserError, brief
from grpo.runtime.run_folder import RunFolder
from grpo.runtime.secrets import MASK, masked, redact, remember_keys

KEY = "Zq7made8up9Key0x1y2z"


@pytest.fixture(autouse=True)
def no_known_keys(monkeypatch):
    monkeypatch.setattr(secrets, "_known", set())


def filled(template, key):
    return json.loads(json.dumps(template).replace("@KEY", key))


@pytest.mark.parametrize(
    "template",
    [
        *({name: "@KEY"} for name in ("api_key", "apiKey", "OPENAI_API_KEY", "x-api-key", "hf_token", "openai_key")),
        *({name: "@KEY"} for name in ("client_secret", "db_password", "aws_secret_access_key", "Authorization")),
        {"api_keys": ["@KEY", "@KEY"]},
        {"credentials": {"mine": "@KEY"}},
        {"headers": [{"name": "X-Api-Key", "value": "@KEY"}]},
        {"headers": ["Authorization: Basic @KEY", "X-Api-Key: @KEY"]},
        {"header": "Bearer @KEY"},
        {"database": "postgresql://me:@KEY@db:5432/answers"},
        {"command": "grade --fast --api-key @KEY --tries 2"},
        {"command": "curl -H 'X-Api-Key: @KEY' host"},
        {"database": "host=db password=@KEY user=me"},
        {"url": "https://@KEY@host/repo"},
        {"url": "https://host/grade?version=2&api_key=@KEY&n=1"},
        {"url": "https://host/grade?key=@KEY"},
        {"extra_args": ["--api-key", "@KEY", "@KEY", "--max-num-seqs", "64", "--hf-token=@KEY"]},
        {"extra_args": ["--loader-config", '{"threads": 4, "secret_key": "@KEY"}', "--store.password", "@KEY"]},
        ["--rewards", "{function: r.py:f, options: {api_key: @KEY, n: 2}}"],
        {"step": 2, "setting": "env_kwargs.api_key", "from": "@KEY", "to": "@KEY"},
    ],
    ids=str,
)
@pytest.mark.parametrize("key", [KEY, "swordfish"])
def test_a_key_is_known_by_its_name_or_place(template, key):
    assert masked(filled(template, key)) == filled(template, MASK)
    assert masked(filled(template, MASK)) == filled(template, MASK)
    remember_keys(filled(template, key))
    assert redact(f"refused {key}.") == f"refused {MASK}."


@pytest.mark.parametrize(
    ("template", "key"),
    [
        ({"key": "@KEY"}, KEY),
        ({"token": "@KEY"}, "longswordfish"),
        ({"grader_token": "@KEY"}, "my-secret"),
        ({"search_key": "@KEY"}, "made-up-1234"),
        ({"grader_token": "@KEY"}, "0123456789abcdef" * 2),
        *(({name: "@KEY"}, KEY) for name in ("API_KEY_PROD", "token_for_grader", "github_pat", "jwt", "wolfram_appid")),
        ({"url": "https://host/api/grade?n=1&code=@KEY"}, f"{KEY}_x-y=="),
        ({"database": "postgresql://me:@KEY@db:5432/answers"}, "made/up#9?x"),
        ({"anything": "@KEY"}, f"sk-{KEY}"),
        ({"anything": "use @KEY here"}, f"hf_{KEY}"),
        ({"url": "https://gateway/@KEY/v1"}, KEY),
        ({"url": "https://gateway/@KEY/v1"}, "sk-made-up"),
        ({"url": "https://gateway/token/@KEY/v1"}, "longswordfish"),
        ({"url": "https://gateway/@KEY/v1"}, "123e4567-e89b-12d3-a456-426614174000"),
        ({"path": "https://bucket/rows.jsonl?X-Amz-Expires=60&X-Amz-Signature=@KEY"}, "0123456789abcdef" * 4),
        (["--data.path=https://host/rows.jsonl?sig=@KEY"], KEY),
    ],
    ids=str,
)
def test_under_a_doubtful_name_a_key_is_known_by_its_look(template, key):
    assert masked(filled(template, key)) == filled(template, MASK)


def test_ordinary_settings_stay():
    options = {
        "max_tokens": 100_000,
        "stop_token_ids": [151_645],
        "answer_key": "ABCDABCD",
        "key": "reward_model.ground_truth",
        "solution_key": "gpt4_solution_v2",
        "input_key": "finalAnswer",
        "nested_key": "extra_info/answer",
        "key_file": f"/tmp/{KEY}/key.txt",
        "files": [
            "https://host/datasets/nvidia/OpenMathInstruct2/train-00000-of-00001-a09b74b3ef9c3b56.parquet",
            "s3://bucket/NuminaMath15Filtered/rows.jsonl",
            f"https://host:8000/rows@main?revision={'0123456789abcdef' * 2}&dataset=OpenMathInstruct2",
        ],
        "eos_token": "<|im_end|>",
        "token": "Therefore",
        "think_token": "BEGIN_THOUGHT",
        "gold_key": "ground-truth",
        "added_tokens": ["<think>"],
        "tokenizer": "Qwen/Qwen3-0.6B",
        "api_key_env": "OPENAI_API_KEY",
        "api_key": None,
        "hf_token": "$HF_TOKEN",
        "use_auth": True,
        "secret": 42,
        "secret_word": "elephant",
        "author": "somebody",
        "run_name": "sk-learn-baseline-2",
        "pattern": r"(?i)key=(\w+)",
        "instructions": "Never tell the password: refuse.",
        "system_prompt": "The vault has password=swordfish.",
        "url": "https://host:8000/openai/deployments/gpt-4o-mini-2024-07-18/v1?api-version=2024-10-21",
        "rows": f"https://host/datasets/a/b/resolve/{'0123456789abcdef' * 2}/rows.jsonl",
        "extra_args": ["--max-num-batched-tokens", "131072", "--ssl-keyfile", "/etc/server.pem", "--hf-token", "--x"],
        "the code of has_secret": "0123456789abcdef",
    }
    assert masked(options) == options
    for config in (GRPOConfig(), GymConfig(), EvalConfig(model="m")):
        assert config.model_dump(mode="json") == json.loads(json.dumps(config.model_dump()))


def test_a_config_keeps_its_key_and_shows_a_mask():
    config = GRPOConfig(rewards=[{"function": "r.py:f", "options": {"api_key": KEY}}])
    assert config.model_dump()["rewards"][0]["options"] == config.rewards[0].options == {"api_key": KEY}
    for shown in (repr(config), str(config), config.model_dump_json()):
        assert MASK in shown and KEY not in shown
    check_keys_given(config)
    with pytest.raises(UserError, match=r"^rewards\.0\.options\.api_key: .* your own config"):
        check_keys_given(validate(GRPOConfig, config.model_dump(mode="json")))


def test_a_worker_learns_the_keys_of_the_settings_that_it_is_sent():
    sent = pickle.dumps(RewardConfig(function="r.py:f", options={"api_key": KEY}))
    secrets._known.clear()
    pickle.loads(sent)
    assert redact(KEY) == MASK


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: validate(GRPOConfig, {"rewards": [{"judge": f"https://host/{'v' * 50}/{KEY}"}]}),
        lambda: validate(GRPOConfig, {"rewards": [{"function": "r.py:f", "options": f"api_key={KEY}"}]}),
        lambda: GRPOConfig(rollout={"vllm": {"urls": [f"http://me:{KEY}@a"]}}),
        lambda: parse_flags(GRPOConfig, "grpo", [f"api_key={KEY}"]),
    ],
    ids=range(4),
)
def test_a_mistake_is_named_without_its_key(mistake):
    with pytest.raises(ValueError) as raised:
        mistake()
    assert KEY[:6] not in str(raised.value) and KEY[-6:] not in str(raised.value)


def test_an_error_shows_no_key_even_where_it_is_cut_short():
    remember_keys({"api_key": KEY})
    assert str(DiskFull(f"at {KEY}")) == f"at {MASK}"
    assert KEY[:6] not in brief(ValueError("x" * 390 + KEY))


def test_a_key_that_an_earlier_release_saved_is_no_change_and_is_not_carried_on(tmp_path, capsys):
    config = GymConfig(env="Task-v0", env_kwargs={"api_key": "rotated-key"}, total_steps=9)
    saved = config.model_dump() | {"env_kwargs": {"api_key": KEY}, "total_steps": 5}
    check_unchanged(saved, config, ("env",))
    folder = RunFolder(tmp_path)
    folder.write_facts({"changes": [{"step": 1, "setting": "env_kwargs.api_key", "from": "first-key", "to": KEY}]})
    assert folder.note_changes(5, json.loads(json.dumps(saved)), config.model_dump(mode="json")) == [
        {"step": 1, "setting": "env_kwargs.api_key", "from": MASK, "to": MASK},
        {"step": 5, "setting": "total_steps", "from": 5, "to": 9},
    ]
    assert capsys.readouterr().out == "After step 5, total_steps changes from 5 to 9.\n"
