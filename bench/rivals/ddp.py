"""Dense training and PowerSGD, as PyTorch has them."""

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from bench.exchange import peers
from bench.rivals.method import Loss, Method, Setup


class Dense(Method):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.model = DistributedDataParallel(
            self.model, init_sync=False, gradient_as_bucket_view=True
        )


class Free(Method):
    """Exchanges nothing. Its steps are timed, to stand for dense training with a free exchange."""

    period = 100

    def step(self, number: int, loss: Loss) -> None:
        super().step(number, loss)
        if number % self.period == 0:
            dist.barrier()  # Workers that share cores must be timed over the same span.


class PowerSgd(Method):
    """Vogels, Karimireddy and Jaggi, 2019, at the highest rank that fits the budget, or else 1."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        matrices = [each for each in self.parameters if each.dim() > 1]
        whole = sum(each.numel() for each in self.parameters if each.dim() == 1)
        budget = sum(each.numel() for each in self.parameters) / setup.fewer - whole
        rank = max(1, int(budget / sum(len(each) + each[0].numel() for each in matrices)))
        self.model = ddp = DistributedDataParallel(
            self.model, init_sync=False, **peers.PowerSgd.ddp_options
        )
        peers.PowerSgd(ddp, rank)
