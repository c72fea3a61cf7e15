#!/usr/bin/env bash
# collect.sh PROGRAM ROOT: makes ROOT a file system that holds thresher and all that it loads.
set -euo pipefail
program=$1 root=$2
umask 022

install -D --strip "$program" "$root/usr/bin/thresher"
install -D -m 644 "$(dirname "$0")/../../LICENSE" "$root/usr/share/doc/thresher/LICENSE"

listing=$(ldd "$program")
if grep 'not found' <<<"$listing" >&2; then exit 1; fi
mapfile -t libraries < <(grep -o '/[^ ]*' <<<"$listing")
for library in "${libraries[@]}"; do install -D "$library" "$root$library"; done

# The libraries' licences, and the records by which scanners know their versions. dpkg lists a file
# under either /lib or /usr/lib.
mapfile -t packages < <(
  dpkg-query --search "${libraries[@]}" "${libraries[@]/#//usr}" 2>/dev/null |
    sed '/^diversion/d; s/: .*//' | sort -u
)
((${#packages[@]})) || exit 0
for package in "${packages[@]%:*}"; do
  licence=/usr/share/doc/$package/copyright
  if [[ -f $licence ]]; then install -D -m 644 "$licence" "$root$licence"; fi
done
mkdir -p "$root/var/lib/dpkg"
dpkg-query --status "${packages[@]}" >"$root/var/lib/dpkg/status"
install -D -m 644 /etc/os-release "$root/etc/os-release"
