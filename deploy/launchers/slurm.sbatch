#!/usr/bin/env bash
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=2
#
# Plans once, then trains on every node. Submit it from the folder of train.py, with MESHPLAN_SERVER
# and its credentials exported. For GPUs:
#   DEVICE=h100-80gb RANKS_PER_NODE=8 sbatch --gpus-per-node=8 --cpus-per-task=32 slurm.sbatch
set -euo pipefail

ranks=${RANKS_PER_NODE:-2}
plan=plan-$SLURM_JOB_ID.pb

meshplan plan train.py:example --cluster "${DEVICE:-cpu}:${SLURM_JOB_NUM_NODES}x$ranks" \
  --label "job=$SLURM_JOB_ID" --output "$plan"

# This script runs on the first node. The port differs between jobs that share it.
# Since Slurm 22.05, srun does not take the job's --cpus-per-task by itself.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit \
  torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "$ranks" \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" \
  --rdzv-endpoint "$(hostname):$((20000 + SLURM_JOB_ID % 10000))" train.py "$plan"
