#!/usr/bin/env bash
# usage: cuda_obstacle.sh NVCC LIBTORCH [--this-machine]
# Prints, in one line, why the CUDA kernels cannot be built with this toolkit, or with --this-machine
# also why they could not run here. Prints nothing if there is no such reason.
set -uo pipefail

nvcc=$1 libtorch=$2

is_before() { [[ -n $1 && $1 != "$2" && $(printf '%s\n' "$1" "$2" | sort -V | head -1) == "$1" ]]; }

toolkit=$("$nvcc" --version | sed -n -E 's/.*release ([0-9]+\.[0-9]+).*/\1/p')
if is_before "$toolkit" 12.6; then
  echo "the CUDA toolkit is $toolkit, and offgrid needs 12.6 or newer"
  exit
fi
[[ ${3:-} == --this-machine ]] || exit 0

# Of several GPUs, a program can still choose the newest.
gpu=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null |
  grep -E '^[0-9]+\.[0-9]+$' | sort -V | tail -1)
driver=$(nvidia-smi 2>/dev/null | sed -n -E 's/.*CUDA Version: *([0-9]+\.[0-9]+).*/\1/p')
# A driver runs every runtime of its own major version. Only a wheel says which one it has.
wheel=$(sed -n -E "s/^cuda.*= '([0-9]+)\..*/\1/p" "$libtorch/version.py" 2>/dev/null)
if is_before "$gpu" 8.0; then
  echo "the GPU has compute capability $gpu, and offgrid needs 8.0 or newer"
elif [[ -n $wheel ]] && is_before "$driver" "$wheel.0"; then
  echo "the driver supports CUDA $driver, and this libtorch needs $wheel.0 or newer"
fi
