"""thresher.torch.attach in ordinary training loops, with a process for each worker."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

import ranks
import thresher.torch
from models import assert_same_bits, assert_same_on_all_ranks, gather
from replicas import EXACT, SPARSE, Mlp, adamw, assert_near, attach, batch, diloco, train, weights

SENDS = ["updates", "gradients"]
pytestmark = pytest.mark.filterwarnings("ignore::thresher.torch.MomentumWarning")


def held_out_loss(model):
    with torch.no_grad():
        return float(model(torch.cat([batch(9, step) for step in range(40)])))


def matches_diloco(rank, steps, outer):
    model = Mlp(seed=rank)
    optimizer = adamw(model)
    options = {"every": 3, "delay": 0, "outer_lr": outer[0], "outer_momentum": outer[1]}
    replica = attach(model, optimizer, **EXACT, **options)
    assert (replica.workers, replica.member, replica.step, replica.stats) == (3, rank, 0, None)
    train(model, optimizer, rank, steps)
    replica.finish(exact=False)  # DiLoCo ends with an outer step.
    assert replica.step == steps
    assert_same_on_all_ranks(weights(model))
    assert_near(weights(model), diloco(3, steps, 3, *outer))


@pytest.mark.parametrize(("steps", "outer"), [(12, (0.7, 0.9)), (11, (0.7, 0.9)), (10, (1, 0))])
def test_dense_updates_are_diloco(steps, outer):
    ranks.run(matches_diloco, 3, steps, outer)


def picks_the_outer_step(rank):
    def end(**options):
        model = Mlp()
        optimizer = adamw(model)
        replica = attach(model, optimizer, **options)
        train(model, optimizer, rank, 6)
        replica.finish()
        replica.close()
        return [each.tolist() for each in model.parameters()]

    assert end() != end(trend=0) == end(outer_lr=1) == end(outer_momentum=0) != end(trend=1)
    for options in ({"compression": 20}, {"compression": 2000}):
        automatic = end(**options)
        assert automatic == end(**options, decay=0.015, scale_outer_lr=True)
        assert automatic not in (end(**options, decay=0), end(**options, scale_outer_lr=False))


def test_the_outer_step_is_automatic_unless_it_is_given():
    ranks.run(picks_the_outer_step, 2)


class Branching(Mlp):
    def __init__(self):
        super().__init__()
        self.sometimes = nn.Parameter(torch.ones(7))
        self.never = nn.Parameter(torch.ones(7))

    def forward(self, inputs):
        return super().forward(inputs * self.sometimes if inputs[0, 0] > 0 else inputs)


def matches_ddp(rank):
    stock, model = DistributedDataParallel(Branching(), find_unused_parameters=True), Branching()
    train(stock, adamw(stock), rank, 15)
    optimizer = adamw(model)
    replica = attach(model, optimizer, send="gradients", **EXACT)
    train(model, optimizer, rank, 15)
    assert_same_on_all_ranks(weights(model))
    assert_near(weights(model), weights(stock))
    replica.finish()
    assert_near(weights(model), weights(stock))


def test_dense_gradients_are_ddp():
    ranks.run(matches_ddp, 2)


def loop_with_everything(model, optimizer, rank, fused):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    scaler = torch.amp.GradScaler("cpu", growth_interval=7)
    for step in range(120):
        for part in batch(rank, step).chunk(2):
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(part) / 2
            overflow = rank == 1 and step in (4, 13)
            scaler.scale(loss * torch.inf if overflow else loss).backward()
        if not fused:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        optimizer.zero_grad()
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.01 * 0.99**120)


def trains_with_everything(rank, send, fused):
    model = Mlp(seed=rank)
    optimizer = adamw(model, fused=fused)
    options = {"adapt_optimizer": True} if send == "gradients" else {}
    replica = attach(model, optimizer, send=send, **SPARSE | {"density": 0.3}, **options)
    before = held_out_loss(model)
    loop_with_everything(model, optimizer, rank, fused)
    assert replica.step == 120
    replica.finish()
    assert_same_on_all_ranks(weights(model))
    assert held_out_loss(model) < before / 2


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("send", SENDS)
def test_schedulers_clipping_accumulation_autocast_and_one_workers_skips(send, fused):
    ranks.run(trains_with_everything, 2, send, fused)


def run_variant(rank, send, variant):
    model = Mlp()
    optimizer = adamw(model, lr=torch.tensor(0.01))
    if variant == "subclass":
        kind = type("Logged", (torch.optim.AdamW,), {"step": lambda s: torch.optim.AdamW.step(s)})
        optimizer = kind(model.parameters(), lr=torch.tensor(0.01))
    forward = torch.compile(model, backend="aot_eager") if variant == "compiled model" else model
    # A compiled step rounds otherwise, and the automatic step's advance would magnify that.
    replica = attach(forward, optimizer, send=send, density=0.5, wire="fp32", outer_lr=1)

    def learn(inputs):
        optimizer.zero_grad()
        (loss := forward(inputs)).backward()
        return loss

    def step(inputs):
        if variant == "closure":
            assert optimizer.step(lambda: learn(inputs)) > 0
        else:
            learn(inputs)
            optimizer.step()

    if variant == "compiled step":
        step = torch.compile(step, backend="aot_eager")
    for number in range(10):
        step(batch(rank, number))
        if variant == "moved" and number == 4:
            for parameter in model.parameters():
                parameter.data = parameter.data.clone()
    assert replica.step == 10
    replica.finish()
    return weights(model)


def variants_agree(rank, send):
    expected = run_variant(rank, send, "plain")
    for variant in ("closure", "subclass", "moved", "compiled model", "compiled step"):
        assert_near(run_variant(rank, send, variant), expected)


@pytest.mark.parametrize("send", SENDS)
def test_closures_subclasses_moves_and_compiling_change_nothing(send):
    ranks.run(variants_agree, 2, send)


class Adapted(nn.Module):
    """Tied, frozen and bf16 weights, a low-rank adapter, channels last, and batch norm."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.filters = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm1d(4)
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.down, self.up = nn.Linear(4, 2).bfloat16(), nn.Linear(2, 4).bfloat16()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)
        self.last.weight = self.first.weight
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.register_buffer("cache", torch.zeros(seed + 1), persistent=False)
        self.register_buffer("features", torch.randn(3), persistent=False)

    def forward(self, inputs):
        hidden = self.first(self.norm(self.filters(inputs.view(7, 3, 2, 2)).flatten(1)))
        hidden = self.frozen(hidden) + self.up(self.down(hidden.bfloat16()))
        return self.last(hidden).square().mean()


def trains_adapted(rank, send, more):
    model = Adapted(seed=rank)
    optimizer = adamw(model)
    replica = attach(model, optimizer, send=send, density=0.3)
    start = weights(Adapted(seed=0))
    assert_same_bits(weights(model), start)
    assert_same_on_all_ranks(model.features)
    train(model, optimizer, rank, 10 + more * rank)
    own = model.norm.running_var.clone()
    assert set(replica.state_dict()["residuals"]) == {
        name for name, each in model.named_parameters() if each.requires_grad
    }
    replica.finish()
    end = weights(model)
    assert_same_on_all_ranks(end)
    first, second = gather(own)
    assert_near(end["norm.running_var"], second if more else (first + second) / 2)
    still = {name for name in start if torch.equal(start[name], end[name])}
    assert {"frozen.weight", "frozen.bias", "mask"} <= still
    assert not still & {"filters.weight", "down.weight", "last.weight"}


@pytest.mark.parametrize("more", [0, 3])
@pytest.mark.parametrize("send", SENDS)
def test_tied_frozen_and_narrow_weights_buffers_and_unequal_steps(send, more):
    ranks.run(trains_adapted, 2, send, more)


def sends_only_what_differs(rank):
    torch.manual_seed(0)
    base = nn.Linear(500, 500).requires_grad_(False)
    torch.manual_seed(rank)
    model = nn.Sequential(base, nn.Linear(500, 2), nn.Linear(2, 2).requires_grad_(False))
    replica = attach(model, adamw(model))
    assert_same_on_all_ranks(weights(model))
    assert 4000 < replica.sent_bytes + replica.received_bytes < 8000


def test_a_frozen_base_that_is_equal_is_not_sent():
    ranks.run(sends_only_what_differs, 2)


def two_optimizers(model):
    hidden = model.layers[2].weight
    others = [each for each in model.parameters() if each is not hidden]
    return [torch.optim.Muon([hidden], lr=0.02), torch.optim.AdamW(others, lr=0.01)]


def trains_with_two(rank, send):
    model = Mlp()
    optimizers = two_optimizers(model)
    replica = attach(
        model, optimizers, send=send, adapt_optimizer=False, **SPARSE | {"density": 0.5}
    )
    before, scaler = held_out_loss(model), torch.amp.GradScaler("cpu")
    for step in range(110):
        scaler.scale(model(batch(rank, step))).backward()
        if rank == 1 and step in (3, 8):  # The scaler then skips one optimizer.
            model.layers[2 if step == 3 else 0].weight.grad[0, 0] = torch.inf
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        model.zero_grad()
    assert replica.step == 110
    replica.finish()
    assert_same_on_all_ranks(weights(model))
    assert held_out_loss(model) < before / 2


@pytest.mark.parametrize("send", SENDS)
def test_muon_with_adamw(send):
    ranks.run(trains_with_two, 2, send)


def recovers(rank):
    model = Mlp()
    optimizer = adamw(model)
    replica = attach(model, optimizer, **SPARSE | {"density": 0.3})
    before = held_out_loss(model)
    train(model, optimizer, rank, 5)
    model(batch(rank, 5) * (torch.nan if rank == 1 else 1)).backward()
    optimizer.step()
    train(model, optimizer, rank, range(6, 120))
    assert held_out_loss(model) < before / 2
    replica.finish()
    assert_same_on_all_ranks(weights(model))


def test_a_worker_that_steps_on_nan_recovers_with_its_optimizer():
    ranks.run(recovers, 2)


def takes_late_weights(rank):
    model = Mlp(seed=7)
    optimizer = adamw(model)
    replica = attach(model, optimizer, **EXACT, every=3, delay=0, outer_lr=1)
    model.load_state_dict(Mlp().state_dict())
    train(model, optimizer, rank, 6)
    with replica.shared_weights():
        assert_near(weights(model), diloco(2, 6, 3))


def test_weights_loaded_before_the_first_step_are_the_start():
    ranks.run(takes_late_weights, 2)


@pytest.fixture
def alone():
    """A model that is the only worker, in a process without a group."""
    replicas = []

    def make(model=None, optimizer=None, **options):
        model = Mlp() if model is None else model
        optimizer = optimizer or adamw(model)
        replicas.append(attach(model, optimizer, **{"density": 0.5, **options}))
        return model, optimizer, replicas[-1]

    yield make
    for replica in replicas:
        replica.close()


def test_the_shard_of_a_lone_worker_needs_its_key(alone, monkeypatch):
    _, secret = thresher.generate_keys()
    monkeypatch.setenv("THRESHER_KEY", secret)  # It is for running shards, and plays no part here.
    model, optimizer, replica = alone()
    options = {"servers": replica.server.address, "tensors": {"v": 2}, "timeout": 1}
    with thresher.Client(**options) as client, pytest.raises(thresher.Error, match="needs key"):
        client.all_reduce(torch.ones(2))
    train(model, optimizer, 0, 5)
    replica.finish()
    assert replica.step == 5


def test_max_grad_norm_clips_before_each_step(alone):
    model, twin = Mlp(), Mlp()
    optimizer, plain = (torch.optim.SGD(each.parameters(), 0.1) for each in (model, twin))
    alone(model, optimizer, max_grad_norm=0.05, every=100)
    plain.register_step_pre_hook(
        lambda *_: nn.utils.clip_grad_norm_(twin.parameters(), 0.05) and None
    )
    train(model, optimizer, 0, 5)
    train(twin, plain, 0, 5)
    assert_near(weights(model), weights(twin))


def test_weights_may_be_swapped_for_a_while_but_not_replaced(alone):
    model, optimizer, _ = alone()
    train(model, optimizer, 0, 5)
    own = weights(model)
    model.load_state_dict(Mlp(seed=3).state_dict())
    model.load_state_dict(own)
    train(model, optimizer, 0, 5)
    model.layers[0].load_state_dict(Mlp().layers[0].state_dict())
    with pytest.raises(thresher.Error, match="other weights have been loaded"):
        train(model, optimizer, 0, 1)


def test_making_an_optimizers_state_for_a_checkpoint_is_no_step(alone):
    model, optimizer, replica = alone(density=0.01)
    saved, moments = get_state_dict(model, optimizer)
    for name, values in Mlp(seed=3).state_dict().items():
        saved[name].copy_(values)
    set_state_dict(model, optimizer, model_state_dict=saved, optim_state_dict=moments)
    assert replica.step == 0
    train(model, optimizer, 0, 1)
    with replica.shared_weights():
        assert_same_bits(weights(model), weights(Mlp(seed=3)))


def test_a_first_step_with_a_rate_of_0_counts(alone):
    model = Mlp()
    _, optimizer, replica = alone(model, adamw(model, lr=0))
    train(model, optimizer, 0, 1)
    assert replica.step == 1


def test_a_resumed_model_can_score_other_weights_before_it_trains_on(alone):
    model, optimizer, replica = alone()
    train(model, optimizer, 0, 5)
    own = weights(model)
    replica.load_state_dict(replica.state_dict())
    model.load_state_dict(Mlp(seed=3).state_dict())
    assert held_out_loss(model) == held_out_loss(Mlp(seed=3))
    model(batch(0, 0))
    assert_same_bits(weights(model), own)


def test_a_model_that_moves_while_it_shows_the_shared_weights_gets_its_own_back(alone):
    model, optimizer, replica = alone()
    train(model, optimizer, 0, 5)
    own = weights(model)
    with replica.shared_weights():
        model.double().float()
    assert_same_bits(weights(model), own)


def goes_on_after_an_error(rank):
    model = Mlp()
    optimizer = adamw(model)
    attach(model, optimizer, send="gradients", **EXACT)
    handle = optimizer.register_step_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(model, optimizer, rank, 1)
    handle.remove()
    train(model, optimizer, rank, 2)
    assert_same_on_all_ranks(weights(model))


def test_gradients_are_still_averaged_after_a_step_has_raised():
    ranks.run(goes_on_after_an_error, 2)


def gets_buffers_loaded_late(rank):
    model = Adapted(seed=0).eval()
    optimizer = adamw(model)
    attach(model, optimizer, density=0.5)
    model.norm.running_mean += 10 * (rank == 0)
    train(model, optimizer, rank, 1)
    assert model.norm.running_mean.tolist() == [10] * 4


def test_buffers_that_rank_0_loads_before_the_first_step_reach_all():
    ranks.run(gets_buffers_loaded_late, 2)


def test_copies_of_the_model_are_in_no_job(alone):
    model, optimizer, replica = alone()
    train(model, optimizer, 0, 5)
    stream = io.BytesIO()
    torch.save(model, stream)
    for twin in (
        copy.deepcopy(model),
        torch.load(io.BytesIO(stream.getvalue()), weights_only=False),
    ):
        twin.load_state_dict(Mlp(seed=3).state_dict())
        train(twin, adamw(twin), 0, 2)
    assert b"thresher.torch" not in stream.getvalue()
    train(model, optimizer, 0, 1)
    assert replica.step == 6


def test_after_finishing_the_model_trains_alone_or_attaches_again(alone):
    model, optimizer, replica = alone()
    with pytest.raises(ValueError, match="already attached"):
        attach(model, optimizer)
    train(model, optimizer, 0, 5)
    replica.finish()
    train(model, optimizer, 0, 2)
    assert replica.step == replica.state_dict()["step"] == 5
    _, _, second = alone(model, optimizer)
    train(model, optimizer, 0, 2)
    assert second.step == 2


def test_a_parameter_that_is_thawed_later_is_refused(alone):
    model = Mlp()
    model.layers[0].requires_grad_(False)
    _, optimizer, _ = alone(model)
    train(model, optimizer, 0, 2)
    model.requires_grad_(True)
    with pytest.raises(
        thresher.Error, match=r"0\.weight is being trained, but was frozen.*will_train"
    ):
        train(model, optimizer, 0, 1)


def test_an_optimizer_that_was_left_out_is_noticed(alone):
    model = Mlp()
    forgotten, known = two_optimizers(model)
    alone(model, known)
    train(model, known, 0, 3)
    with pytest.raises(thresher.Error, match=r"layers\.2\.weight is being trained, but not by"):
        forgotten.step()
    with pytest.raises(thresher.Error, match="but not by"):
        train(model, adamw(model), 0, 1)
    train(other := Mlp(), adamw(other), 0, 1)


def test_gradients_that_change_between_two_optimizers_steps_are_refused(alone):
    model = Mlp()
    _, optimizers, _ = alone(model, two_optimizers(model), send="gradients", adapt_optimizer=False)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(batch(0, 0))).backward()
    scaler.step(optimizers[0])
    with pytest.raises(thresher.Error, match=r"scaler\.unscale_\(\) before the first step"):
        scaler.step(optimizers[1])


def test_what_cannot_work_is_refused_by_name(alone, monkeypatch):
    with torch.device("meta"):
        unmade = Mlp()
    gaps = Mlp()
    gaps.layers[0].weight = nn.Parameter(torch.ones(33, 14)[:, ::2])
    for arguments, options, cause in [
        ((Mlp().double(),), {}, "float64"),
        ((unmade,), {}, "has no values yet"),
        ((gaps,), {}, "not plain memory"),
        ((Mlp().requires_grad_(False),), {}, "requires a gradient"),
        ((Mlp(), adamw(Mlp())), {}, "none of the model's parameters"),
        ((m := Mlp(), torch.optim.LBFGS(m.parameters())), {"send": "gradients"}, "LBFGS"),
        ((), {"adapt_optimizer": True}, "adapt_optimizer is for gradients"),
        ((), {"scaler": torch.amp.GradScaler("cpu")}, "needs no scaler"),
        ((), {"slice": 1}, "slice cannot be set"),
        ((), {"rank": 1}, "world_size must be too"),
        ((), {"rank": 1, "world_size": 2}, "meet at shards of their own"),
        ((), {"servers": "127.0.0.1:1"}, "does not know its place"),
    ]:
        with pytest.raises((ValueError, TypeError), match=cause):
            alone(*arguments, **options)
    monkeypatch.setenv("RANK", "0")  # As under torchrun.
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="init_process_group"):
        alone()
    monkeypatch.setenv("THRESHER_RANK", "first")
    with pytest.raises(ValueError, match="THRESHER_RANK is 'first'"):
        alone()


def test_sparse_gradients_serve_for_updates_only(alone):
    for send in SENDS:
        model = nn.Embedding(20, 4, sparse=True)
        _, optimizer, replica = alone(model, torch.optim.SparseAdam(model.parameters()), send=send)
        model(torch.tensor([3])).sum().backward()
        if send == "updates":
            optimizer.step()
            assert replica.step == 1
        else:
            with pytest.raises(TypeError, match="is sparse"):
                optimizer.step()
