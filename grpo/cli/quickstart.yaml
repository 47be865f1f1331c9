# Teaches a small model to add, in a few minutes on two CPU cores. It is what runs with no settings.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/quickstart
max_steps: 16
save_steps: 0
data:
  path: builtin:sums
  eval_size: 200
rewards:
  - grpo.rewards:math_answer
rollout:
  group_size: 8
  prompts_per_step: 8
  max_completion_length: 16
optim:
  learning_rate: 1.0e-5
