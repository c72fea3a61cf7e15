"""Refuses optimizers that would undo the results which are applied to the weights."""

from __future__ import annotations

import collections

import torch
import torch.distributed as dist
from torch.optim import Optimizer

import thresher
from thresher.torch import _optimizer, _recipe
from thresher.torch._samples import Sample
from thresher.torch._site import Site
from thresher.torch._tensors import Trained, parameters_of

_RESULTS_WATCHED = 16
# This many results in a row must be undone before a nudge, which changes a run's last bits.
_SUSPICIOUS_RESULTS = 3
_UNDONE = 0.75  # The share from which a change counts as undone.
_LEAST_VALUES = 8  # With fewer, an ordinary step could cancel a nudge by chance.
_STEPS_WATCHED = 3


def _refusal(optimizer: object, evidence: str) -> thresher.Error:
    return thresher.Error(
        f"{type(optimizer).__name__} {evidence}, so the workers would not learn from each other; "
        'pass send="gradients", or use an optimizer that works on the model\'s weights alone',
        cause="misuse",
    )


def refuse_those_with_modes(given: object) -> None:
    """Takes what `attach` was given, since a wrapper can be the one with the weights."""
    for outer in given if isinstance(given, list | tuple) else [given]:
        for each in (outer, getattr(outer, "optimizer", None), *_optimizer.within(outer)):
            # Accelerate's wrapper has these methods whatever it wraps.
            if _recipe.has_modes(each) and not type(each).__module__.startswith("accelerate."):
                raise _refusal(each, "keeps weights of its own, which its eval() puts in the model")


class CollectiveWatch:
    """Finds an optimizer that divides its work among ranks which are separate workers.

    ZeRO, for one, lets each rank step a share of the tensors, as if their gradients were equal.
    """

    def __init__(self, site: Site, num_optimizers: int) -> None:
        self._site = site
        self._calls_left = _STEPS_WATCHED * num_optimizers
        self._before: int | None = None

    def before_optimizer(self, optimizer: Optimizer) -> None:
        self._before = self._count(optimizer) if self._calls_left > 0 else None

    def after_optimizer(self, optimizer: Optimizer) -> None:
        self._calls_left -= 1
        before, self._before = self._before, None
        if before is not None and before != self._count(optimizer):
            raise _refusal(optimizer, "shares each step with ranks that have other gradients")

    def _count(self, optimizer: Optimizer) -> int | None:
        """The collectives so far in its group, unless that lies within the site."""
        group = getattr(optimizer, "process_group", None) or dist.group.WORLD
        if not isinstance(group, dist.ProcessGroup) or not dist.is_initialized():
            return None
        if set(dist.get_process_group_ranks(group)) <= set(self._site.ranks):
            return None
        return int(group._get_sequence_number_for_group())  # type: ignore[attr-defined]


class UndoWatch:
    """Finds an optimizer that writes the weights from a copy of its own, such as a master copy.

    It watches the step after each of the first results. A gradient can oppose a result too, so a
    step that takes one back is only a suspicion. The test is then to nudge a few weights once the
    gradient is known: any other optimizer steps from the nudged weights, and the nudge is removed.
    """

    def __init__(self, trained: Trained) -> None:
        self._trained = trained
        self._sample = Sample(trained)
        self._results_left = _RESULTS_WATCHED
        self._start: list[torch.Tensor] = []  # The weights at the start of this step.
        self._end: list[torch.Tensor] = []  # And at its end, before any result.
        self._last_steps: list[torch.Tensor] = []
        self._results: list[torch.Tensor] = []
        self._in_a_row = collections.Counter[int]()
        self._suspects: dict[int, torch.Tensor] = {}  # A nudge, by place in the sample.
        self._nudged: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # Before, and the nudge.

    def resume(self, results: int) -> None:
        """Goes on from a checkpoint of a run that had applied that many results."""
        self._results_left = _RESULTS_WATCHED - results

    def forget(self) -> None:
        """For when the weights have been set between two steps, or the state has been saved.

        A run that resumes from that state then nudges where this one does.
        """
        self._in_a_row.clear()
        self._start, self._last_steps, self._results, self._suspects = [], [], [], {}

    def before_result(self) -> None:
        """Call it at the end of every step, and `after_result` once any result is applied."""
        if self._results_left < 0:
            return
        self._end = self._sample.read()
        steps = [end - start for start, end in zip(self._start, self._end, strict=False)]
        triples = zip(steps, self._last_steps, self._results, strict=False)
        for place, (step, last_step, result) in enumerate(triples):
            if result.count_nonzero() < _LEAST_VALUES:
                continue
            in_a_row = self._in_a_row[place] + 1 if _takes_back(step, last_step, result) else 0
            self._in_a_row[place] = in_a_row % _SUSPICIOUS_RESULTS
            if in_a_row == _SUSPICIOUS_RESULTS:
                self._suspects[place] = 16 * step.abs().max() * result.sign()
        self._last_steps = steps

    def after_result(self, *, applied: bool) -> None:
        if self._results_left < 0:
            return
        self._results_left -= applied
        self._start = self._sample.read()
        pairs = zip(self._start, self._end, strict=True) if applied else ()
        self._results = [start - end for start, end in pairs]

    def before_optimizer(self, optimizer: Optimizer) -> None:
        """Nudges the suspected weights. Call it once the gradient is known."""
        if not self._suspects:
            return
        stepped, views = set(parameters_of([optimizer])), self._sample.views()
        for place in [each for each in self._suspects if self._sample.parameters[each] in stepped]:
            view = views[place]
            before = view.float().clone()
            view += self._suspects.pop(place).to(view)
            self._nudged[place] = before, view.float() - before

    def after_optimizer(self, optimizer: Optimizer) -> None:
        while self._nudged:
            place, (before, nudge) = self._nudged.popitem()
            view = self._sample.views()[place]
            if (view.float() - before).norm() < (1 - _UNDONE) * nudge.norm():
                name = self._trained.name_of(self._sample.parameters[place])
                evidence = f"overwrites {name} from a copy of its own in each step"
                raise _refusal(optimizer, evidence)
            view -= nudge.to(view.dtype)


def _takes_back(step: torch.Tensor, last_step: torch.Tensor, result: torch.Tensor) -> bool:
    """Whether b is near 1 in step = a * last_step - b * result. Momentum makes steps alike."""
    step, last_step, result = step.double(), last_step.double(), result.double()
    if (step + result).norm() < (1 - _UNDONE) * result.norm():  # It dwarfs the optimizer's work.
        return True
    if last_step.any():
        result = result - last_step * (result @ last_step) / (last_step @ last_step)
    # What is left of the result can be small beside the step, so the estimate of b is rough.
    return bool(((step + result) @ result).abs() < 0.5 * (result @ result))
