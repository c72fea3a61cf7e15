"""What the ranks of a node or a site do together around an exchange of gradients."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ranks
import thresher
from models import Net, assert_same_bits, assert_same_on_all_ranks, batch, gradients, noise
from thresher.torch import _slices, attach
from thresher.torch._group import Group
from thresher.torch._layout import RankLayout, slice_size
from thresher.torch._model import in_bucket_order

# With three ranks, some slices are short and some are empty.
SIZES = [1, 200, 0, 4, 33]


def node_buckets(rank, results):
    """Two buckets of several tensors, whose slices are padded copies."""
    layout = RankLayout(0, 1, (0, 1, 2), rank)
    for tensors in (results[:3], results[3:]):
        own = torch.cat([layout.part_of(each) for each in tensors])
        yield _slices.Bucket(list(map(len, tensors)), torch.ones_like(torch.cat(tensors)), own)


def site_buckets(rank, results):
    """A bucket for each tensor, whose slice is a view."""
    for result in results:
        whole, width = torch.ones_like(result), slice_size(len(result), 3)
        own = slice(rank * width, (rank + 1) * width)
        yield _slices.Bucket([len(whole)], whole, whole[own].copy_(result[own]))


def shares(rank):
    group = Group(dist.group.WORLD, torch.device("cpu"))
    makers, dtypes = (node_buckets, site_buckets), (torch.float32, torch.bfloat16)
    for make, dtype, stride in itertools.product(makers, dtypes, (0, 40, 2, 1)):
        results = [torch.zeros(size, dtype=dtype) for size in SIZES]
        for each in results if stride else ():
            each[::stride] = noise(stride, len(each[::stride]))
            each[-1:] = 3
        expected = torch.cat(results)
        buckets = list(make(rank, results))
        norm = _slices.norm((each.own for each in buckets), group, torch.float64)
        assert norm == pytest.approx(expected.double().norm().item())
        _slices.share(buckets, group, skipped=False)
        assert_same_bits(torch.cat([each.whole for each in buckets]), expected)
        _slices.share(buckets, group, skipped=True)
        assert all(each.whole.isnan().all() for each in buckets)


def test_every_rank_gets_the_results_of_all_slices_at_any_density():
    ranks.run(shares, 3)


def through_both(rank):
    """A client of its own gets the gradient that DDP has averaged, in the order of memory."""

    def make():
        module = Net().to(memory_format=torch.channels_last)
        return module, DistributedDataParallel(module), torch.optim.SGD(module.parameters(), 0.1)

    options = {"density": 0.02, "wire": "fp32"}
    (first, plain, first_optimizer), (second, site, second_optimizer) = make(), make()
    sizes = {name: each.numel() for name, each in first.named_parameters()}
    with (
        thresher.Server(metrics_listen=None) as shard,
        thresher.Client(servers=shard.address, tensors=sizes, **options) as client,
        attach(site, second_optimizer, send="gradients", **options),
    ):
        for step in range(4):
            for model, optimizer in ((plain, first_optimizer), (site, second_optimizer)):
                optimizer.zero_grad()
                model(batch(rank, step)).backward()
                if model is plain:
                    client.all_reduce(
                        {n: in_bucket_order(p.grad) for n, p in first.named_parameters()}
                    )
                optimizer.step()
            assert_same_on_all_ranks(gradients(second))
            torch.testing.assert_close(gradients(second), gradients(first))
            assert 0 < sum(each.count_nonzero() for each in gradients(second).values()) < 110


def test_a_site_that_sends_gradients_gets_the_results_of_one_client():
    ranks.run(through_both, 3)
