#!/usr/bin/env bash
# Submits main.py to SLURM, with a process for each GPU. The clone must be on a shared disk.
#   NODES=4 launch/slurm.sh [--dry-run] --config=codet_ovlvis_r50 --workdir=runs/lvis
# The run saves and stops shortly before TIME is up. Submit it again to queue its continuation.
# sbatch reads the rest from its own variables, such as SBATCH_PARTITION and SBATCH_ACCOUNT.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
gpus=${GPUS_PER_NODE:-8}
cpus=${CPUS_PER_GPU:-8}

task=(srun --kill-on-bad-exit=1 --cpus-per-task="$cpus")
task+=("$root/.venv/bin/ovwsod" "$@" --platform=gpu --distributed)
# In a variable, because --wrap is run by sh, which cannot read all that bash quotes.
run env OVWSOD_TASK="$(quoted "${task[@]}")" \
  sbatch --job-name="${NAME:-ovwsod}" --dependency=singleton --requeue --open-mode=append \
  --nodes="${NODES:-1}" --gpus-per-node="$gpus" --ntasks-per-node="$gpus" --cpus-per-task="$cpus" \
  --mem=0 --time="${TIME:-24:00:00}" --signal=TERM@300 \
  --export=ALL --wrap="bash -c \"\$OVWSOD_TASK\""
