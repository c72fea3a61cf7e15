# shellcheck shell=bash
# Shared by the scripts here: installing what is missing, and building.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

# Outside the checkout, since PyTorch takes gigabytes and clones can share it.
cache=${XDG_CACHE_HOME:-$HOME/.cache}/thresher

say() { printf '== %s\n' "$*" >&2; }

die() {
  printf '%s: %s\n' "$0" "$*" >&2
  exit 1
}

# shellcheck source=scripts/lib/debian.sh
source scripts/lib/debian.sh
# shellcheck source=scripts/lib/conda.sh
source scripts/lib/conda.sh
# shellcheck source=scripts/lib/data.sh
source scripts/lib/data.sh

# Where compilers and libraries come from.
case ${THRESHER_DEPS:-} in
  system | conda) deps=$THRESHER_DEPS ;;
  "") if debian_serves; then deps=system; else deps=conda; fi ;;
  *) die "THRESHER_DEPS is '$THRESHER_DEPS'; expected system or conda" ;;
esac

if [[ $deps == conda ]]; then venv=$cache/conda-venv; else venv=$cache/venv; fi
venv=${THRESHER_VENV:-$venv}
python=$venv/bin/python

# Installs what it takes to build and test the C++.
need_tools() {
  if [[ $deps == conda ]]; then
    need_conda tools "${conda_libraries[@]}" "${conda_tools[@]}"
    use_conda tools
  else
    need_packages "${build_packages[@]}"
  fi
  need_fashion_mnist
}

# Makes the Python environment. If the system's python3 has PyTorch, the environment borrows it.
need_venv() {
  if [[ $deps == system ]]; then need_packages "${python_packages[@]}"; fi
  if ! "$python" -m pip --version >/dev/null 2>&1; then
    say "Making a Python environment in $venv"
    python3 -m venv --clear "$venv"
    local site
    if site=$(python3 -c 'import os, torch; print(os.path.dirname(torch.__path__[0]))' 2>/dev/null); then
      echo "$site" >"$("$python" -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"
    fi
  fi
  pip_install 'pip>=25.1' # For dependency groups.
}

# Switches to a second environment, with the Python that scripts/gpu-check packs for.
need_pack_venv() {
  venv=$cache/pack-venv
  python=$venv/bin/python
  if ! "$python" -m pip --version >/dev/null 2>&1; then
    need_conda_python 3.12
    "$cache/python3.12/bin/python" -m venv --clear "$venv"
  fi
  pip_install 'pip>=25.1'
}

pip_install() { "$python" -m pip install --quiet --disable-pip-version-check "$@" >&2; }

# Configures build/ with the Python extension, which then imports from build/python.
configure_with_python() {
  configure build -DTHRESHER_BUILD_PYTHON=ON -DPython_EXECUTABLE="$python" \
    ${THRESHER_WERROR:+"-DTHRESHER_WERROR=$THRESHER_WERROR"} "$@"
}

# configure DIRECTORY [CMAKE OPTION...]
configure() {
  local anew=(-G Ninja --fresh)
  # CMake remembers the compiler and the libraries, which must not be mixed with the other kind.
  if [[ -f $1/CMakeCache.txt ]]; then
    local configured=system
    if grep -qF "absl_DIR:PATH=$cache/" "$1/CMakeCache.txt"; then configured=conda; fi
    if [[ $configured == "$deps" ]]; then anew=(); fi
  fi
  cmake -S . -B "$1" "${anew[@]}" --log-level=WARNING "${@:2}" >&2
}

# build DIRECTORY [TARGET...]
build() {
  local targets=("${@:2}")
  cmake --build "$1" --parallel "$(nproc)" --target "${targets[@]:-all}" >&2
}

# Two files at a time, since most tests spend much of their time waiting for other processes.
pytest_in_parallel() {
  PYTHONPATH=$PWD/build/python "$python" -m pytest --numprocesses 2 --dist loadfile "$@"
}

# With the shell's own kill, since a bare system has no program of that name.
end_jobs() {
  local job
  for job in $(jobs -pr); do kill "$job" 2>/dev/null || true; done
}

# Sanitizers of this age cannot start under the widest address randomisation of newer kernels.
without_randomisation() {
  if setarch -R true 2>/dev/null; then setarch -R "$@"; else "$@"; fi
}

# Lets every clone and build directory share ccache's entries.
export CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1
