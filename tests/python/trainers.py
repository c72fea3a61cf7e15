"""What the tests of the trainers' callbacks share."""

import os

import torch
import torch.distributed as dist
from torch import nn

KINDS = {
    "hook": {"density": 0.1, "adapt_optimizer": True},
    "updates": {"density": 0.1, "send": "updates"},
    "gradients": {"density": 0.1, "send": "gradients", "adapt_optimizer": True},
}


class Killed(Exception):
    pass


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(20, 30), nn.BatchNorm1d(30), nn.Linear(30, 1))

    def forward(self, inputs, labels):
        return {"loss": (self.layers(inputs)[:, 0] - labels).square().mean()}


def rows(count=64):
    inputs = torch.randn(count, 20, generator=torch.Generator().manual_seed(1))
    return [{"inputs": row, "labels": 5 * row[0]} for row in inputs]


class Stream(torch.utils.data.IterableDataset):
    first = 0

    def __iter__(self):
        return iter(rows()[self.first :])


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).tolist()


def as_under_torchrun():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ |= {"TORCHELASTIC_RUN_ID": "test", "MASTER_PORT": "1", "OMP_NUM_THREADS": "1"}
