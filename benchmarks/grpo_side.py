"""Runs a workload on this project's GRPOTrainer, with its default precision and micro-batch size."""

import tempfile

from benchmarks.workloads import GROUP_SIZE, Workload
from grpo import GRPOConfig, GRPOTrainer


def train(workload: Workload) -> list[dict[str, float]]:
    """Returns each step's metrics."""
    with tempfile.TemporaryDirectory() as folder:
        args = GRPOConfig(
            output_dir=folder,
            seed=workload.seed,
            max_steps=workload.steps,
            save_steps=0,
            data={"shuffle_dataset": False},
            optim={"learning_rate": workload.learning_rate},
            rollout={
                "group_size": GROUP_SIZE,
                "prompts_per_step": workload.prompts_per_step,
                "max_completion_length": workload.new_tokens,
            },
        )
        trainer = GRPOTrainer(workload.model, workload.reward, args, workload.rows)
        trainer.train()
    return trainer.state.log_history
