"""attach with optimizers and tensors that are not what they seem."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import ranks
import thresher.torch
from models import assert_same_bits
from replicas import Mlp, adamw, attach, batch, train, weights

SPARSE = {"density": 0.2}


class TwoPhase(torch.optim.Optimizer):
    """As sharpness-aware minimisation is used: its own `step` is never called."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = torch.optim.AdamW(self.param_groups, lr=0.01)


class Pair:
    """Holds two optimizers, and is none itself."""

    def __init__(self, model):
        first, *others = model.parameters()
        self.parts = [torch.optim.AdamW(each, lr=0.01) for each in ([first], others)]
        self.param_groups = [group for each in self.parts for group in each.param_groups]


def wrapped(rank, send):
    ends = []
    for make in (adamw, lambda model: TwoPhase(model.parameters()), Pair):
        optimizer = make(model := Mlp())
        replica = attach(model, optimizer, send=send, adapt_optimizer=False, **SPARSE)
        for step in range(20):
            model.zero_grad()
            model(batch(rank, step)).backward()
            for each in getattr(optimizer, "parts", [getattr(optimizer, "inner", optimizer)]):
                each.step()
        assert replica.step == 20
        replica.finish()
        ends.append(weights(model))
    assert_same_bits(ends[1], ends[0])
    assert_same_bits(ends[2], ends[0])


@pytest.mark.parametrize("send", ["updates", "gradients"])
def test_the_steps_of_the_optimizers_inside_a_wrapper_count(send):
    ranks.run(wrapped, 2, send)


class Persistent(TwoPhase):
    """Tries the step of the optimizer inside it again."""

    def step(self):
        handle = self.inner.register_step_pre_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            self.inner.step()
        handle.remove()
        self.inner.step()


def test_a_wrapper_may_catch_an_error_of_the_optimizer_inside_it():
    optimizer = Persistent((model := Mlp()).parameters())
    with attach(model, optimizer, **SPARSE) as replica:
        train(model, optimizer, 0, 3)
        assert replica.step == 3
    assert "step" not in vars(optimizer)


@pytest.mark.parametrize("passes", ["forward", "backward", "neither"])
def test_weights_that_change_with_no_step_are_refused(passes):
    model = Mlp()
    replica, steps = attach(model, adamw(model), **SPARSE), []

    def train_by_hand():
        for step in range(50):
            steps.append(step)
            if passes == "forward":
                model(batch(0, step))
            elif passes == "backward":
                model.layers(batch(0, step)).sum().backward()
            for each in model.parameters():
                each.data += 0.01
        replica.finish()

    with replica, pytest.raises(thresher.Error, match=r"step\(\) of AdamW is never called"):
        train_by_hand()
    assert len(steps) < 15 or passes == "neither"


@pytest.mark.parametrize("passes_a_part", [1, 2])
def test_accumulating_perturbing_and_scoring_are_not_taken_for_unseen_steps(passes_a_part):
    model = Mlp()
    optimizer = adamw(model)
    with attach(model, optimizer, **SPARSE) as replica:
        for step in range(5):
            for part in range(30):
                kept = [each.detach().clone() for each in model.parameters()]
                for _ in range(passes_a_part - 1):
                    model(batch(part, step)).backward()
                for each in model.parameters():
                    each.data += 0.01 * torch.randn_like(each)
                model(batch(part, step)).backward()
                for each, old in zip(model.parameters(), kept, strict=True):
                    each.data.copy_(old)
            optimizer.step()
            with replica.shared_weights(), torch.no_grad():
                for part in range(30):
                    model(batch(part, step))
        replica.finish()
        assert replica.step == 5


class FlatMaster(torch.optim.SGD):
    """Keeps all weights in one tensor, and copies from that after its parent's step."""

    def __init__(self, model):
        super().__init__(model.parameters(), 0.0)
        self.master = nn.utils.parameters_to_vector(model.parameters()).detach().float()

    @torch.no_grad()
    def step(self):
        super().step()
        parameters = self.param_groups[0]["params"]
        self.master -= 0.05 * torch.cat([each.grad.flatten() for each in parameters])
        for each, values in zip(
            parameters, self.master.split([p.numel() for p in parameters]), strict=True
        ):
            each.copy_(values.view_as(each))


class WithModes(torch.optim.SGD):
    train = eval = lambda self: None


def keeps_its_own_weights(rank):
    for dtype in (torch.float32, torch.bfloat16):
        optimizer = FlatMaster(model := Mlp().to(dtype))
        with attach(model, optimizer, **SPARSE, every=1, delay=0) as replica:
            with pytest.raises(thresher.Error, match=r"FlatMaster overwrites .* from a copy"):
                train(model, optimizer, rank, 30)
            assert replica.step < 12


def test_a_master_copy_is_refused_within_a_few_steps():
    ranks.run(keeps_its_own_weights, 1)


def shares_its_step(rank):
    model = Mlp()
    with pytest.raises(thresher.Error, match=r"WithModes keeps weights of its own"):
        attach(model, WithModes(model.parameters()))
    wrapper = type("Modal", (Pair,), {"train": print, "eval": print})(model)
    with pytest.raises(thresher.Error, match=r"Modal keeps weights of its own"):
        attach(model, wrapper)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    with attach(model, optimizer, **SPARSE), pytest.raises(thresher.Error, match="ZeroRedundancy"):
        train(model, optimizer, rank, 1)

    for optimizer in (
        FlatMaster(model),
        ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD),
    ):
        replica = attach(model, optimizer, send="gradients", **SPARSE)
        train(model, optimizer, rank, 5)
        replica.finish()

    def with_logging():
        (loss := model(batch(rank, 0))).backward()
        dist.all_reduce(loss.detach())

    with attach(model, optimizer := adamw(model), **SPARSE):
        optimizer.step(with_logging)


def test_zero_and_modes_are_refused_with_updates_and_served_with_gradients():
    ranks.run(shares_its_step, 2)


def opposes_each_result(rank):
    """At this rate, a step of SGD lands on the worker's own optimum, wherever it starts."""
    model = nn.Linear(50, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    replica = attach(model, optimizer, density=1, wire="fp32", every=1, delay=0, outer_lr=1)
    torch.manual_seed(rank)
    for _ in range(20):
        optimizer.zero_grad()
        target = torch.randn(50)
        (model.weight - target).square().sum().div(2).backward()
        optimizer.step()
    dist.all_reduce(target)
    torch.testing.assert_close(model.weight[0], target / 2, rtol=0, atol=1e-4)
    replica.finish()


def test_a_gradient_that_takes_a_result_back_is_no_master_copy():
    ranks.run(opposes_each_result, 2)


def changes_its_memory_format(rank):
    def end(when):
        torch.manual_seed(0)
        model = nn.Conv2d(3, 8, 3)
        optimizer = adamw(model)
        replica = attach(model, optimizer, **SPARSE)
        for step in range(12):
            optimizer.zero_grad()
            model(batch(rank, step).view(1, 3, 4, 7)).square().mean().backward()
            optimizer.step()
            if step == when:
                model.to(memory_format=torch.channels_last)
        replica.finish()
        return weights(model)

    for when in (4, 11):
        torch.testing.assert_close(end(when), end(None))


def test_a_new_memory_format_scrambles_nothing():
    ranks.run(changes_its_memory_format, 2)


def has_another_shape(rank):
    def make(shape):
        model = nn.Linear(*shape, bias=False)
        return model, adamw(model)

    with pytest.raises(thresher.Error, match=r"weight of shape \(2, 3\)"):
        attach(*make([(2, 3), (3, 2)][rank]), **SPARSE)
    with attach(*make((2, 3)), **SPARSE) as replica:
        state = replica.state_dict()
    model, optimizer = make((3, 2))
    with attach(model, optimizer, **SPARSE) as replica:
        with pytest.raises(ValueError, match=r"has the shape \(3, 2\), and this model's has"):
            replica.load_state_dict(state)
        model.weight.data = model.weight.data.view(3, 2)
        with pytest.raises(thresher.Error, match=r"had the shape \(2, 3\)"):
            optimizer.step()


def test_another_shape_of_the_same_size_is_refused():
    ranks.run(has_another_shape, 2)


def test_weights_at_an_odd_address_serve():
    model = Mlp()
    odd = torch.frombuffer(bytearray(1 + 4 * 33), dtype=torch.float32, offset=1)
    model.layers[0].bias.data = odd
    with attach(model, optimizer := adamw(model), **SPARSE) as replica:
        train(model, optimizer, 0, 4)
        replica.finish()
    assert model.layers[0].bias.any()


def thaws(rank):
    model = Mlp()
    later = list(model.layers[0].requires_grad_(False).parameters())
    optimizer = torch.optim.AdamW(model.layers[2:].parameters(), 0.01)
    replica = attach(model, optimizer, will_train=later, density=0.5, wire="int2")
    train(model, optimizer, rank, 10)
    assert_same_bits(model.layers[0].weight, Mlp().layers[0].weight)
    optimizer.add_param_group({"params": list(model.layers[0].requires_grad_().parameters())})
    train(model, optimizer, rank, 10)
    with replica.shared_weights():
        assert not torch.equal(model.layers[0].weight, Mlp().layers[0].weight)
    replica.finish()


def test_parameters_that_will_train_hold_still_until_then():
    ranks.run(thaws, 2)
