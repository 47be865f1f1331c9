# DAPO (arXiv 2503.14476), with the settings of recipe/dapo/run_dapo_qwen2.5_32b.sh in volcengine/verl at 03150d4.
# That script runs on 128 GPUs. Its published score was not reproduced here: this file has run only on a tiny model.
#
# It departs from the script in these ways:
# - The data is open-r1's copy of DAPO-Math-17k, the instruction is ours, and math-verify checks the answer.
# - Only rejected groups are replaced, where the script samples 1,536 prompts at a time, up to ten times. At that
#   bound this run goes on with groups that the filter would reject.
# - Prompts over the limit are left out, not cut. The guard in the advantages' divisor is 1e-4.
# - The number of steps is our choice, and there is no evaluation on AIME 2024.
model: Qwen/Qwen2.5-32B
output_dir: runs/dapo
max_steps: 300
save_steps: 5
save_total_limit: 2
data:
  path: open-r1/DAPO-Math-17k-Processed
  subset: all
  system_prompt: Work the problem out, then give the result in \boxed{}.
  max_prompt_length: 2048
rewards:
  - function: grpo.rewards:math_solution
    name: accuracy
    weight: 2  # right and wrong are +1 and -1 there, and only their distance matters
  - function: grpo.rewards:length_penalty
    options: {free_tokens: 16384, max_tokens: 20480}
rollout:
  group_size: 16
  prompts_per_step: 512
  max_completion_length: 20480
  max_staleness: 0
  group_filter: not_flat
  group_filter_reward: accuracy
  max_resamples: 14848  # 10 x 1,536, less the batch
loss:
  type: dapo
  epsilon: 0.2
  epsilon_high: 0.28
  reward_std: sample
  importance_cap: null
optim:
  learning_rate: 1.0e-6
  warmup_steps: 10
  weight_decay: 0.1
  num_mini_batches: 16  # of 32 prompts
  activation_checkpointing: true
