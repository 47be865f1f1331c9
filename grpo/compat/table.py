"""What becomes of each of TRL's settings. The manual's table is generated from this."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

# TRL's name: our key, and TRL's default.
RENAMED: dict[str, tuple[str, Any]] = {
    "output_dir": ("output_dir", None),
    "seed": ("seed", 42),
    "run_name": ("run_name", None),
    "save_total_limit": ("save_total_limit", None),
    "ddp_timeout": ("ddp_timeout", 1800),
    "push_to_hub": ("push_to_hub", False),
    "hub_model_id": ("hub_model_id", None),
    "hub_private_repo": ("hub_private_repo", None),
    "metric_for_best_model": ("metric_for_best_model", None),
    "greater_is_better": ("greater_is_better", None),
    "load_best_model_at_end": ("load_best_model_at_end", False),
    "reward_weights": ("reward_weights", None),
    "num_generations": ("rollout.group_size", 8),
    "num_generations_eval": ("rollout.num_generations_eval", None),
    "max_completion_length": ("rollout.max_completion_length", 512),
    "temperature": ("rollout.temperature", 1.0),
    "top_p": ("rollout.top_p", 1.0),
    "top_k": ("rollout.top_k", 0),
    "beta": ("loss.beta", 0.0),
    "epsilon": ("loss.epsilon", 0.2),
    "epsilon_high": ("loss.epsilon_high", None),
    "entropy_coef": ("loss.entropy_coef", 0.0),
    "scale_rewards": ("loss.scale_rewards", "group"),
    "importance_sampling_level": ("loss.importance_sampling_level", "token"),
    "use_bias_correction_kl": ("loss.use_bias_correction_kl", True),
    "mask_truncated_completions": ("loss.mask_truncated_completions", False),
    "multi_objective_aggregation": ("loss.multi_objective_aggregation", "sum_then_normalize"),
    "learning_rate": ("optim.learning_rate", 1e-6),
    "weight_decay": ("optim.weight_decay", 0.0),
    "adam_beta1": ("optim.adam_beta1", 0.9),
    "adam_beta2": ("optim.adam_beta2", 0.999),
    "adam_epsilon": ("optim.adam_epsilon", 1e-8),
    "max_grad_norm": ("optim.max_grad_norm", 1.0),
    "num_iterations": ("optim.num_iterations", 1),
    "activation_checkpointing": ("optim.activation_checkpointing", None),
    "gradient_checkpointing": ("optim.activation_checkpointing", None),
    "shuffle_dataset": ("data.shuffle_dataset", True),
    "chat_template_kwargs": ("data.chat_template_kwargs", None),
    "max_prompt_length": ("data.max_prompt_length", None),
    "model_name_or_path": ("model", None),
    "model_revision": ("loading.revision", None),
    "trust_remote_code": ("loading.trust_remote_code", False),
    "dataset_name": ("data.path", None),
    "dataset_config": ("data.subset", None),
    "dataset_train_split": ("data.split", "train"),
    "dataset_streaming": ("data.streaming", False),
    "dataset_prompt_column": ("data.prompt_column", None),
    "system_prompt": ("data.system_prompt", None),
    "chat_template": ("data.chat_template", None),
}

# Settings that `translation.py` works out together: what they become, then each name with TRL's default.
COMBINED: dict[str, dict[str, Any]] = {
    "`rollout.prompts_per_step` and `optim.num_mini_batches`, for the ranks that were launched": {
        "per_device_train_batch_size": 8,
        "gradient_accumulation_steps": 1,
        "steps_per_generation": None,
        "generation_batch_size": None,
    },
    "`max_steps` or `num_train_epochs`": {"max_steps": -1, "num_train_epochs": 3.0},
    "`optim.lr_scheduler_type` (linear, cosine or constant) and its warm-up": {
        "lr_scheduler_type": "linear",
        "warmup_steps": 0,
        "warmup_ratio": None,
    },
    "`optim.optimizer`: AdamW, in 32 or 8 bits": {"optim": "adamw_torch_fused"},
    "`loss.type`: grpo, dapo, dr_grpo or cispo; bnpo becomes dapo": {"loss_type": "dapo"},
    "`rollout.engine`, and `loss.importance_cap`": {
        "use_vllm": False,
        "vllm_importance_sampling_correction": True,
        "vllm_importance_sampling_mode": "sequence_mask",
        "vllm_importance_sampling_clip_max": 3.0,
        "vllm_importance_sampling_cap": None,
    },
    "`rollout.stop_strings` and `rollout.stop_token_ids`; its other keys are refused": {"generation_kwargs": None},
    "`episodes.max_turns`": {"max_tool_calling_iterations": None},
    "`precision`": {"bf16": None, "fp16": False},
    "`save_steps`, `eval_steps` and their strategies; `data.eval_split`": {
        "save_strategy": "steps",
        "save_steps": 500,
        "eval_strategy": "no",
        "eval_steps": None,
        "dataset_test_split": "test",
    },
    "`resume`, from the newest checkpoint in `output_dir`": {"resume_from_checkpoint": None},
    "`report_to` (wandb, tensorboard), and `num_completions_to_print`": {
        "report_to": "none",
        "log_completions": False,
        "num_completions_to_print": None,
    },
    "`rewards`": {"reward_funcs": None, "reward_model_name_or_path": None},
    "`loading`": {
        "model_init_kwargs": None,
        "load_in_4bit": False,
        "load_in_8bit": False,
        "bnb_4bit_quant_type": "nf4",
        "use_bnb_nested_quant": False,
    },
    "`lora`": {
        "use_peft": False,
        "lora_r": 16,
        "lora_alpha": 32,
        "lora_target_modules": None,
        "lora_modules_to_save": None,
        "use_rslora": False,
        "use_dora": False,
    },
}

# Settings that have no effect here, and get a note: the reason, then the names.
NOTED = {
    "speed and memory are managed here": """
        attn_implementation auto_find_batch_size bf16_full_eval bnb_4bit_quant_storage cache_implementation
        activation_checkpointing_kwargs gradient_checkpointing_kwargs liger_kernel_config pad_to_multiple_of tf32
        fp16_full_eval torch_compile torch_compile_backend torch_compile_mode torch_empty_cache_steps use_cache
        use_liger_kernel use_liger_loss use_transformers_continuous_batching transformers_continuous_batching_config
        use_transformers_paged dataloader_drop_last dataloader_in_order dataloader_multiprocessing_context
        dataloader_num_workers dataloader_persistent_workers dataloader_pin_memory dataloader_prefetch_factor
        length_column_name per_device_eval_batch_size eval_accumulation_steps eval_do_concat_batches
        eval_use_gather_object batch_eval_metrics""",
    "master weights are fp32, and `precision` sets the rest": "dtype torch_dtype cast_lm_head_to_fp32",
    "devices and sharding follow the launch file": """
        accelerator_config average_tokens_across_devices ddp_backend ddp_broadcast_buffers ddp_bucket_cap_mb
        ddp_find_unused_parameters ddp_static_graph deepspeed ds3_gather_for_generation fsdp fsdp_config
        ignore_bias_buffers local_rank parallelism_config use_cpu""",
    "vLLM servers are started and sized under `rollout.vllm`": """
        vllm_device vllm_enable_sleep_mode vllm_gpu_memory_utilization vllm_group_port vllm_max_model_length
        vllm_max_model_len vllm_mode vllm_model_impl vllm_server_base_url vllm_server_host vllm_server_port
        vllm_server_timeout vllm_tensor_parallel_size""",
    "every step is logged, in the run folder": """
        debug disable_tqdm include_for_metrics include_num_input_tokens_seen log_completions_hub_repo log_level
        log_level_replica log_multimodal log_on_each_node log_unique_prompts logging_dir logging_first_step
        logging_nan_inf_filter logging_steps logging_strategy project skip_memory_metrics trackio_bucket_id
        trackio_space_id trackio_static_space_id""",
    "a held-out set is also evaluated before and after training": """
        do_eval do_predict do_train eval_delay eval_on_start prediction_loss_only""",
    "checkpoints are whole, a signal saves one, and no run is overwritten": """
        enable_jit_checkpoint overwrite_output_dir save_on_each_node save_only_model save_safetensors""",
    "early stopping always goes on from the logged evaluations, and no other callback's state is saved": """
        restore_callback_states_from_checkpoint""",
    "the model is pushed once, when training ends": "hub_always_push hub_strategy",
    "dropout is always off": "disable_dropout lora_dropout",
    "`seed` decides all that is random": "data_seed full_determinism",
    "every column reaches the rewards": "label_names remove_unused_columns",
}

# Settings that we lack, each with TRL's default. Any other value is an error.
LACKING: dict[str, Any] = {
    "delta": None,
    "top_entropy_quantile": 1.0,
    "off_policy_mask_threshold": None,
    "use_adaptive_entropy": False,
    "entropy_coef_min": 0.0,
    "entropy_coef_max": 1.0,
    "entropy_coef_delta": 0.005,
    "entropy_target": 0.2,
    "sapo_temperature_neg": 1.05,
    "sapo_temperature_pos": 1.0,
    "vespo_k_pos": 2.0,
    "vespo_k_neg": 3.0,
    "vespo_lambda_pos": 3.0,
    "vespo_lambda_neg": 2.0,
    "sync_ref_model": False,
    "ref_model_mixup_alpha": 0.6,
    "ref_model_sync_steps": 512,
    "router_aux_loss_coef": None,
    "min_p": None,
    "repetition_penalty": 1.0,
    "vllm_structured_outputs_regex": None,
    "vllm_importance_sampling_clip_min": None,
    "lr_scheduler_kwargs": None,
    "optim_args": None,
    "optim_target_modules": None,
    "label_smoothing_factor": 0.0,
    "neftune_noise_alpha": None,
    "train_sampling_strategy": "random",
    "ignore_data_skip": False,
    "lora_target_parameters": None,
    "lora_task_type": "CAUSAL_LM",
    "hub_revision": None,
    "hub_token": None,
}

# What to do instead, for some of those.
ADVICE = {
    "hub_token": "Set HF_TOKEN or run `hf auth login`, so that no token is stored with the run.",
    "hub_revision": "Pass `revision` to trainer.push_to_hub.",
}

DEFAULTS = {name: default for name, (_, default) in RENAMED.items()}
DEFAULTS |= {name: default for names in COMBINED.values() for name, default in names.items()}
REASONS = {name: reason for reason, names in NOTED.items() for name in names.split()}


def _pointers() -> dict[str, str]:
    fates = {name: f"is {key} here" for name, (key, _) in RENAMED.items()}
    fates |= {name: f"goes into {result}" for result, names in COMBINED.items() for name in names}
    fates |= {name: f"is not needed: {reason}" for name, reason in REASONS.items()}
    fates |= dict.fromkeys(LACKING, "is not supported")
    return {name: f"TRL's {name} {fate}. See docs/trl.md." for name, fate in fates.items()}


# What to tell someone who gives a name of TRL's where ours are read.
POINTERS = _pointers()


def as_markdown() -> str:
    """The table at the end of docs/trl.md."""
    same_name = defaultdict(list)
    other_name = []
    for name, (key, _) in RENAMED.items():
        section, _, our_name = key.rpartition(".")
        if our_name != name:
            other_name.append(_row([name], f"`{key}`"))
        elif section:
            same_name[f"The same name, under `{section}`"].append(name)
        else:
            same_name["The same name"].append(name)
    rows = ["| TRL | Here |", "| --- | --- |"]
    rows += [_row(names, place) for place, names in same_name.items()]
    rows += other_name
    rows += [_row(names, result) for result, names in COMBINED.items()]
    rows += [_row(sorted(names.split()), f"A note: {reason}") for reason, names in NOTED.items()]
    rows.append(_row(LACKING, "An error, unless it is at TRL's default"))
    return "\n".join(rows)


def _row(names: Iterable[str], fate: str) -> str:
    listed = ", ".join(f"`{name}`" for name in names)
    return f"| {listed} | {fate} |"


if __name__ == "__main__":
    print(as_markdown())
