#!/usr/bin/env bash
# One host with any number of NVIDIA GPUs: installs what is missing, and runs main.py on all of them.
#   launch/gpu.sh [--dry-run] --config=codet_ovcoco --workdir=runs/ovcoco
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

run make --directory="$root" setup
run "$root/.venv/bin/pip" install --quiet --constraint "$root/requirements.txt" 'jax[cuda12]'
# With exec, a SIGTERM reaches the run itself.
run exec "$root/.venv/bin/ovwsod" "$@" --platform=gpu
