"""What the tests of a hub, its keeper and its followers share."""

import sys
import threading
import time

import safetensors.torch
import torch
from torch import nn

from replicas import Mlp, adamw, attach, train, weights
from testbed.processes import Hub

PROGRAM = (sys.executable, "-m", "thresher")


def start_hub(directory, *flags, **options):
    return Hub(directory / "hub", flags, program=PROGRAM, **options)


def eventually(condition, seconds=60):
    """Returns what `condition` gives, once that is true."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it has not happened in time"
        time.sleep(0.05)
    return found


def kept_step(hub, job):
    return (hub.job(job).get("kept") or {}).get("step", 0)


def pulled(hub, job, url=None):
    """The model's tensors, and what the command has said."""
    path = hub.directory.with_suffix(".safetensors")
    done = hub.run("pull", job, "--out", str(path), "--timeout=60", url=url)
    assert done.returncode == 0, done.stderr + hub.log()
    return {name: each.clone() for name, each in safetensors.torch.load_file(path).items()}, done


class Varied(Mlp):
    """With frozen, tied, strided and bf16 weights, and buffers of several types."""

    def __init__(self, seed=0):
        super().__init__(seed)
        generator = torch.Generator().manual_seed(seed)
        self.layers[0].requires_grad_(False)
        self.layers.insert(1, nn.BatchNorm1d(33))
        self.tied = self.layers[3].weight
        image = torch.randn(2, 3, 4, 5, generator=generator)
        self.image = nn.Parameter(image.contiguous(memory_format=torch.channels_last))
        self.narrow = nn.Parameter(torch.randn(5, generator=generator).bfloat16())
        self.register_buffer("mask", torch.rand(3, 2, generator=generator).t() > 0.5)
        self.register_buffer("empty", torch.zeros(0, 4))
        self.register_buffer("cache", torch.ones(3), persistent=False)

    def forward(self, inputs):
        return super().forward(inputs) + self.image.square().mean() + self.narrow.float().sum()


class Trainer(threading.Thread):
    """A worker in a thread, which trains up to `until` and then does what it is told."""

    def __init__(self, model, pause=0.005, **options):
        super().__init__(daemon=True)
        self.model, self.until, self.error = model, 10**9, None
        self._pause, self._options, self._ending = pause, options, None
        self._attached, self._resting = threading.Event(), threading.Event()
        self.start()

    def run(self):
        try:
            self._train()
        except BaseException as error:
            self.error = error
        finally:
            self._attached.set()
            self._resting.set()

    def attached(self):
        assert self._attached.wait(60)
        return self._checked()

    def rest_at(self, step):
        """Returns the shared weights, once it has got there."""
        self.until = step
        self.attached()
        eventually(lambda: self.error or (self.replica.step >= step and self._resting.is_set()))
        with self._checked().replica.shared_weights():
            return weights(self.model)

    def end(self, how="finish"):
        self._ending = how
        return self

    def ended(self):
        self.join(90)
        assert not self.is_alive()
        return weights(self._checked().model)

    def _checked(self):
        if self.error is not None:
            raise self.error
        return self

    def _train(self):
        optimizer = adamw(self.model)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
        state = {"state": {"scheduler": self.scheduler}} if self._options.get("elastic") else {}
        with attach(self.model, optimizer, **state, **self._options) as self.replica:
            self.first_step, self.first_weights = self.replica.step, weights(self.model)
            self.first_epoch = self.scheduler.last_epoch
            self._attached.set()
            while not self._ending or (self._ending == "finish" and self._has_steps_left()):
                if self._has_steps_left() or (self.until == 10**9 and not self.replica.finished):
                    self._resting.clear()
                    train(self.model, optimizer, self.replica.member, [self.replica.step])
                    self.scheduler.step()
                else:
                    self._resting.set()
                time.sleep(self._pause)
            if self._ending == "finish":
                self.replica.finish()

    def _has_steps_left(self):
        return self.replica.step < self.until < 10**9
