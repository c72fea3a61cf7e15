"""Steps that one worker skips, or that raise, while the other workers take them."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ranks
from models import assert_same_bits, assert_same_on_all_ranks
from replicas import Mlp, adamw, attach, batch, train, weights

# With no delay, a worker that is one step late blocks the others at once.
TIGHT = {"density": 0.3, "timeout": 20}
KINDS = {
    "updates": TIGHT | {"every": 1, "delay": 0},
    "clipped updates": TIGHT | {"every": 1, "delay": 0, "max_grad_norm": 1},
    "gradients": TIGHT | {"send": "gradients"},
}
OVERFLOWS = (0, 4, 5, 11)  # The first step, two in a row, and the last.


class Wrapper(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner = inner

    def step(self):
        self.inner.step()


def one(model):
    return [adamw(model)]


def two(model):
    first, *others = model.parameters()
    return [torch.optim.AdamW(each, lr=0.01) for each in ([first], others)]


def fused(model):
    return [adamw(model, fused=True)]


def wrapped(model):
    return [Wrapper(adamw(model))]


def overflowing_loop(model, optimizers, replica, overflows, *, clips=False, scaler_step=None):
    """The ranks meet in every iteration. Yields the iterations that moved this rank's weights."""
    scaler = torch.amp.GradScaler("cpu")
    for step in range(12):
        before = nn.utils.parameters_to_vector(model.parameters())
        model.zero_grad()
        scaler.scale(model(batch(dist.get_rank(), step))).backward()
        if overflows and step in OVERFLOWS:
            list(model.parameters())[step % 2].grad.view(-1)[0] = torch.inf
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        if clips:
            nn.utils.clip_grad_value_(model.parameters(), 1)
        for optimizer in optimizers:
            (scaler_step or type(scaler).step)(scaler, optimizer)
        scaler.update()
        assert replica.step == step + 1
        dist.barrier()
        after = nn.utils.parameters_to_vector(model.parameters())
        assert after.isfinite().all()
        if not torch.equal(before, after):
            yield step
    assert scaler.get_scale() == 2 ** (12 if overflows else 16)


def stays_aligned(rank, kind):
    cases = [(make, False) for make in (one, two, fused, wrapped)]
    for make, attaches_inner in [*cases, (wrapped, True)]:
        optimizers = make(model := Mlp())
        given = optimizers[0].inner if attaches_inner else optimizers
        with attach(model, given, **KINDS[kind]) as replica:
            moved = list(overflowing_loop(model, optimizers, replica, rank == 1))
            if kind == "gradients":
                assert moved == [step for step in range(12) if step not in OVERFLOWS]
                assert_same_on_all_ranks(weights(model))
            replica.finish()
        assert_same_on_all_ranks(weights(model))


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_that_one_workers_scaler_skips_counts(kind):
    ranks.run(stays_aligned, 2, kind)


def clips_the_overflow_away(rank):
    for make in (one, two, fused):
        optimizers = make(model := Mlp())
        with attach(model, optimizers, **KINDS["gradients"]) as replica:
            assert list(overflowing_loop(model, optimizers, replica, rank == 1, clips=True))
            assert_same_on_all_ranks(weights(model))


def test_gradients_keep_the_weights_equal_if_clipping_has_hidden_the_overflow():
    ranks.run(clips_the_overflow_away, 2)


def skips_in_a_site(rank, kind):
    """One rank of the first site overflows after DDP has averaged, and so skips by itself."""
    sites = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    model = DistributedDataParallel(Mlp(), process_group=sites[rank // 2])
    optimizers = one(model)
    replica = attach(model, optimizers, **KINDS[kind])
    assert list(overflowing_loop(model, optimizers, replica, rank == 1))
    replica.finish()
    assert_same_on_all_ranks(weights(model))


@pytest.mark.parametrize("kind", ["clipped updates", "gradients"])
def test_a_skipped_step_counts_in_a_site(kind):
    ranks.run(skips_in_a_site, 4, kind)


def compiles_the_scaler(rank):
    optimizers = one(model := Mlp())
    replica = attach(model, optimizers, **KINDS["updates"])
    step = torch.compile(lambda scaler, optimizer: scaler.step(optimizer), backend="eager")
    assert list(overflowing_loop(model, optimizers, replica, rank == 1, scaler_step=step))
    replica.finish()


def test_a_skipped_step_counts_in_a_compiled_step():
    ranks.run(compiles_the_scaler, 2)


def skips_by_hand(rank, kind):
    optimizer = adamw(model := Mlp())
    replica = attach(model, optimizer, **KINDS[kind])
    for step in range(12):
        model(batch(rank, step)).backward()
        if rank == 1 and step in OVERFLOWS:
            optimizer.zero_grad()
        optimizer.step()
        optimizer.zero_grad()
        assert replica.step == step + 1
        dist.barrier()
    replica.finish()
    assert_same_on_all_ranks(weights(model))


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_with_no_gradients_counts(kind):
    ranks.run(skips_by_hand, 2, kind)


def skip(model, optimizer):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(batch(0, 0)) * torch.inf).backward()
    scaler.step(optimizer)


def test_a_skip_leaves_the_optimizer_alone_and_counts_only_for_its_own_replica():
    optimizer = adamw(model := Mlp())
    with attach(model, optimizer, density=0.3, every=100) as replica:
        skip(model, optimizer)
        assert (replica.step, optimizer.state) == (1, {})
        assert_same_bits(weights(model), weights(Mlp()))
        skip(other := Mlp(), adamw(other))
        assert replica.step == 1
    skip(model, optimizer)
    assert not optimizer.state


def test_watching_for_skips_keeps_no_replica_alive():
    optimizer = adamw(model := Mlp())
    replica = weakref.ref(attach(model, optimizer, density=0.3))
    skip(model, optimizer)
    del model, optimizer
    gc.collect()
    assert replica() is None


class FailsOnce(torch.optim.SGD):
    fails = True

    def step(self):
        if self.fails:
            self.fails = False
            raise MemoryError
        super().step()


def test_a_step_that_raises_and_is_tried_again_counts_once():
    model = Mlp()
    torch.optim.SGD(model.parameters())  # From now on, the parent class's `step` runs hooks too.
    optimizer = FailsOnce(model.parameters())
    with attach(model, optimizer, density=0.3) as replica:
        try:
            train(model, optimizer, 0, 1)
        except MemoryError:
            optimizer.step()
        assert (replica.step, optimizer.fails) == (1, False)
        train(model, optimizer, 0, 2)
        assert replica.step == 3


def test_steps_still_count_after_one_has_raised_in_a_step_that_was_bound_before_attaching():
    optimizer = FailsOnce((model := Mlp()).parameters())
    bound = optimizer.step
    scaler = torch.amp.GradScaler("cpu")
    with attach(model, optimizer, density=0.3) as replica:
        optimizer.step = bound  # As Accelerate does with a scaler.
        scaler.scale(model(batch(0, 0))).backward()
        with pytest.raises(MemoryError):
            scaler.step(optimizer)
        train(model, optimizer, 0, 2)
        assert replica.step == 2
