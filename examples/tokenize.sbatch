#!/usr/bin/env bash
#SBATCH --job-name=mtk
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --requeue
#
# Tokenize a folder as a Slurm array, then commit. With mtk's environment active, on a node that has a network:
#
#   mtk fetch --only video
#   array=$(SHARDS=64 sbatch --parsable --array=0-63 --gpus=1 tokenize.sbatch cosmos /data/clips /data/tokens)
#   sbatch --dependency=afterok:$array tokenize.sbatch cosmos /data/clips /data/tokens
#
# A task that is pre-empted or run again goes on from its last shard. Further arguments go to mtk.
set -euo pipefail

tokenizer=$1 sources=$2 table=$3
shift 3
export MTK_HUB_OFFLINE=true

if [[ -n ${SLURM_ARRAY_TASK_ID:-} ]]; then
    # Not SLURM_ARRAY_TASK_COUNT, which is smaller when only the failed tasks are submitted again.
    step=(--shard "$SLURM_ARRAY_TASK_ID/${SHARDS:?set it to the size of the whole array}")
else
    step=(--commit)
fi
exec mtk "$tokenizer" tokenize "$sources" --out "$table" "${step[@]}" "$@"
