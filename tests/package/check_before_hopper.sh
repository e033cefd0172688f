#!/usr/bin/env bash
# usage: check_before_hopper.sh NVCC
# Compiles for Ampere the code that differs there, whatever the build's own architectures are.
set -euo pipefail

nvcc=$1
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Between them, these use every function that has such a branch.
for source in src/points/cuda/{sample,scatter_add}.cu src/attention/mra/cuda/primitives.cu \
  tests/package/mbarrier_wait.cu; do
  "$nvcc" -std=c++17 -arch=sm_80 -Werror=all-warnings -Isrc -MMD -MF "$work/${source##*/}.d" \
    -cubin -o "$work/out.cubin" "$source"
done
for file in $(grep -r -l -E '__CUDA_ARCH__ *[<>]' src); do
  grep -q -F "$file" "$work"/*.d || { echo "no source in $0 includes $file" >&2 && exit 1; }
done
