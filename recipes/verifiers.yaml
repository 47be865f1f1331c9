# A model plays a verifiers environment. First write the rows of its task set:
#   python recipes/verifiers_tasks.py TASKSET
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/verifiers
max_steps: 16
save_steps: 0
data:
  path: verifiers.jsonl
  eval_size: 16
episodes:
  agent: recipes/verifiers_tasks.py:play
  processes: true  # off a main thread, verifiers scores every maths answer 0
  max_turns: 8
  max_turn_length: 64
rewards:
  - grpo.rewards:episode_return
rollout:
  group_size: 4
  prompts_per_step: 4
  max_completion_length: 1024
optim:
  learning_rate: 1.0e-5
