# GPT-2 learns to finish film reviews kindly, as a classifier judges. The KL term keeps its text close to English.
model: openai-community/gpt2
output_dir: runs/sentiment
max_steps: 20
save_steps: 0
data:
  path: builtin:reviews
  eval_size: 128
rewards:
  - name: positive
    classifier:
      model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
      label: POSITIVE
      output: probability
      input: joined
rollout:
  group_size: 8
  prompts_per_step: 4
  max_completion_length: 20
loss:
  beta: 0.1
optim:
  learning_rate: 2.0e-5
