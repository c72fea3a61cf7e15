"""thresher's two kinds of exchange. Without a shard to reach, each worker embeds one."""

from torch.nn.parallel import DistributedDataParallel

import thresher.torch
from bench.rivals.method import DENSE_BYTES, MAX_GRAD_NORM, WORKERS, Method, Setup


class Registered(Method):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.model = ddp = DistributedDataParallel(self.model, init_sync=False)
        self.hook = thresher.torch.register(
            ddp,
            compression=_compression(setup),
            max_grad_norm=MAX_GRAD_NORM,
            adapt_optimizer=False,  # The search sets its momentum and rate.
            by_node=False,
            **setup.access,
        )

    def prepare_gradients(self) -> None:
        """The hook has clipped them."""

    def density(self) -> float | None:
        return self.hook.stats.density if self.hook.stats else None

    def finish(self, steps: int) -> None:
        self.hook.close()


class Attached(Method):
    """Knobs other than the optimizer's are options of `attach`."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        options = {**setup.knobs, **setup.access}
        del options["rate"], options["momentum"]
        self.period = int(options.get("every", 2))
        self.replica = thresher.torch.attach(
            self.model, self.optimizers, compression=_compression(setup), **options
        )

    def density(self) -> float | None:
        return self.replica.stats.density / self.period if self.replica.stats else None

    def finish(self, steps: int) -> None:
        self.replica.finish(exact=False)  # The budget has no room for a whole model.
        self.replica.close()


def _compression(setup: Setup) -> float:
    """It is counted against 8 bytes a value, and leaves out an embedded shard's traffic."""
    embedded = 1 if setup.access else 2 * (WORKERS - 1) / WORKERS
    return setup.fewer * 8 / DENSE_BYTES * embedded
