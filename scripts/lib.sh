# shellcheck shell=bash
# Shared by the scripts here: installing what is missing, and building.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

build_packages=(
  ccache cmake g++ ninja-build pkg-config
  cppzmq-dev libabsl-dev libcli11-dev libhwy-dev libprotobuf-dev libspdlog-dev libzmq3-dev
  prometheus-cpp-dev protobuf-compiler zlib1g-dev
  dataset-fashion-mnist jq libbenchmark-dev libeigen3-dev libgmock-dev libgtest-dev nlohmann-json3-dev
)

say() { printf '== %s\n' "$*" >&2; }

die() {
  printf '%s: %s\n' "$0" "$*" >&2
  exit 1
}

# Installs those of the given Debian packages that are missing. Elsewhere, lists them.
need_packages() {
  if ! grep -qsx 'ID=debian' /etc/os-release; then
    say "This is not Debian. Make sure that you have the equivalents of these packages:"
    printf '%s\n' "$*" | fold -s -w 100 >&2
    return
  fi
  local package missing=() as_root=()
  for package; do
    if [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) != installed ]]; then
      missing+=("$package")
    fi
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    command -v sudo >/dev/null || die "as root, run: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  say "Installing ${missing[*]}"
  "${as_root[@]}" apt-get update -qq >&2
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

# configure DIRECTORY [CMAKE OPTION...]
configure() {
  local generator=()
  [[ -f $1/CMakeCache.txt ]] || generator=(-G Ninja)
  cmake -S . -B "$1" "${generator[@]}" --log-level=WARNING "${@:2}" >&2
}

# build DIRECTORY [TARGET...]
build() {
  local targets=("${@:2}")
  cmake --build "$1" --parallel "$(nproc)" --target "${targets[@]:-all}" >&2
}

# Lets every clone and build directory share ccache's entries.
export CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1
