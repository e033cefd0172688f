#!/usr/bin/env bash
# usage: fuzz.sh PROGRAM SECONDS [READER...]
# Fuzzes each reader from one small valid file. An input that breaks one is kept in this folder.
set -euo pipefail

program=$(realpath "$1") seconds=$2 findings=$PWD
readers=("${@:3}")
((${#readers[@]} > 0)) || readers=(safetensors npy text ply off xyz kitti tu linqs edges)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

ply_header='element vertex 3\nproperty float x\nproperty float y\nproperty float z
element face 1\nproperty list uchar int vertex_indices\nend_header\n'
declare -A seeds=(
  [safetensors]='\x54\0\0\0\0\0\0\0{"__metadata__":{"k":"v"},"a":{"dtype":"I16","shape":[2,1],"data_offsets":[0,4]}}   abcd'
  [npy]="\x93NUMPY\1\0\x3c\0{'descr': '<i2', 'fortran_order': False, 'shape': (2, 1), }\nabcd"
  [text]='\xef\xbb\xbfna\xc3\xafve\r\ntext\n'
  [ply]="ply\nformat ascii 1.0\n${ply_header}0 0 0\n1 0 0\n0 1 0\n3 0 1 2\n"
  [ply_binary]="ply\nformat binary_little_endian 1.0\n${ply_header}%036d\3\0\0\0\0\1\0\0\0\2\0\0\0"
  [off]='OFF\n# a square\n4 1 0\n0 0 0\n1 0 0\n1 1 0\n0 1 0\n4 0 1 2 3\n'
  [xyz]='scan\n"x [m]";y;z;class\n1.5;2e3;-3;tree\n4;nan;6;road\n'
  [kitti]='%032d'
  [tu]='1, 2\n2, 1\n\f1\n1\n2\n\f1\n-1\n\f0.5, 1\n2, 3\n4, 5\n'
  [linqs]='a\t0\t1\tcat\nb\t1\t0.5\tdog\nc\t1\t1\tcat\n\fa\tb\n\f0\n\f1\n\f2\n'
  [edges]='source,target,weight\n0,1,0.5\n99,2,1\n'
)

for reader in "${readers[@]}"; do
  mkdir "$reader"
  for seed in "${!seeds[@]}"; do
    # shellcheck disable=SC2059 # the seeds are formats
    [[ $seed != "$reader"* ]] || printf "${seeds[$seed]}" >"$reader/$seed"
  done
  OFFGRID_FUZZ_READER=$reader "$program" "$reader" "-max_total_time=$seconds" -timeout=10 \
    -malloc_limit_mb=256 -detect_leaks=0 -verbosity=0 -print_funcs=0 -print_final_stats=1 \
    "-artifact_prefix=$findings/$reader-"
done
