# Dr. GRPO (arXiv 2503.20783), with the settings of the Qwen-Math run in examples/qwen2.5-math-1.5b.sh in
# sail-sg/understand-r1-zero at d757bfc, and the defaults of its trainer, Oat. That script runs on 8 GPUs. Its published
# score was not reproduced here: this file has run only on a tiny model.
#
# It departs from the script in these ways:
# - The data is a Hub copy of MATH, in place of the repository's math_12k folder, and only its test split is evaluated.
# - The instruction is ours, and math-verify checks the answer, boxed or not.
# - A cut-off response is scored like any other, where the script gives it 0.
# - A mini-batch holds whole groups.
model: Qwen/Qwen2.5-Math-1.5B
output_dir: runs/dr-grpo
max_steps: 1875  # 20 epochs of 12,000 problems
save_steps: 100
save_total_limit: 2
eval_steps: 16
data:
  path: nlile/hendrycks-MATH-benchmark
  prompt_column: problem
  system_prompt: Work the problem out, then give the result in \boxed{}.
  max_prompt_length: 1024
  eval_split: test
rewards:
  - grpo.rewards:math_answer
rollout:
  group_size: 8
  prompts_per_step: 128
  max_completion_length: 3000
  max_staleness: 0
  eval_temperature: 0
loss:
  type: dr_grpo
  scale_rewards: none
  importance_cap: null
optim:
  learning_rate: 1.0e-6
  adam_beta2: 0.95
  num_mini_batches: 8  # of 128 responses
  activation_checkpointing: true
