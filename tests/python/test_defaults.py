"""register(model) with no options, in loops that tell it nothing."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ranks
import thresher.torch
from models import Net, assert_same_bits, batch


class Training:
    def __init__(self, make=torch.optim.AdamW, given=lambda _: {}):
        """`given` makes the options from this."""
        self.module = Net()
        self.optimizer = make(self.module.parameters())
        self.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=3)
        self.model = DistributedDataParallel(self.module)
        self.hook = thresher.torch.register(self.model, **given(self))

    def loss(self, step):
        self.optimizer.zero_grad()
        return self.model(batch(torch.distributed.get_rank(), step))

    def run(self, steps=range(8), change=lambda _: None):
        for step in steps:
            self.loss(step).backward()
            change(list(self.module.parameters()))
            self.optimizer.step()
        return self.module.state_dict()

    def run_scaled(self):
        for step in range(10):
            self.scaler.scale(self.loss(step)).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
        return self.module.state_dict()


def recommended(training):
    return {"compression": 150, "optimizer": training.optimizer, "adapt_optimizer": True}


def is_as_recommended(rank):
    unadapted = Training(given=lambda _: {"adapt_optimizer": False}).run()
    for make in (torch.optim.AdamW, torch.optim.RAdam, lambda p: torch.optim.SGD(p, 0.1, 0.9)):
        assert_same_bits(Training(make).run(), Training(make, recommended).run())
    assert not torch.equal(Training().run()["body.weight"], unadapted["body.weight"])
    with pytest.raises(ValueError, match=r"RMSprop's momentum=0\.9 .* adapt_optimizer=False"):
        Training(lambda parameters: torch.optim.RMSprop(parameters, momentum=0.9)).run()
    with pytest.raises(ValueError, match="Muon cannot do without momentum"):
        Training(lambda parameters: torch.optim.Muon([next(parameters)])).run()
    dense = Training(given=lambda _: {"compression": None})
    dense.run()
    assert dense.hook.stats.density == 1
    for other in ({"method": "topk"}, {"topology": "mesh"}):
        assert Training(given=lambda _, other=other: other).hook._client.density == 0.02


def test_it_takes_the_best_format_and_adapts_the_optimizer_that_it_finds():
    ranks.run(is_as_recommended, 2)


def finds_the_scaler(rank):
    for fused in (False, True):

        def make(parameters, fused=fused):
            return torch.optim.SGD(parameters, 0.1, fused=fused)

        told = Training(make, lambda training: {"scaler": training.scaler})
        assert_same_bits(Training(make).run_scaled(), told.run_scaled())

    by_hand = Training()

    def step_with_scale(scale):
        (by_hand.loss(0) * scale).backward()
        for each in by_hand.module.parameters():
            each.grad /= scale
        by_hand.optimizer.step()

    for scale in (1024, 1024, 256, 1024, 1024, 512):  # A scale that does not last is a count.
        step_with_scale(scale)
    with pytest.raises(thresher.Error, match=r"loss scale has gone from 1024 to 512.* scaler="):
        step_with_scale(512)


def test_a_scaler_that_it_was_not_told_of_is_found_or_refused():
    ranks.run(finds_the_scaler, 2)


def clips(rank):
    for clip in (
        lambda parameters: nn.utils.clip_grad_norm_(parameters, 1e-3),
        lambda parameters: nn.utils.clip_grad_value_(parameters, 1e-4),
    ):
        training = Training()
        with pytest.raises(thresher.Error, match=r"clipped after backward.* max_grad_norm="):
            training.run(range(1), clip)
        assert_same_bits(training.module.state_dict(), Net().state_dict())

    def in_closure():
        training.loss(0).backward()
        nn.utils.clip_grad_norm_(training.module.parameters(), 1e-3)

    training = Training()
    with pytest.raises(thresher.Error, match="clipped after backward"):
        training.optimizer.step(in_closure)

    counts = iter(range(3, 100))
    for harmless in (
        lambda parameters: nn.utils.clip_grad_norm_(parameters, float("inf")),
        lambda parameters: torch._foreach_div_([each.grad for each in parameters], next(counts)),
        lambda parameters: parameters[0].grad.mul_(0.3),
        lambda parameters: [each.grad.view(-1)[::2].zero_() for each in parameters],
        lambda parameters: [each.grad.add_(each.detach(), alpha=0.01) for each in parameters],
    ):
        Training().run(change=harmless)


def test_clipping_after_backward_is_refused_before_it_acts_and_other_changes_are_not():
    ranks.run(clips, 2)


def resumes(rank):
    # Plain SGD has no state, which could show that it has trained.
    for make in (torch.optim.AdamW, lambda parameters: torch.optim.SGD(parameters, 0.1)):
        first = Training(make)
        first.run(range(4))
        saved = copy.deepcopy(
            [each.state_dict() for each in (first.module, first.optimizer, first.hook)]
        )
        unbroken = first.run(range(4, 8))

        def resumed(count, make=make, saved=saved):
            training = Training(make)
            parts = (training.module, training.optimizer, training.hook)
            for part, state in zip(parts[:count], copy.deepcopy(saved), strict=False):
                part.load_state_dict(state)
            return training

        assert_same_bits(resumed(3).run(range(4, 8)), unbroken)
        with pytest.raises(thresher.Error, match="resumed but the hook has not"):
            resumed(2).run(range(1))
        (fresh := resumed(2)).hook.start_fresh()
        fresh.run()


def test_a_resume_never_drops_the_residual_unasked():
    ranks.run(resumes, 2)
