# grpo sac --config recipes/pendulum_physics.yaml: one policy for pendulums of many masses and lengths.
env: Pendulum-v1
output_dir: runs/pendulum_physics
total_steps: 12000
eval_steps: 1000
eval_episodes: 32
curriculum:
  sampler: learnability
  num_batch: 2
  parameters:
    m: {min_value: 0.5, max_value: 2.0}
    l: {min_value: 0.5, max_value: 2.0}
