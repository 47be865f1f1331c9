"""A script that makes a real `trl.GRPOConfig` changes one import."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
import trl
import yaml
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

from grpo import GRPOConfig, GRPOTrainer
from grpo.runtime.config import flatten
from grpo.runtime.errors import UserError
from tests.compat import script
from tests.ranks.launching import launcher, run
from tests.runs import ROWS, low_ids, metrics, rollouts

SETTINGS = {
    "dataset_name": "rows",
    "output_dir": "run",
    "max_steps": 2,
    "save_steps": 1,
    "eval_strategy": "steps",
    "eval_steps": 1,
    "num_generations": 4,
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "max_completion_length": 4,
    "learning_rate": 0.01,
    "use_cpu": True,
}
LORA = ["--use_peft", "--lora_r", "2", "--lora_target_modules", "q_proj", "v_proj"]


@pytest.fixture
def project(tiny_model, tmp_path, monkeypatch):
    """The working folder, with a data set of conversations and the script's YAML file."""
    rows = [json.dumps({"prompt": [{"role": "user", "content": row["prompt"]}]}) for row in ROWS]
    (tmp_path / "rows").mkdir()
    (tmp_path / "rows/train.jsonl").write_text("\n".join(rows[:5]))
    (tmp_path / "rows/test.jsonl").write_text("\n".join(rows[5:]))
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(SETTINGS | {"model_name_or_path": tiny_model}))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def trl_config(**settings):
    return trl.GRPOConfig(use_cpu=True, **settings)


def translated(*source, **settings):
    return flatten(GRPOConfig.from_trl(*source, **settings).model_dump())


def test_a_script_trains_an_adapter_saves_and_resumes(project, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["script.py", "--config", "c.yaml", *LORA])
    script.main()
    folder = project / "run"
    printed = capsys.readouterr().out
    assert "from_trl" not in printed, "what is left at TRL's defaults needs no note"
    assert "lora_dropout has no effect" in printed
    assert [row["step"] for row in metrics(folder) if "eval/reward" in row] == [0, 1, 2]
    assert [row["learning_rate"] for row in metrics(folder)[1:]] == [0.01, 0.005]  # TRL's default is a linear fall
    assert len(rollouts(folder)) == 2 * 4 * 2
    assert json.loads((folder / "run.json").read_text())["precision"] == "bf16"
    assert json.loads((folder / "eval_results.json").read_text())["eval_completions/count"] == 2 * 4
    assert json.loads((folder / "trainer_state.json").read_text())["global_step"] == 2
    assert (folder / "train_results.json").exists() and (folder / "README.md").exists()
    adapter = AutoPeftModelForCausalLM.from_pretrained(folder)
    assert adapter.peft_config["default"].r == 2
    assert all(weight.any() for name, weight in adapter.named_parameters() if "lora_B" in name)

    sys.argv += ["--max_steps", "3", "--resume_from_checkpoint", "run/checkpoints/step-2"]
    script.main()
    assert [row["step"] for row in metrics(folder)] == [0, 1, 2, 3]


def test_a_script_trains_over_four_bits(project, monkeypatch):
    flags = ["--load_in_4bit", "--dtype", "bfloat16", "--eval_strategy", "no", "--max_steps", "1"]
    monkeypatch.setattr(sys, "argv", ["script.py", "--config", "c.yaml", *LORA, *flags])
    script.main()
    assert yaml.safe_load((project / "run/config.yaml").read_text())["loading"]["quantization"] == "nf4"
    assert metrics(project / "run")[0]["grad_norm"] > 0


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("ddp", ["--bf16", "false"]),
        pytest.param("zero2", LORA, marks=pytest.mark.slow),
        pytest.param("zero3", [], marks=pytest.mark.slow),
        pytest.param("fsdp", LORA, marks=pytest.mark.slow),
    ],
)
def test_a_script_runs_on_two_ranks_that_trls_config_has_joined(project, kind, flags):
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    printed = run([*launcher(kind), Path(script.__file__), "--config", "c.yaml", *flags], project, env=loopback)
    assert printed.count("Finished on 2 of them.") == 1
    assert len(rollouts(project / "run")) == 2 * 4 * 2 * 2  # steps x batch size x accumulation x ranks
    assert all(row["grad_norm"] > 0 for row in metrics(project / "run")[1:])
    facts = json.loads((project / "run/run.json").read_text())
    assert facts["sharding"] == {"ddp": "DDP", "zero2": "ZeRO-2", "zero3": "ZeRO-3", "fsdp": "FSDP2"}[kind]
    (saved,) = project.glob("run/*.safetensors")
    assert all(weight.any() for weight in load_file(saved).values())


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"per_device_train_batch_size": 8, "generation_batch_size": 32, "num_generations": 4, "max_steps": 8},
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "steps_per_generation": 12},
        {"eval_strategy": "steps", "logging_steps": 7, "save_strategy": "epoch", "metric_for_best_model": "loss"},
        {"eval_strategy": "steps", "save_strategy": "best", "metric_for_best_model": "eval_reward"},
        {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True},
        {"loss_type": "cispo", "scale_rewards": False, "report_to": "wandb", "optim": "adamw_bnb_8bit"},
        {"use_vllm": True, "vllm_importance_sampling_mode": "token_truncate", "warmup_steps": 0.1},
        {"bf16": False, "activation_checkpointing": False, "resume_from_checkpoint": True},
    ],
)
def test_a_config_means_what_its_keywords_do(settings):
    derived_by_trl = {"bf16": True, "activation_checkpointing": True}
    assert translated(trl_config(**settings)) == translated(**derived_by_trl | settings)


def test_later_assignments_count_and_keywords_win():
    args = trl_config(learning_rate=0.5, beta=0.1)
    args.chat_template_kwargs = {"enable_thinking": False}
    args.model_init_kwargs = {"revision": "v2", "dtype": torch.bfloat16}
    expected = {
        "optim.learning_rate": 0.5,
        "loss.beta": 0.2,
        "loading.revision": "v2",
        "data.chat_template_kwargs.enable_thinking": False,
        "rollout.prompts_per_step": 3,
    }
    assert translated(args, beta=0.2, gradient_accumulation_steps=3).items() >= expected.items()
    assert translated(trl_config(steps_per_generation=2), generation_batch_size=32)["rollout.prompts_per_step"] == 4


def test_with_both_switches_off_the_precision_is_the_launchers(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    args = trl_config(bf16=False)
    assert translated(args)["precision"] == args.mixed_precision == "fp16"


def test_only_what_was_set_and_has_no_effect_gets_a_note(capsys):
    translated(trl_config(vllm_mode="server", accelerator_config={"split_batches": True}, eval_strategy="epoch"))
    noted = [line.split(": ")[1] for line in capsys.readouterr().out.splitlines()]
    assert noted == ["accelerator_config", "vllm_mode"]


def test_a_scripts_own_fields_are_left_to_it_and_trls_unknown_ones_are_refused():
    own_fields = [("system_prompt", str, "Be brief."), ("benchmark", str, "")]
    subclass = dataclasses.make_dataclass("Mine", own_fields, bases=(trl.GRPOConfig,))
    assert translated(subclass(use_cpu=True, benchmark="aime")) == translated(trl_config())
    subclass.__module__ = "trl.a_later_version"
    assert translated(subclass(use_cpu=True))["seed"] == 42
    with pytest.raises(UserError, match="benchmark is not a setting"):
        translated(subclass(use_cpu=True, benchmark="aime"))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("sync_ref_model", True, "sync_ref_model is not supported"),
        ("eval_strategy", "best", "eval_strategy = 'best' is not supported"),
        ("deepspeed", "ds.json", "deepspeed is not supported"),
        ("per_device_train_batch_size", 16, "generation_batch_size = 8 is not"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(name, value, message):
    args = trl_config()
    setattr(args, name, value)
    with pytest.raises(UserError, match=message):
        GRPOTrainer("no/model", low_ids, args, ROWS)


def test_a_model_that_zero3_sharded_as_it_loaded_is_refused(tiny_model, tmp_path):
    """The mark is set by hand, since DeepSpeed would first compile an operator, for two minutes."""
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    model.lm_head.weight.ds_id = 0
    with pytest.raises(UserError, match="already sharded by DeepSpeed"):
        GRPOTrainer(model, low_ids, trl_config(output_dir=str(tmp_path)), ROWS)


def test_another_trainers_config_is_refused():
    other = trl.RLOOConfig(use_cpu=True)
    with pytest.raises(UserError, match=r"not trl\..*RLOOConfig"):
        GRPOTrainer("no/model", low_ids, other, ROWS)
    with pytest.raises(UserError, match="not a RLOOConfig"):
        GRPOConfig.from_trl(other)


def test_callbacks_read_trls_names(tiny_model, tmp_path):
    seen = []

    class Reader(transformers.TrainerCallback):
        def on_init_end(self, args, state, control, **_):
            seen.append((args.logging_steps, args.per_device_train_batch_size, args.num_generations, args.world_size))

    args = trl_config(output_dir=str(tmp_path), logging_steps=3, max_steps=1, max_completion_length=2)
    GRPOTrainer(tiny_model, low_ids, args, ROWS, callbacks=[Reader(), trl.RichProgressCallback()]).train()
    assert seen == [(3, 8, 8, 1)]


@pytest.mark.parametrize("parser", [trl.TrlParser, transformers.HfArgumentParser])
def test_a_parser_that_is_given_our_config_says_what_to_import(parser):
    with pytest.raises((AttributeError, UserError), match="Import GRPOConfig from trl and only GRPOTrainer from grpo"):
        parser((trl.ScriptArguments, GRPOConfig))
    assert not dataclasses.is_dataclass(GRPOConfig)


def test_translating_does_not_import_trl():
    code = "import sys, grpo; grpo.GRPOConfig.from_trl(beta=0.1); sys.exit('trl' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
