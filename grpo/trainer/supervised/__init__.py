"""Training on a fixed data set: `grpo sft` and `grpo train-reward`. Each is an `Objective` under one trainer."""
