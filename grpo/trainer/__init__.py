"""The GRPO learner and the loop around it."""
