# Teaches a small vision-language model to count the circles in a picture, in a few minutes on a CPU. See docs/images.md.
model: HuggingFaceTB/SmolVLM-256M-Instruct
output_dir: runs/circles
max_steps: 20
save_steps: 0
loading:
  processor_kwargs:  # one tile at half the usual side, which is a quarter of the work
    do_image_splitting: false
    max_image_size: {longest_edge: 256}
    size: {longest_edge: 256}
    image_seq_len: 16
data:
  path: builtin:circles
  prefill: " "  # the model then starts with a digit, so there is no format to learn
  eval_size: 96
rewards:
  - grpo.rewards:math_answer
rollout:
  group_size: 32
  prompts_per_step: 12
  max_completion_length: 2
  stop_strings: ["0", "1", "2", "3", "4", "5", "6", "7", "8", "9"]  # the first digit is the answer
lora:
  rank: 16
loss:
  entropy_coef: 0.1  # keeps the model trying every number
optim:
  learning_rate: 2.0e-4
  lr_scheduler_type: linear
