#!/usr/bin/env bash
# Submits slurm.sbatch on the cheapest nodes that finish the job in time. Each partition is named
# after its kind of device. The arguments are those of `meshplan choose`:
#   submit.sh --steps 20000 --deadline 12h --offer h100-80gb:8x8=2.5 --offer a100-80gb:16x8=1.2
set -euo pipefail

rows=$(meshplan choose train.py:example --json "$@")
# The time limit leaves half as much again as was predicted, and five minutes to start.
row=$(jq -r '.[0] | [(.cluster | split(":")[0]), .nodes, (.cluster | split("x")[-1]),
                     (.seconds * 1.5 / 60 + 5 | ceil)] | @tsv' <<<"$rows")
IFS=$'\t' read -r device nodes ranks minutes <<<"$row"

gpus=()
[[ $device == cpu ]] || gpus=("--gpus-per-node=$ranks")
DEVICE=$device RANKS_PER_NODE=$ranks sbatch --partition="$device" --nodes="$nodes" "${gpus[@]}" \
  --time="$minutes" "$(dirname "$0")/slurm.sbatch"
