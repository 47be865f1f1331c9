# QLoRA on a 7B model, sized for one GPU of 24 GB. docs/models.md has the arithmetic; this has not been run on a GPU.
# Needs pip install '.[qlora]'.
model: Qwen/Qwen2.5-7B-Instruct
output_dir: runs/qlora-7b
max_steps: 300
save_steps: 25
save_total_limit: 2
precision: bf16
data:
  path: openai/gsm8k
  subset: main
  prompt_column: question
  system_prompt: Solve the problem step by step, and put the final answer in \boxed{}.
  max_prompt_length: 512
rewards:
  - grpo.rewards:math_answer
rollout:
  group_size: 8
  prompts_per_step: 8
  max_completion_length: 1024
  memory_gb: 6
optim:
  optimizer: adamw_8bit
  warmup_steps: 10
  tokens_per_micro_batch: 8192
  activation_checkpointing: true
loading:
  quantization: nf4
lora:
  rank: 16
