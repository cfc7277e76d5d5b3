#!/usr/bin/env bash
# Builds meshplan into a new conda environment, which then needs neither sources nor compilers.
set -euo pipefail

if [[ $# -lt 2 || ($1 != cpu && $1 != gpu) ]]; then
  cat >&2 <<USAGE
usage: $0 cpu|gpu PREFIX [PACKAGE ...]

  cpu   the server, its worker, the meshplan command and the Python package
  gpu   a worker that measures on a CUDA device

PREFIX must not exist. Each PACKAGE is added from conda-forge.
USAGE
  exit 2
fi
kind=$1 prefix=$(realpath -m "$2")
shift 2
# micromamba would replace an environment that is there.
[[ ! -e $prefix ]] || { echo "$0: $prefix exists" >&2 && exit 1; }

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd -P)
build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT
mapfile -t libraries < <("$here/packages.sh" "$kind")
mapfile -t tools < <("$here/packages.sh" build)

if [[ $kind == cpu ]]; then
  target=programs components=(worker service)
else
  target=meshplan-worker components=(worker)
  export CONDA_OVERRIDE_CUDA=${CONDA_OVERRIDE_CUDA:-12.9} # The machine that builds needs no driver.
fi

micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
  "${libraries[@]}" "${tools[@]}" "$@"
export PATH=$prefix/bin:$PATH

cmake -S "$here/../.." -B "$build" -G Ninja --log-level=WARNING -DBUILD_TESTING=OFF \
  -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_FLAGS_RELEASE=-O2 -DCMAKE_CXX_COMPILER="$prefix/bin/c++" \
  -DCMAKE_PREFIX_PATH="$prefix" -DCMAKE_INSTALL_PREFIX="$prefix" -DCMAKE_INSTALL_RPATH="$prefix/lib"
# Ninja's own default ignores how much memory a compiler needs for LibTorch's headers.
cmake --build "$build" --target "$target" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"
for component in "${components[@]}"; do
  cmake --install "$build" --component "$component"
done
# On a read-only root, Python would compile the package at every start.
[[ $kind == gpu ]] || python -m compileall -q "$prefix"/lib/python3.*/site-packages/meshplan

micromamba remove --yes --quiet --prefix "$prefix" "${tools[@]%%[<=>]*}"
