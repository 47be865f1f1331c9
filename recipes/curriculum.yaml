# Sums of two to seven digits, with a curriculum that prefers the lengths that the model sometimes gets right.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/curriculum
max_steps: 16
save_steps: 0
eval_steps: 4
data:
  path: builtin:mixed_sums
  eval_size: 180
curriculum:
  sampler: learnability
  parameters:
    digits: {min_value: 2, max_value: 7, integer: true}
rewards:
  - grpo.rewards:math_answer
rollout:
  group_size: 8
  prompts_per_step: 8
  max_completion_length: 32
optim:
  learning_rate: 1.0e-5
