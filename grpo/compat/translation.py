"""Turns TRL's settings into ours, a topic at a time. Nothing is dropped without a note or an error."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from grpo.compat.table import DEFAULTS, REASONS, RENAMED
from grpo.compat.trl_settings import TrlSettings
from grpo.runtime.errors import UserError

_OPTIMIZERS = {
    "adamw_torch": "adamw",
    "adamw_torch_fused": "adamw",
    "paged_adamw_32bit": "adamw",
    "adamw_8bit": "adamw_8bit",
    "adamw_bnb_8bit": "adamw_8bit",
    "paged_adamw_8bit": "adamw_8bit",
}
_SCHEDULES = {"linear": "linear", "cosine": "cosine", "constant": "constant", "constant_with_warmup": "constant"}
_LOSSES = {"grpo": "grpo", "dapo": "dapo", "dr_grpo": "dr_grpo", "cispo": "cispo", "bnpo": "dapo"}
_STRATEGIES = {"save": ("no", "steps", "epoch", "best"), "eval": ("no", "steps", "epoch")}
_TRACKERS = ("wandb", "tensorboard")
_STOPS = {
    "stop": "rollout.stop_strings",
    "stop_strings": "rollout.stop_strings",
    "eos_token_id": "rollout.stop_token_ids",
    "stop_token_ids": "rollout.stop_token_ids",
}
_LOAD_IT_YOURSELF = "Load the model yourself, and give it to GRPOTrainer."
_DTYPE_KEYWORDS = ("dtype", "torch_dtype")
# Keywords of `from_pretrained` that choose only where and how fast a model runs.
_SPEED_KEYWORDS = ("attn_implementation", "device_map", "low_cpu_mem_usage", "use_cache", "use_kernels")
_DEFAULT_LOGGING_STEPS = 10
_DEFAULT_CISPO_BOUND = 5.0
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


@dataclass
class Translation:
    """Our settings, nested as a config takes them, and what the user should know about them."""

    settings: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __setitem__(self, dotted_key: str, value: Any) -> None:
        section, _, key = dotted_key.rpartition(".")
        parent = self.settings.setdefault(section, {}) if section else self.settings
        parent[key] = value

    def note(self, text: str) -> None:
        self.notes.append(text)


def translate(given: Mapping[str, Any]) -> Translation:
    """Translates keywords of TRL's `GRPOConfig`, `ModelConfig` and `ScriptArguments`."""
    trl = TrlSettings(given)
    ours = Translation()
    _note_unused(trl, ours)
    _renamed(trl, ours)
    updates_per_step = _batches(trl, ours)
    _length(trl, ours, updates_per_step)
    _optimizer(trl, ours, updates_per_step)
    _interval("save", trl, ours, updates_per_step)
    _interval("eval", trl, ours, updates_per_step)
    _resume(trl, ours)
    _best_metric(trl, ours)
    _loss(trl, ours)
    _generation(trl, ours)
    _precision(trl, ours)
    _loading(trl, ours)
    _lora(trl, ours)
    _data(trl, ours)
    _rewards(trl, ours)
    _reports(trl, ours)
    return ours


def quantization_settings(config: Any) -> dict[str, Any]:
    """The `loading` settings for a `BitsAndBytesConfig`, or for a dict of its arguments."""
    given = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(given, Mapping) or given.keys().isdisjoint(("load_in_4bit", "load_in_8bit")):
        raise UserError("quantization_config must be a BitsAndBytesConfig.")
    if given.get("llm_int8_skip_modules") or given.get("llm_int8_threshold", 6) != 6:
        raise UserError(f"quantization_config: the llm_int8 settings are not supported. {_LOAD_IT_YOURSELF}")
    if given.get("load_in_4bit"):
        return {
            "quantization": given.get("bnb_4bit_quant_type", "fp4"),
            "double_quantization": given.get("bnb_4bit_use_double_quant", False),
        }
    return {"quantization": "int8"} if given.get("load_in_8bit") else {}


def _note_unused(trl: TrlSettings, ours: Translation) -> None:
    names_by_reason = defaultdict(list)
    for name in trl.given:
        if name in REASONS:
            names_by_reason[REASONS[name]].append(name)
    for reason, names in names_by_reason.items():
        ours.note(f"{', '.join(names)}: no effect; {reason}.")


def _renamed(trl: TrlSettings, ours: Translation) -> None:
    # What None means in TRL, where our default is something else.
    ours["output_dir"] = "trainer_output"
    ours["optim.max_grad_norm"] = 0
    ours["rollout.num_generations_eval"] = trl["num_generations"]
    for name, (key, _) in RENAMED.items():
        if trl[name] is not None:
            ours[key] = trl[name]


def _batches(trl: TrlSettings, ours: Translation) -> int:
    """Returns the updates that TRL makes on one batch of responses: its steps in one of ours.

    Every size here counts responses, over all ranks.
    """
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    group_size = trl.count("num_generations")
    iterations = trl.count("num_iterations")
    pass_size = trl.count("per_device_train_batch_size") * ranks
    update_size = pass_size * trl.count("gradient_accumulation_steps")
    batch_size = _generation_batch_size(trl, pass_size) or update_size

    if batch_size == update_size and batch_size % group_size and pass_size == ranks:  # Unsloth's notebooks rely on this
        ours.note("per_device_train_batch_size is raised from 1 to num_generations, as Unsloth does.")
        update_size *= group_size
        batch_size = update_size
    if batch_size % group_size:
        raise UserError(
            f"A batch of {batch_size} responses is not whole groups of num_generations = {group_size}. It is "
            f"per_device_train_batch_size x gradient_accumulation_steps x the ranks, of which there are {ranks}."
        )
    if update_size % batch_size == 0 and iterations == 1:  # several batches from the same weights are one
        batch_size = update_size

    groups = batch_size // group_size
    mini_batches = batch_size // update_size
    if batch_size % update_size or mini_batches > groups:
        raise UserError(
            f"steps_per_generation or generation_batch_size gives batches of {batch_size} responses, and updates "
            f"take {update_size}. Here a batch is a whole number of updates, each on at least one whole group."
        )
    ours["rollout.prompts_per_step"] = groups
    ours["optim.num_mini_batches"] = mini_batches
    updates = mini_batches * iterations
    if updates > 1:
        ours.note(f"A step here is one batch, and {updates} of TRL's. Counts of steps are divided by that.")
    return updates


def _generation_batch_size(trl: TrlSettings, pass_size: int) -> int | None:
    """The responses that are generated together, if either of TRL's two settings for that is given."""
    if trl["steps_per_generation"] is not None and trl["generation_batch_size"] is not None:
        raise UserError("Give either generation_batch_size or steps_per_generation.")
    if trl["steps_per_generation"] is not None:
        return pass_size * trl.count("steps_per_generation")
    if trl["generation_batch_size"] is not None:
        return trl.count("generation_batch_size")
    return None


def _length(trl: TrlSettings, ours: Translation, updates_per_step: int) -> None:
    max_steps = trl.number("max_steps")
    if max_steps > 0:
        ours["max_steps"] = math.ceil(max_steps / updates_per_step)
    else:  # each of TRL's epochs also takes every prompt once
        ours["num_train_epochs"] = trl["num_train_epochs"]


def _optimizer(trl: TrlSettings, ours: Translation, updates_per_step: int) -> None:
    ours["optim.optimizer"] = _OPTIMIZERS[trl.choice("optim", _OPTIMIZERS)]
    schedule = trl.choice("lr_scheduler_type", _SCHEDULES)
    ours["optim.lr_scheduler_type"] = _SCHEDULES[schedule]
    warmup = trl.number("warmup_steps") or trl.number("warmup_ratio")
    if warmup and schedule == "constant":
        ours.note("The warm-up has no effect with lr_scheduler_type constant, as in TRL.")
    elif 0 < warmup < 1:
        ours["optim.warmup_ratio"] = warmup
    else:
        ours["optim.warmup_steps"] = math.ceil(warmup / updates_per_step)


def _interval(action: str, trl: TrlSettings, ours: Translation, updates_per_step: int) -> None:
    """How often to "save" or to "eval"."""
    strategy = trl.choice(f"{action}_strategy", _STRATEGIES[action])
    ours[f"{action}_strategy"] = "steps" if strategy == "no" else strategy
    if strategy != "steps":
        ours[f"{action}_steps"] = 0
        return
    interval = trl.number(f"{action}_steps")
    if not interval:
        interval = trl.number("logging_steps") if "logging_steps" in trl.given else _DEFAULT_LOGGING_STEPS
    if 0 < interval < 1:
        if trl.number("max_steps") <= 0:
            raise UserError(f"{action}_steps = {interval}, a share of the run, needs max_steps.")
        interval *= trl.number("max_steps")
    ours[f"{action}_steps"] = math.ceil(interval / updates_per_step)


def _resume(trl: TrlSettings, ours: Translation) -> None:
    checkpoint = trl["resume_from_checkpoint"]
    if isinstance(checkpoint, str | os.PathLike):
        raise UserError("resume_from_checkpoint: give a path to trainer.train, or True here.")
    ours["resume"] = bool(checkpoint)


def _best_metric(trl: TrlSettings, ours: Translation) -> None:
    """With `load_best_model_at_end`, transformers fills in the lowest `loss`, which says nothing of a policy."""
    if trl["load_best_model_at_end"] and trl["metric_for_best_model"] in (None, "loss"):
        ours["metric_for_best_model"] = "reward"
        ours["greater_is_better"] = True
        ours.note("load_best_model_at_end: the best step has the highest held-out reward, not TRL's lowest loss.")
    elif trl["metric_for_best_model"] and trl["greater_is_better"] is None:
        ours["greater_is_better"] = not str(trl["metric_for_best_model"]).endswith("loss")


def _loss(trl: TrlSettings, ours: Translation) -> None:
    loss_type = trl.choice("loss_type", _LOSSES)
    ours["loss.type"] = _LOSSES[loss_type]
    ours["loss.reward_std"] = "sample"
    ours["loss.importance_cap"] = _importance_cap(trl, ours)
    if loss_type == "bnpo":
        ours.note("loss_type bnpo averages over the tokens of the whole update here, as dapo does.")
    if loss_type == "cispo":  # TRL's epsilon_high is then the bound itself, and there is no lower one
        bound = trl.number("epsilon_high") or _DEFAULT_CISPO_BOUND
        if bound <= 1:
            raise UserError(f"epsilon_high = {bound} caps every weight of loss_type cispo. It must be above 1.")
        ours["loss.epsilon"] = 1.0
        ours["loss.epsilon_high"] = bound - 1


def _importance_cap(trl: TrlSettings, ours: Translation) -> float | None:
    if not trl["use_vllm"] or not trl["vllm_importance_sampling_correction"]:
        return None
    if "vllm_importance_sampling_mode" in trl.given:
        trl.choice("vllm_importance_sampling_mode", ["token_truncate"])
    else:
        ours.note("vllm_importance_sampling_mode is token_truncate here, not TRL's default.")
    return trl["vllm_importance_sampling_cap"] or trl["vllm_importance_sampling_clip_max"]


def _generation(trl: TrlSettings, ours: Translation) -> None:
    ours["rollout.engine"] = "auto" if trl["use_vllm"] else "local"
    ours["rollout.max_staleness"] = 0
    ours["rollout.max_completion_length"] = trl.count("max_completion_length")
    ours["rollout.top_k"] = max(0, trl.number("top_k"))
    if trl["use_vllm"]:
        ours.note("use_vllm: vLLM is taken if it is installed and there is a GPU; else the local engine.")
    if trl["max_tool_calling_iterations"] is not None:
        ours["episodes.max_turns"] = trl.count("max_tool_calling_iterations") + 1

    stops = defaultdict[str, list[Any]](list)
    for name, value in trl.mapping("generation_kwargs").items():
        if name not in _STOPS:
            raise UserError(f"generation_kwargs: {name} is not supported. These are: {', '.join(_STOPS)}.")
        stops[_STOPS[name]] += value if isinstance(value, list) else [value]
    for key, values in stops.items():
        ours[key] = values


def _precision(trl: TrlSettings, ours: Translation) -> None:
    if trl["bf16"]:
        ours["precision"] = "bf16"
    elif trl["fp16"]:
        ours["precision"] = "fp16"
    elif trl["bf16"] is None:
        ours["precision"] = "auto"
    else:
        ours["precision"] = "fp32"


def _loading(trl: TrlSettings, ours: Translation) -> None:
    quantization = {
        "load_in_4bit": trl["load_in_4bit"],
        "load_in_8bit": trl["load_in_8bit"],
        "bnb_4bit_quant_type": trl["bnb_4bit_quant_type"],
        "bnb_4bit_use_double_quant": trl["use_bnb_nested_quant"],
    }
    for name, value in trl.mapping("model_init_kwargs").items():
        if value is None:  # TRL's scripts pass every option, set or not
            continue
        if name in ("revision", "trust_remote_code"):
            ours[f"loading.{name}"] = value
        elif name == "quantization_config":
            quantization = value or quantization
        elif name in _DTYPE_KEYWORDS:
            if not str(value).endswith("float32"):
                ours.note(f"model_init_kwargs: {name} has no effect; {REASONS[name]}.")
        elif name in _SPEED_KEYWORDS:
            ours.note(f"model_init_kwargs: {name} has no effect.")
        elif value:
            raise UserError(f"model_init_kwargs: {name} is not supported. {_LOAD_IT_YOURSELF}")
    for name, value in quantization_settings(quantization).items():
        ours[f"loading.{name}"] = value


def _lora(trl: TrlSettings, ours: Translation) -> None:
    if not trl["use_peft"]:
        unused = [name for name in trl.given if name.startswith("lora_") and name in DEFAULTS]
        if unused:
            ours.note(f"{', '.join(unused)}: no effect without use_peft, as in TRL.")
        return
    ours["lora.rank"] = trl.count("lora_r")
    ours["lora.alpha"] = trl["lora_alpha"]
    ours["lora.target_modules"] = trl["lora_target_modules"]
    ours["lora.modules_to_save"] = trl["lora_modules_to_save"]
    ours["lora.use_rslora"] = trl["use_rslora"]
    ours["lora.use_dora"] = trl["use_dora"]
    if not trl["lora_target_modules"]:
        ours.note("With no lora_target_modules, every linear layer but the head is adapted.")


def _data(trl: TrlSettings, ours: Translation) -> None:
    # TRL leaves a string prompt as it is. open-r1's script, whose settings these two are, makes it a user's turn.
    ours["data.chat"] = bool(trl["dataset_prompt_column"] or trl["system_prompt"])
    if trl["dataset_name"] and trl.choice("eval_strategy", _STRATEGIES["eval"]) != "no":
        ours["data.eval_split"] = trl["dataset_test_split"]
    if trl["max_prompt_length"]:
        ours.note("max_prompt_length: longer prompts are counted and left out, not cut.")


def _rewards(trl: TrlSettings, ours: Translation) -> None:
    names = trl.names("reward_funcs")
    rewards = [_reward(name) for name in names]
    if trl["reward_model_name_or_path"]:
        rewards.insert(0, {"classifier": trl["reward_model_name_or_path"]})
    ours["rewards"] = rewards
    replaced = [name for name in names if name in _OPEN_R1_REWARDS]
    if replaced:
        ours.note(f"reward_funcs: TRL's and our functions stand in for open-r1's {', '.join(replaced)}.")


def _reward(name: str) -> Any:
    """The item of `rewards` for one name in `reward_funcs`."""
    if name in _TRL_REWARDS:
        return f"trl.rewards:{name}"
    if name in _OPEN_R1_REWARDS:
        return _OPEN_R1_REWARDS[name]
    if ":" in name:
        return name
    if "." in name:
        module, _, function = name.rpartition(".")
        return f"{module}:{function}"
    raise UserError(f"reward_funcs: give {name!r:.60} to GRPOTrainer as a function, or name it as module.function.")


def _reports(trl: TrlSettings, ours: Translation) -> None:
    names = [name for name in trl.names("report_to") if name != "none"]
    ours["report_to"] = [name for name in names if name in _TRACKERS]
    others = [name for name in names if name not in _TRACKERS]
    if others:
        ours.note(f"report_to: {', '.join(others)} left out. There are wandb and tensorboard.")
    if trl["log_completions"]:
        ours["num_completions_to_print"] = trl["num_completions_to_print"] or 2
    else:
        ours["num_completions_to_print"] = 0
