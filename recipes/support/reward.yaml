# Stage 2: a reward model, as an adapter on the warm start. It keeps the step with the lowest held-out loss.
model: runs/support-sft/final
output_dir: runs/support-reward
batch_size: 16
eval_steps: 4
load_best_model_at_end: true
data:
  path: data/preferences.jsonl
  eval_size: 32
lora:
  rank: 8
optim:
  learning_rate: 5.0e-4
