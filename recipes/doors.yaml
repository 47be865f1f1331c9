# A small model learns a text game of several turns, on a CPU. The held-out reward is the share of games won.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/doors
max_steps: 12
save_steps: 0
data:
  path: builtin:games
  eval_size: 100
episodes:
  env: grpo.envs:Doors
  max_turns: 4
  max_turn_length: 8
rewards:
  - grpo.rewards:episode_return
rollout:
  group_size: 8
  prompts_per_step: 4
  max_completion_length: 192
optim:
  learning_rate: 1.0e-5
