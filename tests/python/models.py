"""Models and checks that the hook's tests share."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import thresher.torch

# So small that the test models have several buckets.
BUCKETS = {"bucket_cap_mb": 0.002}
# torch.compile refuses buckets below 1 MB.
COMPILABLE = {"bucket_cap_mb": 1}


class Net(nn.Module):
    """Its parameters are not declared in the order of use, so DDP rebuilds its buckets."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Linear(48, 5)
        self.convolution = nn.Conv2d(4, 3, 3)
        self.branch = nn.Linear(48, 48)
        self.body = nn.Linear(48, 48)

    def forward(self, images, branch=True):
        hidden = self.body(self.convolution(images).flatten(1)).tanh()
        if branch:
            hidden = hidden + self.branch(hidden)
        return self.head(hidden).float().square().mean()


class Probe(nn.Module):
    """The gradient of each parameter is the matching input."""

    def __init__(self, *dtypes, size=200):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(size, dtype=dtype) for dtype in dtypes)

    def forward(self, *gradients):
        return sum(
            (w * g.to(w)).float().sum() for w, g in zip(self.weights, gradients, strict=True)
        )


def batch(rank, step):
    generator = torch.Generator().manual_seed(1000 * rank + step)
    return torch.randn(8, 4, 6, 6, generator=generator)


def noise(seed, size=200):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed))


def hooked(module, ddp_options=None, **options):
    model = DistributedDataParallel(module, **BUCKETS | (ddp_options or {}))
    options = {"density": 0.01, "wire": "fp32", "timeout": 60, "adapt_optimizer": False, **options}
    return model, thresher.torch.register(model, **options)


def gradients(module):
    """Copies, with zeros where there is none."""
    return {
        name: torch.zeros_like(p) if p.grad is None else p.grad.clone()
        for name, p in module.named_parameters()
    }


def gather(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_same_on_all_ranks(value):
    for other in gather(value):
        assert_same_bits(other, value)


class Books:
    """Checks conservation: results applied + residuals held = mean gradients fed in."""

    def __init__(self, module):
        self.twin = copy.deepcopy(module)  # Finds this rank's own gradients, outside DDP.
        self.applied = gradients(module)

    def feed(self, *inputs):
        self.twin(*inputs).backward()

    def apply(self, module):
        for name, gradient in gradients(module).items():
            self.applied[name] += gradient

    def mean_fed(self):
        return _mean(gradients(self.twin))

    def check(self, hook):
        state = hook.state_dict()
        if state["num_slices"] == 1:
            held = _mean(state["residuals"])
        else:
            held = hook.portable.state_dict()["residuals"]
        assert any(residual.any() for residual in held.values())
        for name, fed in self.mean_fed().items():
            owed = fed - held[name]
            torch.testing.assert_close(self.applied[name].cpu(), owed, rtol=1e-4, atol=1e-6)


def _mean(tensors):
    ranks = gather({name: tensor.cpu() for name, tensor in tensors.items()})
    return {name: sum(each[name] for each in ranks) / len(ranks) for name in tensors}
