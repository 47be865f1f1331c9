# A small model learns a task of reasoning-gym, on a CPU. First write the rows:
#   python recipes/reasoning_gym_tasks.py chain_sum '{max_terms: 2, max_digits: 2}'
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/reasoning_gym
max_steps: 16
save_steps: 0
data:
  path: reasoning_gym.jsonl
  eval_size: 64
rewards:
  - recipes/reasoning_gym_tasks.py:score_answer
rollout:
  group_size: 8
  prompts_per_step: 8
  max_completion_length: 24
optim:
  learning_rate: 1.0e-5
