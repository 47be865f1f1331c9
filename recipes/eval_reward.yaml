# grpo eval-reward --config recipes/eval_reward.yaml
# A reward model on RewardBench's preference pairs, beside the baseline of taking the longer response.
# For your own pairs, add --data.path pairs.jsonl; for a quick look, --data.eval_size 200.
model: Skywork/Skywork-Reward-V2-Qwen3-0.6B
output_dir: runs/rewardbench
compare:
  - grpo.rewards:length
data:
  path: allenai/reward-bench
