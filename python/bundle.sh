#!/usr/bin/env bash
# bundle.sh PREFIX BUILT INSTALLED: puts the libraries that the module BUILT takes from a conda
# environment beside its copy INSTALLED, with their licences.
#
# Each library and each of its symbols gets a name of its own. So they never meet the C++ runtime,
# protobuf or ZeroMQ of another package in the process, whichever is loaded first.
set -euo pipefail
prefix=$1 built=$2 installed=$3
export PATH=$prefix/bin:$PATH
folder=$(dirname "$installed")/libs
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$folder"

listing=$(env -u LD_LIBRARY_PATH ldd "$built")
mapfile -t libraries < <(sed -n 's/.* => \(.*\) (0x.*/\1/p' <<<"$listing" | grep -F "$prefix/")
replacements=()
for library in "${libraries[@]}"; do
  name=${library##*/}
  if [[ $name == libicudata.* ]]; then
    bash "$(dirname "$0")/../scripts/stub-icu-data" "$folder/thresher-$name"
  else
    strip --strip-unneeded -o "$folder/thresher-$name" "$library"
  fi
  replacements+=(--replace-needed "$name" "thresher-$name")
  realpath --relative-to "$prefix" "$library" >>"$work/files"
done

nm --dynamic --defined-only --without-symbol-versions "$folder"/thresher-* |
  awk 'NF == 3 && $2 != "A" { print $3, "thresher_" $3 }' | sort -u >"$work/symbols"
# Unwinding stays with the system's libgcc_s, which glibc uses too. The copy serves for arithmetic.
grep -vE '^(_Unwind_|__gcc_personality|__(de)?register_frame)' "$work/symbols" >"$work/used"
for file in "$installed" "$folder"/thresher-*; do
  if [[ $file == *-libgcc_s.* ]]; then list=symbols; else list=used; fi
  patchelf --rename-dynamic-symbols "$work/$list" "$file"
  # shellcheck disable=SC2016
  if [[ $file == "$installed" ]]; then
    patchelf "${replacements[@]}" --force-rpath --set-rpath '$ORIGIN/libs' "$file"
    patchelf --add-needed libgcc_s.so.1 "$file"
  else
    patchelf "${replacements[@]}" --force-rpath --set-rpath '$ORIGIN' --set-soname "${file##*/}" "$file"
  fi
done

# The second list is of the packages that are compiled into the module.
jq -r --rawfile files "$work/files" '
  select(any(.files[]; IN($files | split("\n")[])) or
         (.name | IN("cli11", "cppzmq", "cuda-cudart-static_linux-64", "libboost-headers", "nlohmann_json")))
  | [.name + "-" + .version, .link.source] | @tsv' "$prefix"/conda-meta/*.json |
  while IFS=$'\t' read -r package source; do
    mkdir -p "$folder/licenses/$package"
    texts=$source/info/licenses
    [[ -d $texts ]] || texts=$source/share/licenses # As for GCC's libraries.
    cp -r "$texts/." "$folder/licenses/$package/"
  done
