"""The DDP hooks that are compared, each behind one interface."""

# DDP compares a hook's annotations with real types, so they must not be postponed here.

import inspect
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import GradBucket
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

import thresher.torch

# The name of this option depends on PyTorch's release.
_OPTIONS = inspect.signature(DistributedDataParallel).parameters
NO_BUFFERS = "forward_sync_buffers" if "forward_sync_buffers" in _OPTIONS else "broadcast_buffers"


class Peer:
    """Stock all-reduce. Making a peer registers its hook."""

    ddp_options: dict[str, Any] = {}  # noqa: RUF012
    rounding = 1e-5  # What a step may lose for good, relative to the size of its values.
    narrow_rounding = 0.0  # Or, in place of that, relative to the L2 norm of its result.

    def __init__(self, model: DistributedDataParallel) -> None:
        model.register_comm_hook(None, default_hooks.allreduce_hook)

    def held(self, buckets: list[GradBucket]) -> list[torch.Tensor]:
        """What this rank has kept back, laid out as each bucket is."""
        return [torch.zeros(1).expand(len(bucket.buffer())) for bucket in buckets]

    def forget(self) -> None:
        """Drops what this rank has kept back. Only a peer with `narrow_rounding` needs it."""
        raise NotImplementedError

    def close(self) -> None:
        pass


class Floor(Peer):
    """No exchange, only the pass that every method with a residual needs: e += g; g = 0."""

    def __init__(self, model: DistributedDataParallel) -> None:
        self.residuals: dict[tuple[int, int], torch.Tensor] = {}
        model.register_comm_hook(self, type(self).hook)

    def hook(self, bucket: GradBucket) -> Future[torch.Tensor]:
        # In blocks, so that g is still in the cache when it is cleared.
        gradients, residuals = bucket.buffer().split(1 << 16), self.held([bucket])[0].split(1 << 16)
        for gradient, residual in zip(gradients, residuals, strict=True):
            residual += gradient
            gradient.zero_()
        done: Future[torch.Tensor] = Future()
        done.set_result(bucket.buffer())
        return done

    def held(self, buckets: list[GradBucket]) -> list[torch.Tensor]:
        keys = [(bucket.index(), len(bucket.buffer())) for bucket in buckets]
        for key in set(keys) - self.residuals.keys():
            self.residuals[key] = torch.zeros(key[1])
        return [self.residuals[key] for key in keys]


class Half(Peer):
    rounding = 2e-3

    def __init__(self, model: DistributedDataParallel) -> None:
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)


class PowerSgd(Peer):
    """PyTorch's hook for PowerSGD (Vogels, Karimireddy and Jaggi, 2019)."""

    # It starts collectives from callbacks. With several buckets their order differs between ranks,
    # and Gloo aborts.
    ddp_options = {"bucket_cap_mb_list": [1 << 20]}  # noqa: RUF012

    def __init__(self, model: DistributedDataParallel, rank: int) -> None:
        self.state = powerSGD_hook.PowerSGDState(None, rank, start_powerSGD_iter=2)
        model.register_comm_hook(self.state, powerSGD_hook.powerSGD_hook)

    def held(self, buckets: list[GradBucket]) -> list[torch.Tensor]:
        zeros = super().held(buckets)
        return [self.state.error_dict.get(number, zero) for number, zero in enumerate(zeros)]


class TopK(Floor):
    """Each rank's largest values in each bucket, with error feedback, through all-gather."""

    def __init__(self, model: DistributedDataParallel, density: float) -> None:
        self.density = density
        super().__init__(model)

    def hook(self, bucket: GradBucket) -> Future[torch.Tensor]:
        buffer, residual = bucket.buffer(), self.held([bucket])[0]
        residual += buffer
        count = max(1, int(self.density * len(buffer)))
        indices = residual.abs().topk(count, sorted=False).indices
        message = torch.stack([indices.int(), residual[indices].view(torch.int32)])
        residual[indices] = 0
        messages = [torch.empty_like(message) for _ in range(dist.get_world_size())]

        def unpack(_: object) -> torch.Tensor:
            buffer.zero_()
            for places, values in messages:
                buffer.index_add_(0, places, values.view(torch.float32), alpha=1 / len(messages))
            return buffer

        gathered: Future[Any] = dist.all_gather(messages, message, async_op=True).get_future()
        return gathered.then(unpack)


class Thresher(Peer):
    """With a shard embedded in each node, and so with encryption."""

    def __init__(self, model: DistributedDataParallel, **settings: Any) -> None:
        self.settings = settings
        self.rounding = Peer.rounding if settings.get("wire") == "fp32" else 2**-8
        self.narrow_rounding = 0.5 if "compression" in settings else 0.0
        self.names = {parameter: name for name, parameter in model.module.named_parameters()}
        self.hook = thresher.torch.register(model, by_node=False, **settings)

    def held(self, buckets: list[GradBucket]) -> list[torch.Tensor]:
        residuals = self.hook.state_dict()["residuals"]
        return [
            torch.cat([residuals[self.names[each]].flatten() for each in bucket.parameters()])
            for bucket in buckets
        ]

    def forget(self) -> None:
        state = self.hook.state_dict()
        for residual in state["residuals"].values():
            residual.zero_()
        self.hook.load_state_dict(state)

    def close(self) -> None:
        self.hook.close()


PEERS: dict[str, partial[Any]] = {
    "floor": partial(Floor),
    "gloo": partial(Peer),
    "fp16": partial(Half),
    "powersgd-1": partial(PowerSgd, rank=1),
    "powersgd-4": partial(PowerSgd, rank=4),
    "topk-0.1%": partial(TopK, density=0.001),
    **{f"thresher-{100 * d:g}%": partial(Thresher, density=d) for d in (0.001, 0.01, 0.02)},
    "thresher-100%": partial(Thresher, density=1, wire="fp32"),
    "thresher-x150": partial(Thresher, compression=150),
}


def wrap(module: torch.nn.Module, name: str) -> tuple[DistributedDataParallel, Peer]:
    kind: Any = PEERS[name].func
    options = {"init_sync": False, NO_BUFFERS: False, **kind.ddp_options}
    model = DistributedDataParallel(module, **options)
    return model, PEERS[name](model)
