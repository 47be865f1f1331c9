#!/bin/bash
# sbatch --nodes 4 launch/slurm.sh --config recipes/gsm8k_gpu.yaml --output_dir /shared/runs/mine
#
# Submit it from grpo's folder, with the environment active. Each node runs RANKS_PER_NODE ranks. The first node's
# other GPUs get vLLM servers; for more than that, set rollout.ray or rollout.vllm.urls (docs/scaling.md).
#SBATCH --job-name=grpo
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
set -euo pipefail

leader=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# A requeued job goes on from its last checkpoint. SLURM_NODEID is known only on each node.
srun --kill-on-bad-exit bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' grpo \
    --config_file "${LAUNCH_FILE:-launch/multi_node.yaml}" \
    --deepspeed_multinode_launcher standard \
    --num_machines "$SLURM_JOB_NUM_NODES" \
    --num_processes "$((SLURM_JOB_NUM_NODES * ${RANKS_PER_NODE:-4}))" \
    --main_process_ip "$leader" \
    --main_process_port "$((20000 + SLURM_JOB_ID % 10000))" \
    recipes/grpo.py --resume true "$@"
