#!/usr/bin/env bash
# A Cloud TPU slice, from your own machine. docs/pods.md has the whole way.
#   TPU=my-tpu ZONE=us-east5-b launch/tpu.sh [--dry-run] VERB [arguments of main.py]
# create, install (the last commit), run, delete; or keep: all that, again after each pre-emption.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
: "${TPU:?name the slice in TPU}" "${ZONE:?name its zone in ZONE}"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

tpu() {
  run gcloud compute tpus tpu-vm "$@" --zone="$ZONE"
}

state() {
  $dry_run || gcloud compute tpus tpu-vm list --zone="$ZONE" --format='value(state)' \
    --filter="name~/nodes/$TPU\$"
}

create() {
  local flags=(--accelerator-type="${TYPE:-v5litepod-16}" --version="${RUNTIME:-v2-alpha-tpuv5-lite}")
  [[ ${SPOT:-true} == true ]] && flags+=(--spot)
  tpu create "$TPU" "${flags[@]}"
}

install() {
  run git -C "$root" archive --output="$scratch/ovwsod.tar" HEAD
  tpu scp "$scratch/ovwsod.tar" "$TPU:" --worker=all
  # The images' own Python is too old, so uv brings one.
  tpu ssh "$TPU" --worker=all --command='set -e; mkdir -p ovwsod; cd ovwsod; tar xf ../ovwsod.tar
    python3 -m pip install --quiet --target=.uv uv
    [ -d .venv ] || .uv/bin/uv venv --python=3.14
    .uv/bin/uv pip install --quiet --requirements=requirements.txt --editable=. "jax[tpu]"'
}

launch() {
  local command
  command=$(quoted ovwsod/.venv/bin/ovwsod "$@" --platform=tpu --distributed)
  tpu ssh "$TPU" --worker=all --command="exec $command"
}

keep() {
  local now status
  if [[ " $* " != *" --workdir=gs://"* ]]; then
    echo "keep needs --workdir=gs://..., since a slice's disks go with it" >&2
    return 2
  fi
  while true; do
    now=$(state)
    [[ $now =~ PREEMPTED|TERMINATED ]] && tpu delete "$TPU" --quiet && now=
    if [[ -z $now ]]; then create; fi
    install
    status=0
    launch "$@" 2>&1 | tee "$scratch/log" || status=$?
    if ((status == 0)) && ! grep -q '^stopped by SIGTERM' "$scratch/log"; then break; fi
    sleep "${SETTLE_SECONDS:-120}"
    # On a sound slice the fault is the run's own, and would only come again.
    if ((status != 0)) && [[ $(state) == READY ]]; then
      echo "the run failed; $TPU is kept, and billed, until you delete it" >&2
      return "$status"
    fi
  done
  tpu delete "$TPU" --quiet
}

case ${1:-} in
  create | install) "$1" ;;
  run) launch "${@:2}" ;;
  keep) keep "${@:2}" ;;
  delete) tpu delete "$TPU" --quiet ;;
  *) echo "usage: $0 [--dry-run] create|install|run|keep|delete [arguments]" >&2 && exit 2 ;;
esac
