import dataclasses

import pytest
import transformers
import trl

from grpo import GRPOConfig
from grpo.compat import table
from grpo.runtime.config import flatten
from grpo.runtime.errors import UserError
from tests.runs import ROOT

from_trl = GRPOConfig.from_trl


def test_every_setting_of_trls_has_one_place_in_the_table_with_its_own_default():
    places = [*table.RENAMED, *(name for names in table.COMBINED.values() for name in names), *table.LACKING]
    places += " ".join(table.NOTED.values()).split()
    assert len(places) == len(set(places))
    for field in (
        one for kind in (trl.GRPOConfig, trl.ModelConfig, trl.ScriptArguments) for one in dataclasses.fields(kind)
    ):
        assert field.name in places
        assert field.name in table.REASONS or (table.DEFAULTS | table.LACKING)[field.name] == field.default, field.name


def test_the_manual_has_the_table():
    assert table.as_markdown() in (ROOT / "docs/trl.md").read_text(), "python -m grpo.compat.table prints it"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"seed": 42, "num_train_epochs": 3, "optim.lr_scheduler_type": "linear", "data.chat": False}),
        ({"use_peft": True, "lora_r": 4, "lora_target_modules": "q_proj"}, {"lora.target_modules": ["q_proj"]}),
        ({"use_peft": True, "load_in_4bit": True}, {"lora.rank": 16, "lora.alpha": 32, "loading.quantization": "nf4"}),
        ({"optim": transformers.training_args.OptimizerNames.PAGED_ADAMW_8BIT}, {"optim.optimizer": "adamw_8bit"}),
        ({"fp16": True}, {"precision": "fp16"}),
        ({"warmup_steps": 0.1}, {"optim.warmup_ratio": 0.1, "optim.warmup_steps": 0}),
        ({"warmup_steps": 9, "lr_scheduler_type": "constant"}, {"optim.warmup_steps": 0}),
        ({"warmup_steps": 9, "lr_scheduler_type": "constant_with_warmup"}, {"optim.warmup_steps": 9}),
        (
            {"num_iterations": 2, "steps_per_generation": 2, "max_steps": 40, "warmup_steps": 8, "save_steps": 0.5},
            {"max_steps": 10, "optim.warmup_steps": 2, "save_steps": 5, "optim.num_mini_batches": 2},
        ),
        ({"per_device_train_batch_size": 1, "num_generations": 6}, {"rollout.prompts_per_step": 1}),
        ({"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}, {"rollout.prompts_per_step": 4}),
        ({"max_grad_norm": None}, {"optim.max_grad_norm": 0}),
        ({"gradient_accumulation_steps": 4, "steps_per_generation": 2}, {"rollout.prompts_per_step": 4}),
        ({"eval_strategy": "steps", "logging_steps": 7, "top_k": None}, {"eval_steps": 7, "rollout.top_k": 0}),
        ({"generation_kwargs": {"stop": "</a>", "eos_token_id": [1, 2]}}, {"rollout.stop_token_ids": [1, 2]}),
        ({"use_vllm": True, "report_to": ["trackio", "wandb"]}, {"loss.importance_cap": 3, "report_to": ["wandb"]}),
    ],
)
def test_settings_are_mapped(given, expected):
    assert flatten(from_trl(**given).model_dump()).items() >= expected.items()


@pytest.mark.parametrize(
    "given",
    [
        {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 6},
        {"per_device_train_batch_size": 8, "generation_batch_size": 32, "num_generations": 4},
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "steps_per_generation": 12},
    ],
)
def test_a_batch_is_as_large_as_trls(given, monkeypatch):
    theirs = trl.GRPOConfig(use_cpu=True, **given)
    ours = from_trl(**given)
    assert ours.rollout.prompts_per_step * ours.rollout.group_size == theirs.generation_batch_size
    assert ours.optim.num_mini_batches == theirs.steps_per_generation / theirs.gradient_accumulation_steps
    monkeypatch.setenv("WORLD_SIZE", "2")
    factor = 1 if "generation_batch_size" in given else 2
    assert from_trl(**given).rollout.prompts_per_step == factor * ours.rollout.prompts_per_step


def test_a_script_can_read_and_assign_afterwards():
    args = from_trl(warmup_ratio=0.1, max_completion_length=9)
    args.max_steps = 1
    args.learning_rate = 0.5
    args.optim.warmup_steps = 2
    assert (args.num_train_epochs, args.optim.warmup_ratio) == (None, None)
    assert (args.max_completion_length, args.optim.learning_rate) == (9, 0.5) and not hasattr(args, "nonsense")
    args.model_name_or_path = "a/b"
    assert args.model == args.model_name_or_path == "a/b"


def test_a_file_is_read_and_keywords_win(tmp_path, capsys):
    (tmp_path / "c.yaml").write_text(
        "model_name_or_path: a/b\ndataset_name: c/d\ndataset_prompt_column: problem\nlearning_rate: 2e-5\n"
        "save_strategy: no\nbeta: 0.04\nuse_liger_kernel: true\nreward_funcs: [think_format_reward, my.pkg.score]\n"
    )
    config = from_trl(tmp_path / "c.yaml", beta=0.5)
    assert (config.model, config.data.path, config.data.chat, config.save_steps) == ("a/b", "c/d", True, 0)
    assert (config.optim.learning_rate, config.loss.beta) == (2e-5, 0.5)
    assert [reward.function for reward in config.rewards] == ["trl.rewards:think_format_reward", "my.pkg:score"]
    assert "use_liger_kernel: no effect" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"sync_ref_model": True, "min_p": 0.1}, "sync_ref_model is not supported.*\nmin_p is not supported"),
        ({"num_generation": 4}, "Did you mean num_generations"),
        ({"loss_type": "sapo"}, "loss_type = 'sapo' is not supported"),
        ({"optim": "adafactor"}, "optim = 'adafactor'"),
        ({"lr_scheduler_type": "polynomial"}, "lr_scheduler_type = 'polynomial'"),
        ({"per_device_train_batch_size": 3}, "3 responses is not whole groups of num_generations = 8"),
        ({"per_device_train_batch_size": 2, "steps_per_generation": 4}, "at least one whole group"),
        ({"use_vllm": True, "vllm_importance_sampling_mode": "token_mask"}, "vllm_importance_sampling_mode"),
        ({"generation_kwargs": {"num_beams": 2}}, "num_beams"),
        ({"model_init_kwargs": {"gguf_file": "a.gguf"}}, "gguf_file is not supported"),
        ({"hub_token": "secret"}, "^hub_token is not supported. Set HF_TOKEN(?!.*secret)"),
        ({"use_peft": True, "lora_r": 0}, "lora_r must be"),
        ({"max_completion_length": None}, "max_completion_length must be"),
        ({"report_to": True}, "report_to must be"),
        ({"model_init_kwargs": {"quantization_config": "x"}}, "must be a BitsAndBytesConfig"),
        ({"max_steps": "many"}, "max_steps must be a number"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(given, message):
    with pytest.raises(UserError, match=message):
        from_trl(**given)


@pytest.mark.parametrize("given", [{"trust_remote_code": True}, {"model_init_kwargs": {"trust_remote_code": True}}])
def test_remote_code_is_trusted_only_when_asked(given):
    assert GRPOConfig.from_trl(**given).loading.trust_remote_code
    assert not GRPOConfig.from_trl().loading.trust_remote_code
