"""The small transformer at two sites, each sharded with FSDP2 and trained with Muon and AdamW.

The sites share no process group. Start a hub with `thresher up --dir hub`. At each site, run the
line that it prints, and then:

    torchrun --standalone --nproc-per-node 2 examples/pytorch/two_sites.py
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import thresher.torch
from common import read_text, split, start_rank
from transformer import CONTEXT, Transformer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", default="first", help="the job's name")
    parser.add_argument("--text", type=Path, help="default: the King James Bible")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=8, help="for each rank")
    args = parser.parse_args()

    device = start_rank()
    training, validation = split(torch.tensor(list(read_text(args.text))), CONTEXT)
    model = Transformer().to(device)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    hidden = [each for each in model.layers.parameters() if each.dim() == 2]
    others = [each for each in model.parameters() if each not in set(hidden)]
    optimizers = [
        torch.optim.Muon(hidden, lr=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, lr=0.01),
    ]
    schedulers = [torch.optim.lr_scheduler.LinearLR(each, 1, 0, args.steps) for each in optimizers]

    state = {"muon": schedulers[0], "adamw": schedulers[1]}
    replica = thresher.torch.attach(model, optimizers, elastic=True, job=args.job, state=state)

    def score() -> float:
        with torch.no_grad():
            return float(model(validation[:: max(1, len(validation) // 256)].to(device)))

    torch.manual_seed(hash((replica.member, dist.get_rank(), replica.step)))
    while (before := replica.step) < args.steps:
        loss = model(training[torch.randint(len(training), (args.batch_size,))].to(device))
        loss.backward()
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        replica.log(loss=loss)
        if (step := replica.step) // 100 > before // 100:
            with replica.shared_weights():
                shared = score()
            if dist.get_rank() == 0:
                print(f"step {step}  loss of the shared weights {shared:.3f}", flush=True)

    replica.finish()
    final = score()
    if dist.get_rank() == 0:
        print(f"validation loss {final:.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
