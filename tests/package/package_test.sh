#!/usr/bin/env bash
# Installs a build, moves it, and builds a user's project, the docs' program and the example against
# it: package_test.sh BUILD_DIRECTORY
set -euo pipefail
here=$(dirname "$0")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# build PROJECT [CMAKE OPTION...]
build() {
  cmake -S "$work/$1" -B "$work/$1/build" -G Ninja --fresh "${@:2}"
  cmake --build "$work/$1/build"
}

# snippet LANGUAGE
snippet() { sed -n "/^\`\`\`$1\$/,/^\`\`\`\$/{/^\`\`\`/!p}" "$here/../../docs/reference/client.md"; }

cmake --install "$1" --prefix "$work/staged" >/dev/null
mv "$work/staged" "$work/prefix"
"$work/prefix/bin/thresher" --version
cp -r "$here" "$work/user"
cp -r "$here/../../examples/mlp" "$work/mlp"
mkdir "$work/docs"
snippet cmake >"$work/docs/CMakeLists.txt"
snippet cpp >"$work/docs/main.cc"

build user -DCMAKE_PREFIX_PATH="$work/prefix" -DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON
[[ $("$work/user/build/user") == "1 sent: -4" ]]
build mlp -DCMAKE_PREFIX_PATH="$work/prefix"
"$work/mlp/build/train_mlp" --help >/dev/null

# CMake also looks beside the programs on the PATH, and so finds the build tree.
PATH=$1/bin:$PATH build docs
grep -qxF "thresher_DIR:PATH=$1" "$work/docs/build/CMakeCache.txt"
[[ $("$work/docs/build/my_program") == "sent -4, kept 3" ]]
