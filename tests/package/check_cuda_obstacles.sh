#!/usr/bin/env bash
# Gives cmake/cuda_obstacle.sh stand-ins for nvcc, nvidia-smi and a wheel.
set -euo pipefail

script=$(dirname "${BASH_SOURCE[0]}")/../../cmake/cuda_obstacle.sh
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cat >"$work/nvcc" <<'STAND_IN'
#!/bin/sh
echo "Cuda compilation tools, release $TOOLKIT, V$TOOLKIT.88"
STAND_IN
cat >"$work/nvidia-smi" <<'STAND_IN'
#!/bin/sh
[ $# = 0 ] && echo "| NVIDIA-SMI 1.0   Driver Version: 1.0   CUDA Version: $DRIVER  |" || printf '%s\n' $GPUS
STAND_IN
chmod +x "$work"/*
echo "cuda: Optional[str] = '13.2'" >"$work/version.py"

expect() { # toolkit, GPUs, driver, a pattern for the output
  local output
  output=$(TOOLKIT=$1 GPUS=$2 DRIVER=$3 PATH=$work:$PATH "$script" nvcc "$work" --this-machine)
  [[ $output =~ $4 ]] || { echo "with $1, $2 and $3, expected '$4' but got '$output'" >&2 && exit 1; }
}

expect 12.6 8.0 13.0 '^$'
expect 12.10 '7.5 12.0' 14.1 '^$'
expect 12.4 9.0 13.0 'toolkit is 12.4'
expect 13.0 7.5 13.0 'capability 7.5'
expect 13.0 10.0 12.8 'supports CUDA 12.8.*needs 13.0'
