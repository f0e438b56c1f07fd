# shellcheck shell=bash
# Sourced by the launch scripts. With --dry-run first, they print their commands and run none.

dry_run=false
if [[ ${1:-} == --dry-run ]]; then
  dry_run=true
  shift
fi
# shellcheck disable=SC2034
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# The arguments as one line that a shell reads back unchanged.
quoted() {
  printf '%q ' "$@"
}

run() {
  if $dry_run; then
    quoted "$@"
    echo
  else
    "$@"
  fi
}
