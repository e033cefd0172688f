#!/usr/bin/env bash
# usage: check_archive.sh BUILD_FOLDER LIBTORCH
# Packs a build, and uses the archive from outside the checkout as a user would.
set -euo pipefail

build=$(realpath "$1") torch=$(realpath "$2")
source=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# Runs the rest, which must fail with the first argument in its output.
fails_with() {
  if "${@:2}" >failure.log 2>&1 || ! tr -s ' \n' ' ' <failure.log | grep -qF "$1"; then
    echo "expected '${*:2}' to fail with '$1':" >&2
    cat failure.log >&2
    exit 1
  fi
}

cpack --config "$build/CPackConfig.cmake" -B packed >/dev/null
mkdir offgrid
tar -xf packed/offgrid-*.tar.gz -C offgrid --strip-components 1
cp -r "$source/examples/consumer" "$source/tests/package" .
cmake -S consumer -B consumer/build --log-level=ERROR "-DCMAKE_PREFIX_PATH=$work/offgrid;$torch"
env -u CMAKE_PREFIX_PATH cmake -S package -B package/build --log-level=ERROR \
  "-DCMAKE_PREFIX_PATH=$work/offgrid" "-DTorch_DIR=$torch/share/cmake/Torch"
# The tutorial's program is compiled into offgrid_tests, so its project is only configured here.
mkdir tutorial
blocks() { awk -v kind="$1" '/^```/ { keep = $0 == "```" kind; next } keep' "$source/docs/tutorial.md"; }
blocks cmake >tutorial/CMakeLists.txt
blocks cpp >tutorial/main.cpp
cmake -S tutorial -B tutorial/build --log-level=ERROR "-DCMAKE_PREFIX_PATH=$work/offgrid;$torch"
for project in consumer package; do
  cmake --build $project/build --parallel 2
done

env -i consumer/build/consumer
env -i offgrid/bin/train_graph --device cpu --epochs 1 --hidden 8
for program in {direct,indirect}_{offgrid,static} dropin; do
  env -i "package/build/$program"
done
env -i package/build/unlinked offgrid/lib/liboffgrid.so
fails_with 'Could not find schema' package/build/unlinked

fails_with 'but libtorch 2.3 was loaded' \
  env LD_PRELOAD=package/build/libother_release.so consumer/build/consumer
mkdir -p old/include/torch/headeronly
touch old/include/torch/library.h
printf '#define TORCH_VERSION_MAJOR 2\n#define TORCH_VERSION_MINOR 3\n' \
  >old/include/torch/headeronly/version.h
fails_with 'is 2.3. Name a matching libtorch' \
  env -u CMAKE_PREFIX_PATH cmake -S consumer -B mismatch "-DCMAKE_PREFIX_PATH=$work/offgrid;$work/old"
echo "the archive works"
