#!/usr/bin/env bash
# Prints a list of conda-forge packages, one a line. All come from the sections of environment.yml.
set -euo pipefail

# The packages from the line that matches $1 to the one that matches $2.
between() {
  sed -n "/$1/,/$2/s/^  - \([^ ]*\).*/\1/p" "$(dirname "${BASH_SOURCE[0]}")/../../environment.yml"
}

case ${1:-} in
  cpu) between '^dependencies:' '# Build' ;;
  gpu)
    # The newest LibTorch for CUDA was built with an older gRPC, so it decides the other versions.
    echo 'libtorch=2.10.*=cuda*'
    between '# Server' '# Python client' | cut -d = -f 1
    printf '%s\n' python googleapis-common-protos # The build takes Google's protos from it.
    ;;
  # These are removed after the build, and Python would go with pip.
  build) between '# Build' '# Tests' | grep -vx -e pip ;;
  *) echo "usage: $0 cpu|gpu|build" >&2 && exit 2 ;;
esac
