"""Makes the ranks of a node one worker: each exchanges a slice of the node's mean gradient."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator

import torch
import torch.distributed as dist

import thresher
from thresher.torch import _slices
from thresher.torch._averager import Averager
from thresher.torch._group import Group
from thresher.torch._layout import RankLayout


class NodeAverager(Averager):
    def __init__(self, client: thresher.Client, layout: RankLayout, node: Group) -> None:
        super().__init__(client)
        self._layout = layout
        self._node = node
        # A bucket's `own` holds a slice of the node's mean at first, and then of the result.
        self._buckets: dict[tuple[str, ...], _slices.Bucket] = {}
        self._used: dict[str, bool] = {}
        self._reduction: dist.Work | None = None

    def push(self, sizes: dict[str, int], bucket: torch.Tensor, unused: Collection[str]) -> None:
        with self._naming_the_node():
            self._start_reduction(sizes, bucket)
        self._used |= {name: name not in unused for name in sizes}

    def wait(self) -> thresher.StepStats:
        with self._naming_the_node():
            return self._finish_step()

    def cancel(self) -> None:
        with self._naming_the_node():
            self._finish_reduction()
        self._buckets, self._used = {}, {}
        super().cancel()

    @contextlib.contextmanager
    def _naming_the_node(self) -> Iterator[None]:
        try:
            yield
        except (thresher.Error, torch.cuda.OutOfMemoryError):
            raise
        except RuntimeError as error:  # Gloo has no error type of its own.
            ranks = ", ".join(map(str, dist.get_process_group_ranks(self._node.process_group)))
            raise thresher.Error(
                f"the exchange within this node, of ranks {ranks}, failed: {error}",
                cause="rank_lost",
            ) from error

    def _start_reduction(self, sizes: dict[str, int], bucket: torch.Tensor) -> None:
        # One at a time, so that only one bucket's copy exists, while backward goes on.
        self._finish_reduction()
        tensors = bucket.split(list(sizes.values()))
        # In fp32 and divided first, so that the sum neither overflows nor loses small values.
        rows = torch.cat([self._layout.rows(each) for each in tensors], dim=1).float()
        rows /= self._node.size
        own = rows.new_empty(rows.shape[1])
        self._reduction = dist.reduce_scatter_tensor(
            own, rows.flatten(), group=self._node.process_group, async_op=True
        )
        self._buckets[tuple(sizes)] = _slices.Bucket(list(sizes.values()), bucket, own)

    def _finish_step(self) -> thresher.StepStats:
        self._finish_reduction()
        named, self._buckets = self._buckets, {}
        used, self._used = self._used, {}
        buckets = list(named.values())
        norm = _slices.norm((each.own for each in buckets), self._node, torch.float64)
        users = self._node.sum(torch.tensor(list(used.values()), dtype=torch.int32)).tolist()
        unused = {name for name, count in zip(used, users, strict=True) if count == 0}
        outcome: list[thresher.StepStats] = []

        def exchange() -> tuple[int, int]:
            outcome.append(self._exchange(named, unused, norm))
            return outcome[0].step, outcome[0].selected

        steps, selected = zip(*self._node.gather(exchange, "of this node failed"), strict=True)
        # The shards compare each slice only with the same slice of other nodes.
        if len(set(steps)) > 1:
            raise thresher.Error(
                f"the ranks of this node are at steps {steps}; load the hook's state on every rank",
                cause="mismatch",
            )
        _slices.share(buckets, self._node, skipped=outcome[0].skipped)
        vector_size = self._node.size * sum(len(each.own) for each in buckets)
        return outcome[0]._of_slices(sum(selected), self._node.size, vector_size)

    def _finish_reduction(self) -> None:
        if self._reduction is not None:
            self._reduction.wait()
            self._reduction = None
            # In the bucket's type, the client keeps back what would not fit that type.
            last = next(reversed(self._buckets.values()))
            last.own = last.own.to(last.whole.dtype)

    def _exchange(
        self, buckets: dict[tuple[str, ...], _slices.Bucket], unused: set[str], norm: float
    ) -> thresher.StepStats:
        try:
            self.client.set_gradient_norm(norm)
            for name in unused:
                self.client.mark_unused(name)
            for names, bucket in buckets.items():
                self.client.push(names, bucket.own)
            return super().wait()
        except thresher.Error as error:
            # The host of an embedded shard is the one rank that the client knows by its own number.
            if error.rank is None or error.shard is not None:
                raise
            raise thresher.Error(
                f"{error} (in this job, a rank means a whole node)",
                cause=error.cause,
                rank=error.rank,
            ) from None
