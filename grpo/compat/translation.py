"""Turns TRL's settings into ours. Nothing is dropped without a note or an error."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from grpo.compat.table import ADVICE, DEFAULTS, LACKING, REASONS, RENAMED
from grpo.runtime.config import merge
from grpo.runtime.errors import UserError
from grpo.runtime.yaml_text import parse_yaml

_OPTIMIZERS = {
    **dict.fromkeys(("adamw_torch", "adamw_torch_fused", "paged_adamw_32bit"), "adamw"),
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit"), "adamw_8bit"),
}
_SCHEDULES = {"linear": "linear", "cosine": "cosine", "constant": "constant", "constant_with_warmup": "constant"}
_LOSSES = {"grpo": "grpo", "dapo": "dapo", "dr_grpo": "dr_grpo", "cispo": "cispo", "bnpo": "dapo"}
_STOPS = {
    **dict.fromkeys(("stop", "stop_strings"), "rollout.stop_strings"),
    **dict.fromkeys(("eos_token_id", "stop_token_ids"), "rollout.stop_token_ids"),
}
_LOADING_LAYOUT = ("attn_implementation", "device_map", "dtype", "low_cpu_mem_usage", "torch_dtype", "use_cache")
_TRL_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")
# open-r1's own functions cannot be imported beside a present-day TRL.
_OPEN_R1_REWARDS: dict[str, Any] = {
    "accuracy": "trl.rewards:accuracy_reward",
    "format": {
        "function": "grpo.rewards:format_check",
        "options": {"pattern": r"<think>\n.*\n</think>\n<answer>\n.*\n</answer>(\n.*)?"},
    },
    "tag_count": {
        "function": "grpo.rewards:tag_count",
        "options": {"tags": ["<think>\n", "\n</think>\n", "\n<answer>\n", "\n</answer>"]},
    },
}


class Translation:
    """`settings` are ours, nested, and `notes` what the user should know of the result."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = {name: _plain(name, value) for name, value in given.items()}
        self._trl, self.notes = DEFAULTS | self._given, list[str]()
        self._check_names()
        self._ours = {key: self._trl[name] for name, (key, _) in RENAMED.items() if self._trl[name] is not None}
        self._ours.setdefault("output_dir", "trainer_output")
        self._ours.setdefault("optim.max_grad_norm", 0)
        self._count("max_completion_length")
        updates = self._batches()
        self._schedule(updates)
        for part in (self._loss, self._generation, self._model, self._data_and_rewards, self._reports):
            part()
        self.settings: dict[str, Any] = {}
        for key, value in self._ours.items():
            section, _, name = key.rpartition(".")
            self.settings = merge(self.settings, {section: {name: value}} if section else {name: value})

    def _check_names(self) -> None:
        problems, noted = [], defaultdict(list)
        for name, value in self._given.items():
            if name in REASONS:
                noted[REASONS[name]].append(name)
            elif name in LACKING:
                if value != LACKING[name] and (value or LACKING[name]):
                    problems.append(
                        f"{name} is not supported. {ADVICE.get(name, 'Without it the result will differ.')}"
                    )
            elif name not in DEFAULTS:
                close = get_close_matches(str(name), [*DEFAULTS, *REASONS, *LACKING], 1, 0.8)
                hint = f" Did you mean {close[0]}?" if close else ""
                problems.append(f"{name} is not a setting of TRL's that grpo knows.{hint}")
        if problems:
            raise UserError("\n".join(problems))
        self.notes += [f"{', '.join(names)}: no effect; {reason}." for reason, names in noted.items()]

    def _batches(self) -> int:
        """Returns the updates that TRL makes on one batch of responses: its steps in one of ours."""
        group, iterations = self._count("num_generations"), self._count("num_iterations")
        ranks = int(os.environ.get("WORLD_SIZE", 1))
        in_a_pass = self._count("per_device_train_batch_size") * ranks
        in_an_update = generated = in_a_pass * self._count("gradient_accumulation_steps")
        if self._trl["steps_per_generation"] is not None:
            if self._trl["generation_batch_size"] is not None:
                raise UserError("Give either generation_batch_size or steps_per_generation.")
            generated = in_a_pass * self._count("steps_per_generation")
        elif self._trl["generation_batch_size"] is not None:
            generated = self._count("generation_batch_size")
        if generated == in_an_update and generated % group and in_a_pass == ranks:  # Unsloth's notebooks rely on this
            self.notes.append("per_device_train_batch_size is raised from 1 to num_generations, as Unsloth does.")
            generated = in_an_update = generated * group
        if generated % group:
            raise UserError(
                f"A batch of {generated} responses is not whole groups of num_generations = {group}. It is "
                f"per_device_train_batch_size x gradient_accumulation_steps x the ranks, of which there are {ranks}."
            )
        if in_an_update % generated == 0 and iterations == 1:  # several batches from the same weights are one
            generated = in_an_update
        if generated % in_an_update or generated // in_an_update > generated // group:
            raise UserError(
                f"steps_per_generation or generation_batch_size gives batches of {generated} responses, and updates "
                f"take {in_an_update}. Here a batch is a whole number of updates, each on at least one whole group."
            )
        self._ours["rollout.prompts_per_step"] = generated // group
        self._ours["optim.num_mini_batches"] = generated // in_an_update
        if (updates := generated // in_an_update * iterations) > 1:
            self.notes.append(f"A step here is one batch, and {updates} of TRL's. Counts of steps are divided by that.")
        return updates

    def _schedule(self, updates: int) -> None:
        trl, ours = self._trl, self._ours
        if (max_steps := self._number("max_steps")) > 0:
            ours["max_steps"] = math.ceil(max_steps / updates)
        else:  # each of TRL's epochs also takes every prompt once
            ours["num_train_epochs"] = trl["num_train_epochs"]
        ours["optim.optimizer"] = self._choice("optim", _OPTIMIZERS)
        ours["optim.lr_scheduler_type"] = self._choice("lr_scheduler_type", _SCHEDULES)
        warmup = self._number("warmup_steps") or self._number("warmup_ratio")
        if warmup and trl["lr_scheduler_type"] == "constant":
            self.notes.append("The warm-up has no effect with lr_scheduler_type constant, as in TRL.")
        elif 0 < warmup < 1:
            ours["optim.warmup_ratio"] = warmup
        else:
            ours["optim.warmup_steps"] = math.ceil(warmup / updates)
        for kind in ("save", "eval"):
            trl[f"{kind}_strategy"] = trl[f"{kind}_strategy"] or "no"  # which YAML reads as false
            strategy = self._choice(f"{kind}_strategy", {"no": "no", "steps": "steps", "epoch": "epoch"})
            interval = self._number(f"{kind}_steps") or (
                self._number("logging_steps") if "logging_steps" in trl else 10
            )
            if strategy == "steps" and 0 < interval < 1:
                if max_steps <= 0:
                    raise UserError(f"{kind}_steps = {interval}, a share of the run, needs max_steps.")
                interval *= max_steps
            ours[f"{kind}_steps"] = math.ceil(interval / updates) if strategy == "steps" else 0
            ours[f"{kind}_strategy"] = "epoch" if strategy == "epoch" else "steps"
        if isinstance(trl["resume_from_checkpoint"], str | os.PathLike):
            raise UserError("resume_from_checkpoint: give a path to trainer.train, or True here.")
        ours["resume"] = bool(trl["resume_from_checkpoint"])

    def _loss(self) -> None:
        trl, ours = self._trl, self._ours
        ours |= {"loss.type": self._choice("loss_type", _LOSSES), "loss.reward_std": "sample"}
        if trl["loss_type"] == "bnpo":
            self.notes.append("loss_type bnpo averages over the tokens of the whole update here, as dapo does.")
        if trl["loss_type"] == "cispo":  # TRL's epsilon_high is then the bound itself, and there is no lower one
            if (bound := self._number("epsilon_high") or 5.0) <= 1:
                raise UserError(f"epsilon_high = {bound} caps every weight of loss_type cispo. It must be above 1.")
            ours |= {"loss.epsilon": 1.0, "loss.epsilon_high": bound - 1}
        ours["loss.importance_cap"] = None
        if trl["use_vllm"] and trl["vllm_importance_sampling_correction"]:
            cap = trl["vllm_importance_sampling_cap"] or trl["vllm_importance_sampling_clip_max"]
            ours["loss.importance_cap"] = cap
            if "vllm_importance_sampling_mode" in self._given:
                self._choice("vllm_importance_sampling_mode", {"token_truncate": None})
            else:
                self.notes.append("vllm_importance_sampling_mode is token_truncate here, not TRL's default.")

    def _generation(self) -> None:
        trl, ours = self._trl, self._ours
        ours |= {"rollout.engine": "auto" if trl["use_vllm"] else "local", "rollout.max_staleness": 0}
        ours["rollout.top_k"] = max(0, self._number("top_k"))
        ours.setdefault("rollout.num_generations_eval", trl["num_generations"])
        if trl["use_vllm"]:
            self.notes.append("use_vllm: vLLM is taken if it is installed and there is a GPU; else the local engine.")
        if trl["max_tool_calling_iterations"] is not None:
            ours["episodes.max_turns"] = self._count("max_tool_calling_iterations") + 1
        for name, value in self._mapping("generation_kwargs").items():
            if name not in _STOPS:
                raise UserError(f"generation_kwargs: {name} is not supported. These are: {', '.join(_STOPS)}.")
            ours[_STOPS[name]] = [*ours.get(_STOPS[name], []), *(value if isinstance(value, list) else [value])]

    def _model(self) -> None:
        trl, ours = self._trl, self._ours
        if trl["bf16"]:
            ours["precision"] = "bf16"
        elif trl["fp16"]:
            ours["precision"] = "fp16"
        else:
            ours["precision"] = "auto" if trl["bf16"] is None else "fp32"
        quantization = {name: trl[name] for name in ("load_in_4bit", "load_in_8bit", "bnb_4bit_quant_type")} | {
            "bnb_4bit_use_double_quant": trl["use_bnb_nested_quant"]
        }
        for name, value in self._mapping("model_init_kwargs").items():
            if name == "revision":
                ours["loading.revision"] = value
            elif name == "quantization_config":
                quantization = value or quantization
            elif name in _LOADING_LAYOUT:
                self.notes.append(f"model_init_kwargs: {name} has no effect.")
            elif value:
                raise UserError(f"model_init_kwargs: {name} is not supported. {ADVICE['trust_remote_code']}")
        ours |= {f"loading.{name}": value for name, value in quantization_settings(quantization).items()}
        if trl["use_peft"]:
            ours |= {f"lora.{name}": trl[f"lora_{name}"] for name in ("alpha", "target_modules", "modules_to_save")}
            ours |= {
                "lora.rank": self._count("lora_r"),
                "lora.use_rslora": trl["use_rslora"],
                "lora.use_dora": trl["use_dora"],
            }
            if not trl["lora_target_modules"]:
                self.notes.append("With no lora_target_modules, every linear layer but the head is adapted.")
        elif unused := [name for name in self._given if name.startswith("lora_") and name in DEFAULTS]:
            self.notes.append(f"{', '.join(unused)}: no effect without use_peft, as in TRL.")

    def _data_and_rewards(self) -> None:
        trl, ours = self._trl, self._ours
        # TRL leaves a string prompt as it is. open-r1's script, whose settings these two are, makes it a user's turn.
        ours["data.chat"] = bool(trl["dataset_prompt_column"] or trl["system_prompt"])
        if trl["dataset_name"] and trl["eval_strategy"] != "no":
            ours["data.eval_split"] = trl["dataset_test_split"]
        if trl["max_prompt_length"]:
            self.notes.append("max_prompt_length: longer prompts are counted and left out, not cut.")
        names = self._names("reward_funcs")
        model = [{"classifier": trl["reward_model_name_or_path"]}] if trl["reward_model_name_or_path"] else []
        ours["rewards"] = [*model, *map(_reward, names)]
        if replaced := [name for name in names if name in _OPEN_R1_REWARDS]:
            self.notes.append(f"reward_funcs: TRL's and our functions stand in for open-r1's {', '.join(replaced)}.")

    def _reports(self) -> None:
        trl, ours = self._trl, self._ours
        names = self._names("report_to")
        ours["report_to"] = [name for name in names if name in ("wandb", "tensorboard")]
        if others := [name for name in names if name not in (*ours["report_to"], "none")]:
            self.notes.append(f"report_to: {', '.join(others)} left out. There are wandb and tensorboard.")
        ours["num_completions_to_print"] = (trl["num_completions_to_print"] or 2) if trl["log_completions"] else 0

    def _number(self, name: str) -> float:
        if not isinstance(value := self._trl[name] or 0, int | float):
            raise UserError(f"{name} must be a number, not {value!r:.60}.")
        return value

    def _count(self, name: str) -> int:
        value = self._trl[name]
        if not isinstance(value := int(value) if str(value).isdecimal() else value, int) or value < 1:
            raise UserError(f"{name} must be a whole number from 1, not {value!r:.60}.")
        return value

    def _names(self, name: str) -> list[str]:
        value = self._trl[name] or []
        names = list(value) if isinstance(value, list | tuple) else [value]
        if not all(isinstance(one, str) for one in names):
            raise UserError(f"{name} must be a name or a list of names, not {value!r:.60}.")
        return names

    def _mapping(self, name: str) -> Mapping[str, Any]:
        if not isinstance(value := self._trl[name] or {}, Mapping):
            raise UserError(f"{name} must be a mapping, not {value!r:.60}.")
        return value

    def _choice(self, name: str, choices: Mapping[str, Any]) -> Any:
        if (value := str(self._trl[name]).lower()) not in choices:
            raise UserError(f"{name} = {self._trl[name]!r} is not supported. These are: {', '.join(choices)}.")
        self._trl[name] = value
        return choices[value]


def quantization_settings(config: Any) -> dict[str, Any]:
    """The `loading` settings for a `BitsAndBytesConfig`, or for a dict of its arguments."""
    given = config if isinstance(config, Mapping) else getattr(config, "to_dict", dict)()
    if "load_in_4bit" not in given and "load_in_8bit" not in given:
        raise UserError("quantization_config must be a BitsAndBytesConfig.")
    if given.get("llm_int8_skip_modules") or given.get("llm_int8_threshold", 6) != 6:
        raise UserError(f"quantization_config: the llm_int8 settings are not supported. {ADVICE['trust_remote_code']}")
    if given.get("load_in_4bit"):
        kind, is_double = given.get("bnb_4bit_quant_type", "fp4"), given.get("bnb_4bit_use_double_quant", False)
        return {"quantization": kind, "double_quantization": is_double}
    return {"quantization": "int8"} if given.get("load_in_8bit") else {}


def _plain(name: str, value: Any) -> Any:
    """Transformers' enums are strings. A number or a switch may be in quotes, and "false" must not count as set."""
    value = getattr(value, "value", value)
    is_quoted = isinstance(value, str) and re.fullmatch(r"true|false|-?[\d.]+(e[-+]?\d+)?", value, re.IGNORECASE)
    return parse_yaml(value.lower(), name) if is_quoted and name not in RENAMED else value


def _reward(name: str) -> Any:
    if name in _TRL_REWARDS:
        return f"trl.rewards:{name}"
    if not (name in _OPEN_R1_REWARDS or "." in name or ":" in name):
        raise UserError(f"reward_funcs: give {name!r:.60} to GRPOTrainer as a function, or name it as module.function.")
    return _OPEN_R1_REWARDS.get(name) or (name if ":" in name else ":".join(name.rsplit(".", 1)))
