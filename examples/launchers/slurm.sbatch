#!/usr/bin/env bash
# Train the digits example under Slurm, with the aggregator beside it on the first node.
# From the top of the repository, on a shared file system, with the environment active:
#
#   sbatch examples/launchers/slurm.sbatch
#
# Add your partition, account and GPUs, and leave the first node a CPU and some memory for the
# aggregator. If the time limit ends the job, `aggregator run ROOT` scores what had finished.
#
#SBATCH --job-name=digits
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=00:15:00
#SBATCH --open-mode=append
set -euo pipefail

# A requeued job keeps its id, so its new attempts supersede the old ones.
export ROOT=${ROOT:-evals/digits-$SLURM_JOB_ID}
export RANKS_PER_NODE=${RANKS_PER_NODE:-2}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))} # jobs can share a node
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR

# Not under srun, where it would be a step that competes with the job's for the CPUs.
aggregator watch "$ROOT" &
watcher=$!
trap 'kill "$watcher" 2>/dev/null || true; wait' EXIT

# Single quotes, so that each node reads its own SLURM_NODEID.
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" bash -c '
    exec torchrun --nnodes="$SLURM_JOB_NUM_NODES" --node-rank="$SLURM_NODEID" \
        --nproc-per-node="$RANKS_PER_NODE" \
        --master-addr="$MASTER_ADDR" --master-port="$MASTER_PORT" \
        examples/train_digits.py "$ROOT"'

# `watch` gives no verdict. This scores what it has not reached, and its status is the job's.
kill "$watcher" || true
aggregator run "$ROOT" --wait 180
