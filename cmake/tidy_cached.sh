#!/usr/bin/env bash
# usage: tidy_cached.sh BUILD_FOLDER CLANG_TIDY FILE [OPTION...]
# Runs clang-tidy, unless it has passed on the same command and the same contents of the file and of
# every project header that it reads.
set -euo pipefail

build=$1 tidy=$2 file=$3
key=$({
  "$tidy" --version
  cat .clang-tidy
  echo "${@:3}"
  grep -F -e "-c $(realpath "$file")\"" "$build/compile_commands.json" || true
} | sha256sum)
passed=$build/passed/${key%% *}
! sha256sum --check --status "$passed" 2>/dev/null || exit 0

mkdir -p "$build/passed"
"$tidy" --quiet --config-file=.clang-tidy "--extra-arg=-Wp,-MMD,$passed.d" "${@:3}"
# The list is a rule for make, whose backslashes xargs understands.
sed -e '1s/^[^:]*://' -e 's/\\$//' "$passed.d" | xargs sha256sum >"$passed.partial"
mv "$passed.partial" "$passed"
