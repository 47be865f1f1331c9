# Stage 1: a warm start on the help desk's past replies, good and bad.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/support-sft
batch_size: 16
data:
  path: data/replies.jsonl
  eval_size: 16
optim:
  learning_rate: 1.0e-4
  lr_scheduler_type: linear
