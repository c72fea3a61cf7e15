#!/usr/bin/env bash
# Installs the Python package in three ways, each into a clean environment outside the checkout,
# and runs an exchange there. Needs a python with build, auditwheel and patchelf on the PATH.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# try NAME REQUIREMENT
try() {
  python -m venv "$1"
  "$1/bin/pip" install --quiet "$2"
  env -u PYTHONPATH "$1/bin/python" "$root/tests/package/exchange.py"
}

# A repository of the working tree as it is, so that what is not yet committed is tested too.
mkdir source
git -C "$root" ls-files -z --cached --others --exclude-standard |
  tar -C "$root" --null --files-from - -cf - | tar -C source -xf -
git -C source init --quiet
git -C source add --all
git -C source -c user.name=test -c user.email=test@example.com commit --quiet -m test

# With the compiler, flags and relative paths of scripts/test, ccache already has the libraries.
export CCACHE_BASEDIR=$work CCACHE_NOHASHDIR=1 SKBUILD_BUILD_DIR=build TMPDIR=$work
export CXX=${CXX:-c++} CMAKE_ARGS=-DTHRESHER_WERROR=${THRESHER_WERROR:-OFF}
try from_directory ./source
try from_git "git+file://$work/source"

python -m build --outdir built source >/dev/null # Through the source distribution.
auditwheel repair --wheel-dir repaired built/*.whl 2>/dev/null
try from_wheel repaired/*.whl

extension=$(echo from_wheel/lib/python*/site-packages/thresher/_core.*.so)
[[ $(nm -D --defined-only --just-symbols "$extension") == PyInit__core ]]
# Beyond its own copies, the wheel may use only what every manylinux system has.
if ldd "$extension" | grep -F '=>' | grep -vF "$work/from_wheel/" |
  grep -vE '^\s*lib(c|dl|gcc_s|m|pthread|resolv|rt|stdc\+\+|z)\.so'; then
  echo "the wheel is not self-contained" >&2
  exit 1
fi
if command -v nvcc >/dev/null; then
  from_wheel/bin/python -c 'import thresher; assert thresher.HAS_CUDA'
fi
du -h repaired/*.whl
