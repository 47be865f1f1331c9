# GSM8K on one GPU. All weights take 25 GB with their gradients and Adam's state, so use a card of 40 GB or
# more, or add --lora.rank 16.
model: Qwen/Qwen2.5-1.5B-Instruct
output_dir: runs/gsm8k-gpu
max_steps: 300
save_steps: 50
save_total_limit: 2
eval_steps: 50
data:
  path: openai/gsm8k
  subset: main
  prompt_column: question
  system_prompt: Solve the problem step by step, and put the final answer in \boxed{}.
  eval_split: test
rewards:
  - grpo.rewards:math_answer
rollout:
  group_size: 8
  prompts_per_step: 16
  max_completion_length: 512
  eval_temperature: 0
optim:
  warmup_steps: 10
