# Stage 3: GRPO against the reward model. The KL term holds the policy near the warm start, whose replies that model knows.
model: runs/support-sft/final
output_dir: runs/support
max_steps: 6
save_steps: 0
data:
  path: data/messages.jsonl
  eval_size: 24
rewards:
  - name: preferred
    classifier:
      model: runs/support-reward/final
rollout:
  prompts_per_step: 4
  group_size: 8
  max_completion_length: 24
loss:
  beta: 0.05
optim:
  learning_rate: 1.0e-5
