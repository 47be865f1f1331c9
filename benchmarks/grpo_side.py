"""Runs a workload on this project's GRPOTrainer, with its default precision and micro-batch size."""

import json
import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from benchmarks.limits import needed_work
from benchmarks.workloads import Workload
from grpo import GRPOConfig, GRPOTrainer
from grpo.models.hardware import DTYPES
from grpo.runtime.run_folder import RunFolder


def train(
    workload: Workload, engine: str = "local", lora_rank: int = 0, precision: str = "auto", quantization: str = "none"
) -> list[dict[str, Any]]:
    """Returns each step's metrics, and under `work` what its phases needed."""
    with tempfile.TemporaryDirectory() as folder:
        args = GRPOConfig(
            output_dir=folder,
            seed=workload.seed,
            max_steps=workload.steps,
            save_steps=0,
            data={"shuffle_dataset": False},
            precision=precision,
            loading={"quantization": quantization},
            lora={"rank": lora_rank},
            optim={"learning_rate": workload.learning_rate},
            rollout={
                "engine": engine,
                "group_size": workload.group_size,
                "prompts_per_step": workload.prompts_per_step,
                "max_completion_length": workload.new_tokens,
            },
        )
        trainer = GRPOTrainer(workload.model, workload.reward, args, workload.rows, callbacks=workload.callbacks)
        trainer.train()
        config = AutoConfig.from_pretrained(workload.model)
        itemsize = DTYPES[RunFolder(folder).facts()["precision"]].itemsize
        logs = sorted(Path(folder, "rollouts").iterdir())
        work = [needed_work(config, _responses(log), itemsize) for log in logs]
    return [step | {"work": own} for step, own in zip(trainer.state.log_history, work, strict=True)]


def _responses(log: Path) -> list[tuple[list[int], list[int]]]:
    return [(row["prompt_ids"], row["completion_ids"]) for row in map(json.loads, log.read_bytes().splitlines())]
