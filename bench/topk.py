"""`torch.topk` at 1% on a GPU, to set beside gpu_bench. Takes vector sizes."""

import statistics
import sys

import torch


def milliseconds(values: torch.Tensor) -> float:
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    torch.topk(values.abs(), len(values) // 100, sorted=False)
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop))


def main() -> None:
    print(f"# {torch.cuda.get_device_name()}\n      values  torch.topk(ms)")
    for size in map(int, sys.argv[1:]):
        values = torch.randn(size, device="cuda")
        print(f"{size:12d} {statistics.median(milliseconds(values) for _ in range(15)):15.3f}")


if __name__ == "__main__":
    main()
