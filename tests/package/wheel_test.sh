#!/usr/bin/env bash
# wheel_test.sh WHEEL: installs it under the oldest and the newest Python, and uses it in a root that
# holds nothing but glibc 2.28, an old C++ runtime and that Python. The oldest also has the oldest
# PyTorch, and trains.
set -euo pipefail
wheel=$(realpath "$1")
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/../../scripts/lib.sh"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
need_conda glibc sysroot_linux-64=2.28 libgcc-ng=9 libstdcxx-ng=9 # numpy and PyTorch need these.

# bare VERSION ENVIRONMENT ARGUMENT...: runs its Python.
bare() {
  local system=$cache/glibc/x86_64-conda-linux-gnu/sysroot base=$cache/python$1
  env -i "$(command -v bwrap)" --ro-bind "$system/lib64" /lib64 --ro-bind "$cache/glibc/lib" /usr/lib64 \
    --ro-bind "$base" "$base" --ro-bind /etc/hosts /etc/hosts --proc /proc --dev /dev --tmpfs /tmp \
    --ro-bind "$2" "$2" --ro-bind "$PWD/tests/package" /tests --ro-bind /sys /sys \
    --setenv GLOO_SOCKET_IFNAME lo --setenv USER test --chdir /tmp "$2/bin/python" "${@:3}"
}

# install VERSION ENVIRONMENT REQUIREMENT...
install() {
  need_conda_python "$1"
  python=$2/bin/python
  "$python" -V >/dev/null 2>&1 || "$cache/python$1/bin/python" -m venv --clear "$2"
  pip_install "${@:3}"
  pip_install --no-deps --force-reinstall "$wheel"
}

oldest_torch=$(sed -n 's/^OLDEST = "\(.*\)"/\1/p' python/thresher/torch/_version.py)
grep -qxF "torch = [\"torch>=$oldest_torch\"]" pyproject.toml || die "pyproject.toml has another oldest PyTorch"
install 3.10 "$cache/oldest-venv" msgpack numpy pytest "torch==$oldest_torch.*"
bare 3.10 "$cache/oldest-venv" /tests/exchange.py
bare 3.10 "$cache/oldest-venv" /tests/train.py

for version in 3.11 3.12 3.15; do
  install "$version" "$work/$version" msgpack numpy
  bare "$version" "$work/$version" /tests/exchange.py
done
bare 3.15 "$work/3.15" -c 'import thresher; assert thresher.HAS_CUDA'

# Nothing in it may meet another package's libraries.
package=$work/3.12/lib/python3.12/site-packages/thresher
exported=$(nm --dynamic --defined-only "$package"/_core.*.so "$package"/libs/thresher-* |
  awk 'NF == 3 && $2 != "A" && $3 !~ /^thresher_/ { print $3 }' | sort -u)
[[ $exported == PyInit__core ]] || die "the wheel exports $exported"
compgen -G "$package/libs/licenses/zeromq-*/*" >/dev/null || die "the wheel lacks its libraries' licences"
du -h "$wheel"
