#!/usr/bin/env bash
# The `run` of a folder made by scripts/gpu-check. Exits with 0 if all that ran passed, with 77 if
# there is no GPU, and with 1 otherwise.
set -uo pipefail
cd "$(dirname "$0")" || exit
sizes=(25600000 1000000000)
passed=0 failed=0 skipped=0

start=(env "LD_LIBRARY_PATH=$PWD/lib:${LD_LIBRARY_PATH:-}")
if ! "${start[@]}" bin/thresher --version 2>/dev/null; then
  start=(libc/ld-linux* --library-path "$PWD/libc:$PWD/lib:${LD_LIBRARY_PATH:-}")
  "${start[@]}" bin/thresher --version || exit 1
fi

# stage NAME COMMAND...
stage() {
  echo "== $1"
  if "${@:2}"; then ((++passed)); else ((++failed)) && echo "== FAILED: $1"; fi
}

skip() {
  echo "== Skipped: $*"
  ((++skipped))
}

example() {
  local ready status=0
  coproc shard { exec "${start[@]}" bin/thresher serve --listen 127.0.0.1:0; }
  local shard_pid=$!
  read -r -t 30 ready <&"${shard[0]}"
  local job=(env "THRESHER_SERVERS=${ready##* }" THRESHER_WORLD_SIZE=2)
  "${job[@]}" THRESHER_RANK=1 "${start[@]}" bin/train_cuda &
  "${job[@]}" THRESHER_RANK=0 "${start[@]}" bin/train_cuda || status=1
  wait $! || status=1
  kill "$shard_pid"
  return $status
}

# With no sizes, the benchmark only names the device.
if ! "${start[@]}" bin/gpu_bench; then
  echo "== Skipped: everything, since there is no usable GPU"
  exit 77
fi

stage "GPU tests" "${start[@]}" bin/gpu_test --gtest_brief=1
stage "CUDA example" example
if command -v compute-sanitizer >/dev/null; then
  for tool in memcheck initcheck; do
    stage "compute-sanitizer $tool" compute-sanitizer --tool $tool --error-exitcode 1 \
      --target-processes all "${start[@]}" bin/gpu_test --gtest_brief=1 \
      --gtest_filter='-*Beyond32Bits*:*EveryPosition*'
  done
else
  skip "compute-sanitizer is not on the PATH"
fi
stage "Benchmark" "${start[@]}" bin/gpu_bench "${sizes[@]}"

python=(env "LD_LIBRARY_PATH=${LD_LIBRARY_PATH:-}:$PWD/lib" "PYTHONPATH=$PWD/python" python3)
if "${python[@]}" -c 'import torch; assert torch.cuda.is_available()' 2>/dev/null; then
  stage "torch.topk" "${python[@]}" python/topk.py "${sizes[@]}"
  if "${python[@]}" -c 'import pytest, thresher'; then
    stage "The hook's GPU tests" "${python[@]}" -m pytest python/test_gpu.py
  else
    skip "the hook's tests need pytest, and the Python version that the pack was built for"
  fi
else
  skip "torch.topk and the hook's tests need a PyTorch with CUDA"
fi

echo "$passed passed, $failed failed, $skipped skipped"
((failed == 0))
