# shellcheck shell=bash disable=SC2034,SC2154
# Environments from conda-forge, in the user's cache. Part of lib.sh.

# GCC 14 is the newest that CUDA 12 takes. With this sysroot, programs run on glibc 2.28.
conda_libraries=(
  gxx=14 binutils sysroot_linux-64=2.28 ccache jq
  cli11 cppzmq icu libabseil libboost-devel libhwy libprotobuf nlohmann_json prometheus-cpp spdlog
  zeromq zlib
)
conda_tools=(benchmark cmake eigen gmock gtest libcurl ninja python=3.13)
# What CUDA 12 has compiled runs with the drivers of both 12 and 13.
conda_packaging=(cuda-nvcc=12.9 'patchelf>=0.19')

micromamba_url=https://github.com/mamba-org/micromamba-releases/releases/download/2.9.0-0/micromamba-linux-64
micromamba_sha256=366cd9cd8be14df1ab8ed50352a82111082a36686b2d389fdb79a92c3fafb3e3

# download URL FILE
download() {
  if command -v curl >/dev/null; then
    curl --fail --silent --show-error --location --output "$2" "$1"
  elif command -v wget >/dev/null; then
    wget --no-verbose --output-document "$2" "$1"
  else
    die "it takes curl or wget to download $1"
  fi
}

# Prints the path of the user's micromamba, or else of one that it has downloaded.
find_micromamba() {
  command -v micromamba && return
  local program=$cache/micromamba url=${THRESHER_MICROMAMBA_URL:-$micromamba_url}
  if [[ ! -x $program ]]; then
    say "Downloading $url"
    download "$url" "$program.part" ||
      die "put micromamba on the PATH, or set THRESHER_MICROMAMBA_URL to a copy of that file"
    sha256sum --check --status <<<"$micromamba_sha256 $program.part" ||
      die "what $url gave does not have the SHA-256 $micromamba_sha256"
    chmod +x "$program.part"
    mv "$program.part" "$program"
  fi
  echo "$program"
}

# need_conda NAME PACKAGE...: makes the environment $cache/NAME, unless it has those packages.
need_conda() {
  local prefix=$cache/$1 packages=("${@:2}") micromamba
  [[ $(uname -sm) == "Linux x86_64" ]] ||
    die "conda-forge is used only on x86-64 Linux; install the libraries in docs/reference/install.md, and set THRESHER_DEPS=system"
  mkdir -p "$cache"
  (
    flock 9 || true # Some shared file systems have no locks.
    [[ $(cat "$prefix/installed" 2>/dev/null) == "${packages[*]}" ]] && exit
    micromamba=$(find_micromamba) || exit
    say "Installing into $prefix: ${packages[*]}"
    rm -rf "$prefix"
    "$micromamba" create --yes --quiet --root-prefix "$cache/mamba" --prefix "$prefix" \
      --override-channels --channel conda-forge "${packages[@]}" >&2 || exit
    echo "${packages[*]}" >"$prefix/installed"
  ) 9>"$prefix.lock"
}

need_conda_python() { need_conda "python$1" "python=$1" pip; }

need_conda_packaging() { need_conda packaging "${conda_libraries[@]}" "${conda_packaging[@]}"; }

# use_conda NAME: builds with that environment, whatever else the user has activated.
use_conda() {
  local prefix=$cache/$1
  export PATH=$prefix/bin:$PATH CMAKE_PREFIX_PATH=$prefix CC=$prefix/bin/gcc CXX=$prefix/bin/g++
  export CUDAHOSTCXX=$CXX
  unset CFLAGS CPPFLAGS CXXFLAGS LDFLAGS CPATH CPLUS_INCLUDE_PATH LIBRARY_PATH PYTHONHOME
  # PyTorch would otherwise load the system's C++ runtime first, which may be too old.
  mkdir -p "$prefix/runtime"
  ln -sf ../lib/libstdc++.so.6 "$prefix/runtime/"
  export LD_LIBRARY_PATH=$prefix/runtime${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
}
