"""thresher's two kinds of exchange. Without a shard to reach, each worker embeds one."""

from typing import Any

from torch.nn.parallel import DistributedDataParallel

import thresher.torch
from bench.rivals.method import DENSE_BYTES, WORKERS, Method, Setup


class Registered(Method):
    """Knobs other than the optimizer's are options of `register`, in place of the budget."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        options = _options(setup) or {"compression": _compression(setup)}
        if "bits" in options:
            options["wire"] = f"int{options.pop('bits')}"
        options.setdefault("adapt_optimizer", False)  # The search sets its momentum and rate.
        self.model = ddp = DistributedDataParallel(self.model, init_sync=False)
        self.hook = thresher.torch.register(
            ddp, max_grad_norm=self.max_grad_norm, by_node=False, **options, **setup.access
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
        options = {**_options(setup), **setup.access}
        self.period = int(options.get("every", 2))
        self.replica = thresher.torch.attach(
            self.model, self.optimizers, compression=_compression(setup), **options
        )

    def density(self) -> float | None:
        return self.replica.stats.density / self.period if self.replica.stats else None

    def finish(self, steps: int) -> None:
        self.replica.finish(exact=False)  # The budget has no room for a whole model.
        self.replica.close()


class Defaults(Method):
    """The one line and `finish()`, with no budget. Any further knobs are options of `attach`."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        options = {**_options(setup), **setup.access}
        self.replica = thresher.torch.attach(self.model, self.optimizers, **options)

    def finish(self, steps: int) -> None:
        self.replica.finish()
        self.replica.close()


def _options(setup: Setup) -> dict[str, Any]:
    return {name: value for name, value in setup.knobs.items() if name not in ("rate", "momentum")}


def _compression(setup: Setup) -> float:
    """It is counted against 8 bytes a value, and leaves out an embedded shard's traffic."""
    embedded = 1 if setup.access else 2 * (WORKERS - 1) / WORKERS
    return setup.fewer * 8 / DENSE_BYTES * embedded
