# A small model learns a text game of two turns, on a CPU. The held-out reward is the share of games won.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/doors
max_steps: 20
save_steps: 0
data:
  path: builtin:games
  eval_size: 128
  system_prompt: You play a game.
  few_shot:                # shows the form of an answer, in colours that the game never uses
    - prompt: The pink door hides a wolf. The grey door is safe. Which door do you open?
      completion: The grey door
episodes:
  env: grpo.envs:Doors
  max_turns: 2             # one for each room, so a turn that names no door loses
  max_turn_length: 6
rewards:
  - grpo.rewards:episode_return
rollout:
  group_size: 4
  prompts_per_step: 16     # with few games in a step, picking a sign by its place can look like a good rule
  max_completion_length: 128
  stop_strings: [" door"]  # a turn ends once it has named a door
optim:
  learning_rate: 2.0e-5
