#!/usr/bin/env bash
# Installs a build, moves it, and builds copies of a user's project and of the example against it:
# package_test.sh BUILD_DIRECTORY
set -euo pipefail
here=$(dirname "$0")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

cmake --install "$1" --prefix "$work/staged" >/dev/null
mv "$work/staged" "$work/prefix"
"$work/prefix/bin/thresher" --version
cp -r "$here" "$work/user"
cp -r "$here/../../examples/mlp" "$work/mlp"
for project in user mlp; do
  cmake -S "$work/$project" -B "$work/$project/build" -G Ninja -DCMAKE_PREFIX_PATH="$work/prefix"
  cmake --build "$work/$project/build"
done
[[ $("$work/user/build/user") == "1 sent: -4" ]]
"$work/mlp/build/train_mlp" --help >/dev/null
