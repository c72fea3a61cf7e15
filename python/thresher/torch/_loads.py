"""Notices when weights are loaded into a model behind its replica's back."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import torch
from torch import nn

from thresher.torch._copies import ModuleHook
from thresher.torch._fingerprints import Fingerprinter
from thresher.torch._site import Site
from thresher.torch._tensors import Trained


class LoadWatch:
    """Weights that are swapped in for a while, as an average may be for scoring, do no harm."""

    def __init__(
        self, module: nn.Module, trained: Trained, site: Site, cleanup: contextlib.ExitStack
    ) -> None:
        self._module = module
        self._trained = trained
        self._site = site
        self._fingerprinter = Fingerprinter(trained.device)
        self._before: torch.Tensor | None = None
        self._forward_hook = cleanup.enter_context(contextlib.ExitStack())
        for each in module.modules():
            if any(parameter in trained for parameter in each.parameters(recurse=False)):
                # PyTorch 2.4 has only the private name.
                handle = each._register_load_state_dict_pre_hook(ModuleHook(self._note))
                cleanup.callback(handle.remove)

    def watch(self, before_training: Callable[[], None]) -> None:
        """Notes the weights, and until `forget` calls that before a forward pass that trains."""
        self.forget()
        self._note()

        def before_forward(*_: object) -> None:
            if torch.is_grad_enabled():
                before_training()

        hook = ModuleHook(torch.compiler.disable(before_forward))
        handle = self._module.register_forward_pre_hook(hook, prepend=True)
        self._forward_hook.callback(handle.remove)

    def forget(self) -> None:
        self._before = None
        self._forward_hook.close()

    @property
    def watching(self) -> bool:
        """Whether there has been a load, or a call of `watch`, since `forget`."""
        return self._before is not None

    def changed(self) -> bool:
        """Whether the weights differ from those at `watch`, or before a load since `forget`."""
        if self._before is None:
            return False
        return bool(self._site.sum((self._before != self.fingerprints()).sum().view(1)).item())

    def _note(self, *_: object) -> None:
        if self._before is None:
            self._before = self.fingerprints()

    def fingerprints(self) -> torch.Tensor:
        """Of each of this rank's parts."""
        return self._fingerprinter.of_each(self._trained.parts().values())
