# GSM8K on a CPU. For local files, add: --data.path train.jsonl --data.eval_path test.jsonl
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/gsm8k-cpu
max_steps: 100
save_steps: 10
save_total_limit: 2
eval_steps: 25
data:
  path: openai/gsm8k
  subset: main
  prompt_column: question
  system_prompt: Solve the problem step by step, and end with the final number.
  eval_split: test
  eval_size: 64
rewards:
  - grpo.rewards:math_answer
rollout:
  group_size: 8
  prompts_per_step: 4
  max_completion_length: 192
  temperature: 0.7
