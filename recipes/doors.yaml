# A small model learns a text game of several turns, on a CPU. The held-out reward is the share of games won.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/doors
max_steps: 20
save_steps: 0
data:
  path: builtin:games
  eval_size: 64
episodes:
  env: grpo.envs:Doors
  max_turns: 3
  max_turn_length: 6
rewards:
  - grpo.rewards:episode_return
rollout:
  group_size: 4
  prompts_per_step: 8
  max_completion_length: 128
optim:
  learning_rate: 1.0e-5
