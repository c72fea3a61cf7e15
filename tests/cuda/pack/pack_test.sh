#!/usr/bin/env bash
# Makes a pack, moves it, and runs it without the checkout, as the machine that it is for would.
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/../../../scripts/lib.sh"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

scripts/gpu-check --pack "$work/made"
need_pack_venv
pip_install accelerate msgpack numpy pytest 'torch==2.11.*' transformers
cd "$work"
mv made pack
[[ -z $(find pack -type l) ]] || die "the pack has links"
gunzip --keep pack/bin/*.gz
[[ -x pack/bin/train_cuda ]] || die "the example cannot be run once it is unpacked"
libraries=$(ldd pack/bin/{gpu_bench,gpu_test,train_cuda} pack/python/thresher/*.so | grep -F '=>')
if grep -vF "=> $work/pack/" <<<"$libraries" | grep -vE '^\s*lib(c|gcc_s|m|resolv|stdc\+\+)\.so'; then
  die "the pack takes those libraries from this machine"
fi
env pack/libc/ld-linux* --library-path pack/libc pack/bin/gpu_test --help >/dev/null

run() { env -i HOME="$work" PATH="$venv/bin:/usr/bin:/bin" CUDA_VISIBLE_DEVICES= pack/run "$@"; }
# says REGEX
says() { grep -qE "$1" results/summary.txt || die "the summary does not match '$1'"; }

run --cpu
says '^== hook on cpu.*: passed'
says '^== trainer on cpu.*: passed'
says '^validation loss'
says '^ +1000000 +[0-9.]+$'
says '^== tests: skipped, as asked'

run --cpu replica study
says '^1M +attach +[0-9.]+ '
says '^attach-embedded +[0-9.]+ +[0-9]+ '

for stage in tests topk; do
  if run $stage >/dev/null; then die "$stage passed without a GPU"; fi
  says "could not run whole.*--skip $stage"
  grep -q 'cannot run: .*GPU' results/$stage.log
  run $stage --skip $stage >/dev/null
done
if run tset 2>/dev/null; then die "a stage that does not exist passed"; fi
