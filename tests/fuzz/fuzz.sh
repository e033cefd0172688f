#!/usr/bin/env bash
# usage: fuzz.sh PROGRAM SECONDS [READER...]
# Fuzzes each reader from small valid files. An input that breaks one is kept in this folder.
set -euo pipefail

program=$(realpath "$1") seconds=$2 findings=$PWD
readers=("${@:3}")
((${#readers[@]} > 0)) || readers=(safetensors shards npy text ply pcd pts las off xyz extxyz kitti tu linqs edges)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

ply_header='element vertex 3\nproperty float x\nproperty float y\nproperty float z
element face 1\nproperty list uchar int vertex_indices\nend_header\n'
pcd_header='FIELDS x y z _ rgb h\nSIZE 4 2 8 1 4 1\nTYPE F I F U F U\nCOUNT 1 1 1 2 1 2
WIDTH 2\nHEIGHT 1\nPOINTS 2\nDATA'
zeros() { printf '\\0%.0s' $(seq "$1"); }
one='\0\0\0\0\0\0\xf0\x3f'
las_scales=$one$one$one$(zeros 72)
shard() { echo "\\x38$(zeros 7)"'{"'"$1"'":{"dtype":"I16","shape":[2],"data_offsets":[0,4]}}  abcd'; }
declare -A seeds=(
  [shards]='{"metadata":{},"weight_map":{"a":"a.safetensors","b":"b.safetensors"}}'"\f$(shard a)\f$(shard b)"
  [pcd]="$pcd_header ascii\n1 2 3 0 0 4.2108e+06 7 8\nnan 5 6 0 0 0 9 9\n"
  [pcd_binary]="$pcd_header binary\n%044d"
  [pcd_compressed]="$pcd_header binary_compressed\n\5\0\0\0\x2c\0\0\0\0A\xe0\x22\0"
  [pts]='2\n1 2 3 -16 52 70 64\n4 5 6 -19 58 76 67\n1\n7.5 8 9 0 1 2 3\n'
  [las]="LASF$(zeros 20)\1\2$(zeros 68)\xe3\0\xe3$(zeros 7)\3\x22\0\2$(zeros 23)$las_scales%068d"
  [las_extra_bytes]="LASF$(zeros 20)\1\4$(zeros 68)\x77\1\x6d\2\0\0\1\0\0\0\6\x20$(zeros 25)$las_scales\
$(zeros 20)\1$(zeros 129)LASF_Spec$(zeros 7)\4\0\xc0$(zeros 35)\3\1height$(zeros 182)%032d"
  [ply_strips]='ply\nformat ascii 1.0\nelement vertex 4\nproperty float x\nproperty int64 y\nproperty bool z
element tristrips 1\nproperty list int int vertex_indices\nend_header\n0 0 0\n1 0 0\n0 1 0\n1 1 true\n6 0 1 2 3 -1 0\n'
  [off_concave]='OFF\n5 1 0\n0 0 0\n2 1 0\n4 0 0\n4 4 0\n0 4 0\n5 0 1\n2 3 4\n'
  [xyz_text]='id,x,y,z,label\n#1,5400000.01,2,3,"car, parked"\n#2,4,5,06,#ff0000\n'
  [edges_dicts]="%% sym\n# u v time\n0 1 5 {}\n1 2 6 {'weight': np.float64(2.0), 'a': (1, 'b')}\n"
  [safetensors]='\x54\0\0\0\0\0\0\0{"__metadata__":{"k":"v"},"a":{"dtype":"I16","shape":[2,1],"data_offsets":[0,4]}}   abcd'
  [npy]="\x93NUMPY\1\0\x3c\0{'descr': '<i2', 'fortran_order': False, 'shape': (2, 1), }\nabcd"
  [text]='\xef\xbb\xbfna\xc3\xafve\r\ntext\n'
  [ply]="ply\nformat ascii 1.0\n${ply_header}0 0 0\n1 0 0\n0 1 0\n3 0 1 2\n"
  [ply_binary]="ply\nformat binary_little_endian 1.0\n${ply_header}%036d\3\0\0\0\0\1\0\0\0\2\0\0\0"
  [off]='OFF\n# a square\n4 1 0\n0 0 0\n1 0 0\n1 1 0\n0 1 0\n4 0 1 2 3\n'
  [xyz]='scan\n"x [m]";y;z;class\n1.5;2e3;-3;tree\n4;nan;6;road\n'
  [extxyz]='1\nLattice="1 0 0 0 1 0 0 0 1" Properties=species:S:1:pos:R:3:a:L:1:Z:I:1 energy=1 stress={1 2 3 4 5 6} b=[[1],[2]] c\nH 0 0 1d0 T 1\n'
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
