#!/usr/bin/env bash
# Runs a study as a Slurm array, each element with all arms of its share of the tasks:
#
#     sbatch --array=1-8 --gpus=1 --time=12:00:00 scripts/shards.sbatch paper
#     rig report runs/paper/shard-*
#
# Further arguments go to `rig run`. RIG names the program, and RUNS the folder for the shards.
# An element that ran out of time goes on when it is submitted again, with SHARDS set to the total.
#SBATCH --job-name=prefix-rig
#SBATCH --requeue
set -euo pipefail
study=${1:?name a study}
shift
shard=${SLURM_ARRAY_TASK_ID:?submit with --array=1-N}
exec "${RIG:-.venv/bin/rig}" run "$study" --shard "$shard/${SHARDS:-$SLURM_ARRAY_TASK_MAX}" \
    --out "${RUNS:-runs/$(basename "$study" .yaml)}/shard-$shard" "$@"
