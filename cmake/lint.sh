#!/usr/bin/env bash
# usage: lint.sh BUILD_FOLDER CLANG_VERSION JOBS [FILE...]. `./run lint` calls it.
set -euo pipefail

build=$1 version=$2 jobs=$3
cd "$(dirname "${BASH_SOURCE[0]}")/.."
files=("${@:4}")
((${#files[@]} > 0)) || mapfile -t files < <(find include src modules examples tests \
  -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu' | sort)

"clang-format-$version" --dry-run --Werror "${files[@]}"

# Runs clang-tidy with the given options on each file that standard input names.
tidy() {
  xargs -r -d '\n' -P "$jobs" -I{} cmake/tidy_cached.sh "$build" "clang-tidy-$version" {} "$@" \
    2> >(grep -v -E '^[0-9]+ warnings? generated' >&2)
}

matching() { printf '%s\n' "${files[@]}" | { grep -E "$1" || true; }; }

# Replaces each source by the unity file that includes it, if any, so that libtorch's headers are
# analysed once for all of that file's sources.
units() {
  local source unity
  mapfile -t unity < <(grep -o -P '"file": "\K.*/Unity/[^"]*' "$build/compile_commands.json")
  while read -r source; do
    grep -l -F "#include \"$(realpath "$source")\"" /dev/null "${unity[@]}" || echo "$source"
  done | sort -u
}

# clang precompiles libtorch's headers in g++'s place, which saves a third of the time or more.
lenient=(-Wno-unknown-warning-option -Wno-unused-command-line-argument) # for g++'s own options
header=CMakeFiles/offgrid_header.dir/cmake_pch.hxx.gch
command=$(ninja -C "$build" -t commands $header | tail -1)
(cd "$build" && rm -f $header &&
  eval "clang++-$version ${command#* } -fpch-instantiate-templates ${lenient[*]}") &
precompiling=$!

status=0
if grep -q '^OFFGRID_CUDA:BOOL=ON' "$build/CMakeCache.txt"; then
  # clang does not take nvcc's options, and the kernels need only these.
  toolkit=$(dirname "$(dirname "$(command -v nvcc)")")
  matching '\.cu$' | tidy -- -x cuda --cuda-host-only "--cuda-path=$toolkit" \
    -Wno-unknown-cuda-version -isystem "$toolkit/include/cccl" -include cmake/lint_cuda.h \
    -std=c++17 -Isrc || status=1
else
  mapfile -t files < <(printf '%s\n' "${files[@]}" | grep -v '/cuda_')
fi
wait $precompiling
matching '\.cpp$' | units | tidy -p "$build" "${lenient[@]/#/--extra-arg=}" \
  --checks=-bugprone-suspicious-include || status=1
((status != 0)) || echo "lint: ${#files[@]} files are clean"
exit $status
