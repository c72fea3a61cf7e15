"""adapt_optimizer: it must train as an optimizer that was set up by hand would."""

import copy
import gc
import logging
import warnings
from functools import partial
from logging.handlers import BufferingHandler
from types import SimpleNamespace

import pytest
import torch
from torch.optim import SGD, Adam, AdamW, RMSprop
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR, OneCycleLR

import ranks
import thresher
import thresher.torch
from models import Net, assert_same_bits, assert_same_on_all_ranks, batch, hooked

STEPS = 6
HEAVY_SGD = partial(SGD, lr=0.01, momentum=0.9)
NESTEROV_SGD = partial(HEAVY_SGD, nesterov=True)
LIGHT_SGD = partial(SGD, lr=0.02, momentum=0.7, nesterov=True)
PLAIN_SGD = partial(SGD, lr=0.04)
HEAVY_ADAMW = partial(AdamW, lr=0.01)
PLAIN_ADAMW = partial(AdamW, lr=0.02, betas=(0.0, 0.999))


class Training:
    def __init__(self, make_optimizer, before=None, after=None, wrap=lambda o: o, **options):
        """`before` and `after` make a scheduler on that side of `register`."""
        self.module = Net()
        self.optimizer = make_optimizer(self.module.parameters())
        self.scheduler = before and before(self.optimizer)
        options = {"density": 0.01, "optimizer": wrap(self.optimizer), **options}
        self.model, self.hook = hooked(self.module, **options)
        self.scheduler = self.scheduler or (after and after(self.optimizer))

    def run(self, steps=range(STEPS), take_step=None):
        for step in steps:
            self.optimizer.zero_grad()
            self.model(batch(torch.distributed.get_rank(), step)).backward()
            (take_step or self.optimizer.step)()
            if self.scheduler:
                self.scheduler.step()
        return self.module.state_dict()

    def parts(self):
        return self.module, self.optimizer, self.scheduler, self.hook


Adapted = partial(Training, adapt_optimizer=True)


def optimizers(rank):
    def tensors(parameters):
        return Adam(parameters, torch.tensor(0.01), (torch.tensor(0.9), torch.tensor(0.999)))

    def two_groups(parameters, make):
        first, *others = parameters
        mild = {"params": [first], "lr": 0.03, "momentum": 0.4, "nesterov": False}
        return make([mild, {"params": others}])

    for given, by_hand in [
        (HEAVY_SGD, LIGHT_SGD),
        (partial(HEAVY_SGD, nesterov=True, fused=True), LIGHT_SGD),
        (partial(SGD, lr=0.001, momentum=0.99), LIGHT_SGD),
        (partial(SGD, lr=0.02, momentum=0.75), LIGHT_SGD),
        (partial(SGD, lr=0.1, momentum=0.9, dampening=0.9), LIGHT_SGD),
        (partial(LIGHT_SGD, nesterov=False), LIGHT_SGD),
        (LIGHT_SGD, LIGHT_SGD),
        (PLAIN_SGD, PLAIN_SGD),
        (partial(two_groups, make=HEAVY_SGD), partial(two_groups, make=LIGHT_SGD)),
        (HEAVY_ADAMW, PLAIN_ADAMW),
        (partial(HEAVY_ADAMW, fused=True), partial(PLAIN_ADAMW, fused=True)),
        (PLAIN_ADAMW, PLAIN_ADAMW),
        (tensors, partial(Adam, lr=0.02, betas=(0.0, 0.999))),
    ]:
        torch.testing.assert_close(Adapted(given).run(), Training(by_hand).run())
    for given, by_hand in [
        (HEAVY_SGD, NESTEROV_SGD),
        (partial(SGD, lr=0.02, momentum=0.9, dampening=0.5), NESTEROV_SGD),
        (HEAVY_ADAMW, PLAIN_ADAMW),
    ]:
        torch.testing.assert_close(
            Adapted(given, density=0.02).run(), Training(by_hand, density=0.02).run()
        )
    wrapped = Adapted(HEAVY_SGD, wrap=lambda o: SimpleNamespace(optimizer=o, param_groups=[]))
    torch.testing.assert_close(wrapped.run(), Training(LIGHT_SGD).run())
    for dense in ({"density": 1}, {"method": "dense"}):
        torch.testing.assert_close(
            Adapted(HEAVY_SGD, **dense).run(), Training(HEAVY_SGD, **dense).run()
        )


def test_it_cuts_momentum_and_raises_the_rate_where_that_helps():
    ranks.run(optimizers, 2)


def schedulers(rank):
    # The first reads the rate that it set last, and the second the one that it found.
    for schedule in (
        partial(ExponentialLR, gamma=0.7),
        partial(LambdaLR, lr_lambda=[(0.7).__pow__]),
    ):
        expected = Training(PLAIN_ADAMW, schedule).run()
        for side in ("before", "after"):
            torch.testing.assert_close(Adapted(HEAVY_ADAMW, **{side: schedule}).run(), expected)

    cycle = partial(OneCycleLR, total_steps=STEPS + 1)
    expected = Training(PLAIN_ADAMW, partial(cycle, max_lr=0.02, cycle_momentum=False)).run()
    for side in ("before", "after"):
        # The schedule brings momentum to an optimizer that had none.
        cycling = Adapted(PLAIN_ADAMW, **{side: partial(cycle, max_lr=0.01)})
        torch.testing.assert_close(cycling.run(), expected)
        assert cycling.optimizer.param_groups[0]["betas"][0] >= 0.85


def test_schedulers_work_whether_made_before_or_after_and_cannot_bring_momentum_back():
    ranks.run(schedulers, 1)


def checkpoints(rank):
    for optimizer in (HEAVY_SGD, HEAVY_ADAMW):
        make = partial(Adapted, optimizer, partial(ExponentialLR, gamma=0.7))
        training = make()
        for steps in (range(2), range(2, 4), range(4, STEPS)):
            training.run(steps)
            saved = copy.deepcopy([part.state_dict() for part in training.parts()])
            assert saved[1]["param_groups"][0]["lr"] == pytest.approx(0.01 * 0.7**steps.stop)
            training = make()
            for part, state in zip(training.parts(), saved, strict=True):
                part.load_state_dict(state)
        torch.testing.assert_close(training.module.state_dict(), make().run(), rtol=0, atol=0)


def test_a_checkpoint_holds_the_users_settings_and_resumes_exactly():
    ranks.run(checkpoints, 2)


def no_double_scaling(rank):
    def fail():
        raise OSError

    expected = Training(LIGHT_SGD).run()
    training = Adapted(HEAVY_SGD)
    hooked(Net(), optimizer=training.optimizer, adapt_optimizer=True)
    for _ in range(2):
        with pytest.raises(OSError):  # noqa: PT011
            training.optimizer.step(fail)
    [group] = training.optimizer.state_dict()["param_groups"]
    assert (group["lr"], group["momentum"], group["nesterov"]) == (0.01, 0.9, False)
    torch.testing.assert_close(training.run(), expected)


def test_neither_a_failed_step_nor_a_second_model_scales_the_rate_twice():
    ranks.run(no_double_scaling, 1)


def compiled(rank, backend):
    def tensor_rate(parameters):
        return Adam(parameters, torch.tensor(0.01))

    schedule = partial(ExponentialLR, gamma=0.7)
    for make, before in [(HEAVY_ADAMW, None), (HEAVY_SGD, None), (tensor_rate, schedule)]:
        expected = Adapted(make, before).run()
        for wrap in (lambda o: o.step, lambda o: lambda: o.step()):
            torch.compiler.reset()
            training = Adapted(make, before)
            step = torch.compile(wrap(training.optimizer), backend=backend)
            weights = training.run(take_step=step)
            assert_same_on_all_ranks(weights)
            torch.testing.assert_close(weights, expected)
            assert training.optimizer.param_groups[0].get("momentum", 0.9) == 0.9
            assert training.optimizer.param_groups[0].get("betas", [0.9])[0] == 0.9


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_step_is_the_eager_one(backend):
    ranks.run(compiled, 2, backend)


def compiled_throughout(rank):
    """One compiled step, before, under and after the recipe."""
    results = []
    for wrap in (lambda step: step, partial(torch.compile, backend="eager")):
        optimizer = HEAVY_ADAMW((module := Net()).parameters())
        step = wrap(optimizer.step)
        for number in range(9):
            if number == 3:
                _, hook = hooked(module, optimizer=optimizer, adapt_optimizer=True)
            if number == 6:
                hook.close()
            for each in module.parameters():
                each.grad = torch.full_like(each, (-2.0) ** number)
            step()
        results.append(module.state_dict())
    torch.testing.assert_close(*results)


def test_a_compiled_step_notices_that_the_recipe_begins_and_ends():
    ranks.run(compiled_throughout, 1)


def ended(rank, how):
    training = Adapted(HEAVY_SGD)
    training.run()
    module, optimizer = training.module, training.optimizer
    if how == "closed":
        training.hook.close()
    elif how == "dropped":
        del training
        gc.collect()
    else:
        hooked(module, density=1)
    plain = HEAVY_SGD((twin := copy.deepcopy(module)).parameters())
    plain.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for each in (*module.parameters(), *twin.parameters()):
        each.grad = torch.ones_like(each)
    optimizer.step()
    plain.step()
    assert_same_bits(module.state_dict(), twin.state_dict())


@pytest.mark.parametrize("how", ["closed", "dropped", "replaced"])
def test_the_recipe_ends_with_its_hook(how):
    ranks.run(ended, 1, how)


def pair(rank):
    def train(rest, **options):
        module = Net()
        muon = torch.optim.Muon([module.body.weight], 0.01)
        others = rest(each for each in module.parameters() if each is not module.body.weight)
        with pytest.warns(thresher.torch.MomentumWarning) as caught:
            model, _ = hooked(module, optimizer=[muon, others], **options)
        assert [str(each.message).split(",")[0] for each in caught] == [
            "Muon cannot do without momentum"
        ]
        for step in range(STEPS):
            model.zero_grad()
            model(batch(rank, step)).backward()
            muon.step()
            others.step()
        return module.state_dict()

    torch.testing.assert_close(train(HEAVY_ADAMW, adapt_optimizer=True), train(PLAIN_ADAMW))
    with pytest.raises(TypeError, match="the optimizer is a Muon; no recipe suits that"):
        Adapted(lambda parameters: torch.optim.Muon([next(parameters)]))
    warnings.simplefilter("error", thresher.torch.MomentumWarning)
    Training(lambda parameters: torch.optim.Muon([next(parameters)]), density=1)


def test_muon_draws_a_warning_and_the_adamw_beside_it_is_adapted():
    ranks.run(pair, 1)


def messages(rank):
    warnings.simplefilter("error", thresher.torch.MomentumWarning)
    logging.getLogger("thresher").addHandler(handler := BufferingHandler(100))
    Adapted(lambda parameters: HEAVY_SGD([{"params": [each]} for each in parameters])).run()
    Adapted(HEAVY_SGD, density=0.02).run()
    Adapted(HEAVY_ADAMW).run()
    Adapted(NESTEROV_SGD, density=0.02).run()
    Adapted(PLAIN_ADAMW).run()
    return [record.getMessage() for record in handler.buffer]


def test_rank_0_says_once_what_was_changed():
    first, second = ranks.run(messages, 2)
    assert first == [
        "thresher: SGD steps with momentum=0.7, nesterov=True and 2 times the learning rate; "
        "it was given a momentum of 0.9",
        "thresher: SGD steps with nesterov=True; it was given a momentum of 0.9",
        "thresher: AdamW steps with betas=(0.0, 0.999) and 2 times the learning rate; "
        "it was given a momentum of 0.9",
    ]
    assert second == []


def refusals(rank):
    with pytest.raises(TypeError, match="the optimizer is a RMSprop"):
        Adapted(RMSprop, wrap=lambda _: None).run()
    with pytest.raises(TypeError, match="the optimizer is a RMSprop"):
        Adapted(RMSprop)
    with pytest.raises(TypeError, match="the optimizer is a RMSprop"):
        Adapted(HEAVY_SGD, wrap=lambda o: [o, RMSprop(Net().parameters())])
    with pytest.raises(TypeError, match="optimizer holds a str; expected an Optimizer, or a list"):
        Training(PLAIN_SGD, wrap=lambda o: [o, "adam"])
    with pytest.raises(ValueError, match="momentum is 1; expected less than 1"):
        Adapted(partial(SGD, momentum=1))
    with pytest.raises(ValueError, match="adapt_optimizer differs between the ranks"):
        Training(PLAIN_SGD, adapt_optimizer=rank == 0)


def test_what_cannot_be_adapted_is_refused():
    ranks.run(refusals, 2)
