#!/usr/bin/env bash
# usage: lint.sh BUILD_FOLDER CLANG_VERSION JOBS [FILE...]. `./run lint` calls it.
set -euo pipefail

build=$1 version=$2 jobs=$3
cd "$(dirname "${BASH_SOURCE[0]}")/.."
files=("${@:4}")
((${#files[@]} > 0)) || mapfile -t files < <(find include src modules examples tests \
  -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu' | sort)

"clang-format-$version" --dry-run --Werror "${files[@]}"

# Runs clang-tidy with the given options on each of the files that matches a pattern.
tidy() {
  printf '%s\n' "${files[@]}" | { grep -E "$1" || true; } |
    xargs -r -P "$jobs" -I{} "clang-tidy-$version" --quiet {} "${@:2}" \
      2> >(grep -v -E '^[0-9]+ warnings? generated' >&2)
}

# clang precompiles libtorch's headers in g++'s place, which saves a third of the time or more.
header=CMakeFiles/offgrid_header.dir/cmake_pch.hxx.gch
command=$(ninja -C "$build" -t commands $header | tail -1)
(cd "$build" && rm -f $header && eval "clang++-$version ${command#* } -fpch-instantiate-templates")

status=0
if grep -q '^OFFGRID_CUDA:BOOL=ON' "$build/CMakeCache.txt"; then
  # clang does not take nvcc's options, and the kernels need only these.
  toolkit=$(dirname "$(dirname "$(command -v nvcc)")")
  tidy '\.cu$' -- -x cuda --cuda-host-only "--cuda-path=$toolkit" -Wno-unknown-cuda-version \
    -isystem "$toolkit/include/cccl" -include cmake/lint_cuda.h -std=c++17 -Isrc || status=1
else
  mapfile -t files < <(printf '%s\n' "${files[@]}" | grep -v '/cuda_')
fi
tidy '\.cpp$' -p "$build" || status=1
((status != 0)) || echo "lint: ${#files[@]} files are clean"
exit $status
