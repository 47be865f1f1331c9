import re
import subprocess
import sys

import pytest
from pydantic import ValidationError

from grpo import GRPOConfig
from grpo.cli import eval_reward, main, reference, sac
from grpo.cli.train import read_config
from tests.runs import ROOT


def test_with_no_model_data_or_config_it_is_the_quickstart():
    config = read_config(["--max_steps", "3", "--rollout.group_size=2"])
    assert (config.data.path, config.optim.learning_rate, config.rollout.max_completion_length) == (
        "builtin:sums",
        1e-5,
        16,
    )
    assert (config.max_steps, config.rollout.group_size) == (3, 2)
    for flags in (["--model", "m"], ["--data.path", "d.csv"]):
        assert read_config(flags).rollout.max_completion_length == 512


def test_flags_win_over_a_file_as_people_type_it(tmp_path):
    text = "\ufeffPrecision: BF16\r\nRollout: {group-size: 4, top_k: 5}\nlora:\n"
    text += "optim:\n  learning_rate: 1e-5\nrewards: a:b\n"
    (tmp_path / "c.yaml").write_text(text)
    config = read_config(["--config", str(tmp_path / "c.yaml"), "--rollout.group_size", "6", "--resume"])
    assert (config.precision, config.optim.learning_rate, config.rewards[0].function) == ("bf16", 1e-5, "a:b")
    assert (config.rollout.group_size, config.rollout.top_k, config.resume) == (6, 5, True)


@pytest.mark.parametrize(
    ("flag", "values", "expected"),
    [
        ("resume", ["false"], False),
        ("data.chat_template_kwargs", ['{"a": 1e-3}'], {"a": 0.001}),
        ("data.chat", ["false"], False),
        ("data.chat", ["auto"], "auto"),
        ("data.system_prompt", ['Say "hi", [twice] {x}'], 'Say "hi", [twice] {x}'),
        ("data.system_prompt", ['{"a": 1}'], '{"a": 1}'),
        ("data.subset", ["007"], "007"),
        ("data.eval_size", ["null"], None),
        ("data.few_shot", ['[{"prompt": "q", "completion": "a"}]'], [{"prompt": "q", "completion": "a"}]),
        ("output_dir", ["2024"], "2024"),
        ("report_to", ["wandb", "tensorboard"], ["wandb", "tensorboard"]),
        ("report_to", ["[wandb,tensorboard]"], ["wandb", "tensorboard"]),
        ("report_to", ["none"], []),
        ("report_to", ["[]"], []),
        ("loss.scale_rewards", ["none"], "none"),
        ("optim.tokens_per_micro_batch", ["512"], 512),
        ("rollout.stop_strings", ["</answer>", "a, b", "42", " Q:"], ["</answer>", "a, b", "42", " Q:"]),
        ("rollout.stop_strings", ['["\\n\\n", ","]'], ["\n\n", ","]),
        ("rollout.stop_strings", ["[/INST]", "{"], ["[/INST]", "{"]),
        ("rollout.stop_token_ids", ["[1, 2]"], [1, 2]),
        ("reward_weights", ["1", "-0.5"], [1, -0.5]),
    ],
)
def test_flag_values(flag, values, expected):
    found = read_config([part for value in values for part in (f"--{flag}", value)]).model_dump()
    for key in flag.split("."):
        found = found[key]
    assert found == expected


def test_an_option_in_exponent_form_is_a_number(tmp_path):
    (tmp_path / "c.yaml").write_text("rewards: [{function: a:b, options: {tolerance: 1e-3}}]")
    assert read_config(["--config", str(tmp_path / "c.yaml")]).rewards[0].options == {"tolerance": 0.001}


def test_flags_are_spelt_as_freely_as_keys():
    config = read_config(["--max-steps", "3", "--Rollout.Group-Size=2", "--data.system-prompt=--Max-Steps"])
    assert (config.max_steps, config.rollout.group_size, config.data.system_prompt) == (3, 2, "--Max-Steps")


def test_aliases_merges_and_leading_zeros(tmp_path):
    text = "max_steps: 0100\nrewards:\n- &a {function: a:b, weight: 2}\n- &b {<<: *a, weight: 3}\n- {<<: *b, name: c}"
    (tmp_path / "c.yaml").write_text(text)
    config = read_config(["--config", str(tmp_path / "c.yaml")])
    assert (config.max_steps, [one.weight for one in config.rewards]) == (100, [2, 3, 3])


def test_the_class_suggests_names_as_the_command_does():
    with pytest.raises(ValidationError, match=r"(?s)Did you mean loss\.beta\?.*is rollout\.group_size here"):
        GRPOConfig(loss={"betta": 1}, num_generations=4)


def test_of_many_mistakes_twenty_are_shown(tmp_path, capsys):
    (tmp_path / "c.yaml").write_text("".join(f"key{number}: 1\n" for number in range(50)))
    assert main(["train", "--config", str(tmp_path / "c.yaml")]) == 2
    assert capsys.readouterr().err.splitlines()[20:] == ["and 30 more"]


def test_numbers_and_switches_in_quotes_in_a_file_of_trls(tmp_path):
    text = 'use_peft: "False"\nbf16: "false"\nnum_generations: "4"\nmax_steps: "7"\nrun_name: "1.0"\n'
    (tmp_path / "c.yaml").write_text(text)
    config = GRPOConfig.from_trl(tmp_path / "c.yaml")
    assert (config.lora.rank, config.precision, config.rollout.group_size) == (0, "fp32", 4)
    assert (config.max_steps, config.run_name) == (7, "1.0")


def test_the_manual_has_every_setting():
    page = (ROOT / "docs/settings.md").read_text()
    assert page == reference.as_markdown() + "\n", "python -m grpo.cli.reference > docs/settings.md"
    assert "| `top_p` | number > 0, ≤ 1 | `1.0` | Samples from the likeliest" in page
    assert re.findall(r"^## grpo (.*)", page, re.MULTILINE) == [
        "train",
        "sft",
        "train-reward",
        "eval",
        "eval-reward",
        "export",
        "sac",
    ]


def test_rewards_as_flags():
    config = read_config(["--rewards", "a.py:f", "--rewards", '{"function": "b:g", "weight": 2}'])
    assert [(reward.function, reward.weight) for reward in config.rewards] == [("a.py:f", 1), ("b:g", 2)]


def test_a_flag_in_steps_wins_over_a_file_in_epochs(tmp_path):
    (tmp_path / "c.yaml").write_text("num_train_epochs: 1\nsave_strategy: epoch\noptim: {warmup_ratio: 0.1}\n")
    config = read_config(["--config", str(tmp_path / "c.yaml"), "--max_steps", "3", "--optim.warmup_steps", "1"])
    assert (config.num_train_epochs, config.optim.warmup_ratio, config.save_strategy) == (None, None, "epoch")


@pytest.mark.parametrize("recipe", sorted((ROOT / "recipes").glob("*.yaml")), ids=lambda path: path.name)
def test_recipes_are_valid(recipe):
    read = {"eval_reward": eval_reward.read_config, "pendulum_physics": sac.read_config}.get(recipe.stem, read_config)
    assert read(["--config", str(recipe)]).output_dir.startswith("runs/")


@pytest.mark.parametrize(
    ("flags", "text", "message"),
    [
        ("--rollout.groupsize 4", "", "Did you mean rollout.group_size?"),
        ("--learning_rate 1", "", "Did you mean optim.learning_rate?"),
        ("--dryrun", "", "Did you mean dry_run?"),
        ("--num_generations 4", "", "TRL's num_generations is rollout.group_size here"),
        ("", "rollout: {num_generation: 4}", "TRL's num_generations is rollout.group_size here"),
        ("", "gradient_accumulation_steps: 4", "goes into `rollout.prompts_per_step`"),
        ("", "logging_steps: 4", "is not needed: every step is logged"),
        ("--min_p 0.1", "", "TRL's min_p is not supported"),
        ("--lora 16", "", "--lora: this is a section, whose settings are: rank, alpha"),
        ("", "optim: adamw_torch", "this is a section, whose settings are: optimizer, learning_rate"),
        ("", "loss.beta: 1", "write it inside loss"),
        ("", "1: 2", "1: no such setting"),
        ("", "data:\n\tpath: a", "Replace tabs and no-break spaces"),
        ("", "resume: !!bool maybe", "cannot be read as YAML"),
        ("--rewards {function:", "", "--rewards, line 1"),
        ("--rollout.group_size 1000000", "", "over 1,000,000 responses"),
        ("--rollout.stop_token_ids 260", "", "no token 260. Its last is 259"),
        ("--max_steps", "", "expected one argument"),
        ("--max_steps many", "", "max_steps = 'many'"),
        ("--rollout.group_size 1", "", "rollout.group_size = '1'"),
        ("--optim.learning_rate nan", "", "finite number"),
        ("--optim.tokens_per_micro_batch 0", "", "'auto'; or: Input should be greater than 0"),
        ("--optim.num_mini_batches 5", "", "more than rollout.prompts_per_step"),
        ("--loss.epsilon 1e300", "", "loss.epsilon = '1e300'"),
        ("--lora.rank 99999999999", "", "lora.rank = '99999999999'"),
        ("--loss.type ppo", "", "'dr_grpo'"),
        ("--config missing.yaml", "", "Cannot read missing.yaml"),
        ("", "loss: {betta: 1}", "loss.betta: no such setting. Did you mean loss.beta?"),
        ("", "seed: 1\nseed: 2", "line 2: seed is set twice"),
        ("", "seed: 1\n  x: 2", "line 2"),
        ("", "- a", "must hold settings"),
        ("", "a: &a [*a, *a]", "more than the 100,000 values"),
        ("--data.path gone.jsonl", "", "no file gone.jsonl"),
        ("--data.prompt_column question", "", "Its columns are: prompt, answer"),
        ("--data.eval_path no_answers.csv", "", "needs 'answer', which no_answers.csv does not have"),
        ("--data.eval_split test", "", "needs a Hub data set"),
        ("--rewards math_answer", "", "module:function"),
        ("--rewards grpo.rewards:maths_answer", "", "It has: episode_return, "),
        ("--rewards grpo.rewards:math_anser", "", ", math_answer, "),
        ("--rewards gone.py:f", "", "no file gone.py"),
        ("--rewards broken.py:f", "", "broken.py, line 2. ModuleNotFoundError"),
        ("", "rewards: [{function: grpo.rewards:length_penalty, options: {max: 3}}]", "no option 'max'"),
        ("", "rewards: [{function: grpo.rewards:format_check, options: {pattern: (}}]", "cannot use its options"),
        ("", "data: {few_shot: [{prompt: q, completion: 007}]}", 'put it in "quotes"'),
        ("", "data: {few_shot: [{prompt: Why?, completion: a}]}", 'with ? or brackets in "quotes"'),
        ("", "rewards: []", "no reward"),
        ("--reward_weights [1,2]", "", "2 weights for 1 rewards"),
        ("--rollout.max_completion_length 1024", "", "context of 1024"),
        ("--data.max_prompt_length 2", "", "All 1 prompts"),
        ("--model ./gone", "", "no folder ./gone"),
        ("--model .", "", "Cannot load the model"),
    ],
)
def test_a_mistake_gets_one_message_before_the_model_loads(
    flags, text, message, tiny_model, tmp_path, monkeypatch, capsys, no_weights
):
    monkeypatch.chdir(tmp_path)
    files = {"c.yaml": text, "d.csv": "prompt,answer\nq,1", "no_answers.csv": "prompt\nq", "broken.py": "\nimport gone"}
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert main(["train", "--config", "c.yaml", "--model", tiny_model, "--data.path", "d.csv", *flags.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"]])
def test_help_imports_nothing_heavy(arguments):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "grpo", *arguments], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout[:11]) == (0, "usage: grpo")
    assert not any(f" {name}\n" in result.stderr for name in ("torch", "transformers", "datasets", "sympy"))
