"""Runs a workload on TRL's GRPOTrainer."""

import tempfile
import time
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.workloads import Workload


class StepClock(TrainerCallback):
    """TRL generates inside its training step, so these two events span a whole one."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self.began)


def train(workload: Workload, precision: str, micro_batch: int, engine: str = "local") -> list[dict[str, float]]:
    """Returns each step's metrics."""
    clock = StepClock()
    with tempfile.TemporaryDirectory() as folder:
        args = GRPOConfig(
            output_dir=folder,
            seed=workload.seed,
            max_steps=workload.steps,
            learning_rate=workload.learning_rate,
            lr_scheduler_type="constant",
            num_generations=workload.group_size,
            max_completion_length=workload.new_tokens,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=workload.prompts_per_step * workload.group_size // micro_batch,
            shuffle_dataset=False,
            use_cpu=not torch.cuda.is_available(),
            use_vllm=engine == "vllm",
            vllm_mode="colocate",
            bf16=precision != "fp32",
            model_init_kwargs={"dtype": "bfloat16" if precision == "pure-bf16" else "float32"},
            gradient_checkpointing=False,  # on by default, which costs TRL a second forward pass
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        rows = Dataset.from_list(workload.rows)
        trainer = GRPOTrainer(workload.model, workload.reward, args, rows, callbacks=[clock, *workload.callbacks])
        trainer.train()
    logs = [log for log in trainer.state.log_history if "reward" in log]
    return [{**log, "step_time": seconds} for log, seconds in zip(logs, clock.seconds, strict=True)]
