# open-r1's demo, with the settings of recipes/Qwen2.5-1.5B-Instruct/grpo/config_demo.yaml in huggingface/open-r1 on
# 8 GPUs, and the defaults of TRL 0.18.0, which it pins. No published score was reproduced here: this file has run only
# on a tiny model.
#
# It departs from the demo in these ways:
# - The system prompt is ours, and asks for the same format. The format must cover the whole response.
# - Accuracy reads the `answer` column, not the worked `solution`, and takes an answer that is not LaTeX too.
# - Tokens are averaged over the whole step. TRL 0.18 averages each micro-batch alone (its `bnpo`).
# - Prompts over the limit are left out, not cut. Nothing is pushed to the Hub or sent to wandb.
model: Qwen/Qwen2.5-1.5B-Instruct
output_dir: runs/open-r1
seed: 42
num_train_epochs: 1
save_steps: 100
save_total_limit: 1
data:
  path: open-r1/OpenR1-Math-220k
  prompt_column: problem
  system_prompt: |-
    Work the problem out before you answer. Lay your reply out like this, with each tag on a line of its own:
    <think>
    your working
    </think>
    <answer>
    your result
    </answer>
  max_prompt_length: 512
rewards:
  - grpo.rewards:math_answer
  - function: grpo.rewards:format_check
    options: {pattern: '<think>\n.*\n</think>\n<answer>\n.*\n</answer>'}
  - function: grpo.rewards:tag_count
    options: {tags: ["<think>\n", "\n</think>\n", "\n<answer>\n", "\n</answer>"]}
rollout:
  group_size: 16
  prompts_per_step: 32  # 8 GPUs x 16 responses x 4 accumulated batches, in groups of 16
  max_completion_length: 1024
  max_staleness: 0
loss:
  type: dapo
  beta: 0.04
  reward_std: sample
  importance_cap: null
optim:
  learning_rate: 2.0e-5
  lr_scheduler_type: cosine
  warmup_ratio: 0.1
  activation_checkpointing: true
