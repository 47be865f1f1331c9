#!/bin/bash
# sbatch --nodes 4 --time 24:00:00 launch/slurm.sh --config recipes/gsm8k_gpu.yaml --output_dir /shared/runs/mine
#
# Submit it from grpo's folder, with the environment active. Each node runs RANKS_PER_NODE ranks. The first node's
# other GPUs get vLLM servers; for more than that, set rollout.ray or rollout.vllm.urls (docs/scaling.md).
#
# Ten minutes before the time limit, the run saves and the job requeues itself, up to MAX_REQUEUES times.
# If an update and a save take longer than that, ask for more: sbatch --signal B:USR1@1800 ...
#SBATCH --job-name=grpo
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600
set -euo pipefail

# What each node runs. Slurm kills what is left of a task once the task ends, so the task outlasts the ranks, even if
# their launcher does not: `cat` ends only when the last of them has closed its output.
launch_ranks() {
    set -o pipefail
    trap : TERM
    accelerate launch --machine_rank "$SLURM_NODEID" "$@" | (trap '' TERM && exec cat)
}

stop_and_requeue() {
    echo "The time limit is near, so the run saves and stops."
    wants_requeue=true
    scancel --signal=TERM "$SLURM_JOB_ID" || true  # to the nodes' processes, and not to this script
}

wants_requeue=false
trap stop_and_requeue USR1
trap 'wants_requeue=false' TERM  # cancelled, or preempted, after which Slurm requeues by itself

# After a signal the launcher waits this many seconds, and not 30, before it leaves with the store that the ranks share.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-3600}
leader=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# In the background, since bash runs no trap while it waits for a command in the foreground.
srun --kill-on-bad-exit bash -c "$(declare -f launch_ranks)"'; launch_ranks "$@"' grpo \
    --config_file "${LAUNCH_FILE:-launch/multi_node.yaml}" \
    --deepspeed_multinode_launcher standard \
    --num_machines "$SLURM_JOB_NUM_NODES" \
    --num_processes "$((SLURM_JOB_NUM_NODES * ${RANKS_PER_NODE:-4}))" \
    --main_process_ip "$leader" \
    --main_process_port "$((20000 + SLURM_JOB_ID % 10000))" \
    recipes/grpo.py --resume true "$@" &
step=$!

while kill -0 "$step" 2> /dev/null; do
    wait "$step" || true  # a trap cuts it short
done
status=0
wait "$step" || status=$?

if ((status != 0)) && $wants_requeue; then
    if ((${SLURM_RESTART_COUNT:-0} < ${MAX_REQUEUES:-100})); then
        echo "Requeueing job $SLURM_JOB_ID, which will go on from the last checkpoint."
        scontrol requeue "$SLURM_JOB_ID"
    else
        echo "Not requeueing: the job has reached MAX_REQUEUES. Submit it again to go on."
    fi
fi
exit "$status"
