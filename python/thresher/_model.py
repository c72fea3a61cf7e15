"""What a replica's weights are a part of. <thresher/model.h> has the contract."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from thresher import _core

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Untrained(Protocol):
    """A model's frozen weights and buffers."""

    def forms(self) -> list[_core.ModelTensor]: ...
    def fingerprints(self) -> list[int]: ...
    def read(self, number: int) -> NDArray[np.uint8]: ...
    def write(self, number: int, values: NDArray[np.uint8]) -> None: ...


class Model(NamedTuple):
    trained: dict[str, _core.ModelTensor]
    untrained: Untrained | None = None

    @staticmethod
    def of_arrays(arrays: Mapping[str, Any]) -> Model:
        shaped = {name: each for name, each in arrays.items() if hasattr(each, "shape")}
        return Model(
            {name: _core.ModelTensor([name], list(each.shape)) for name, each in shaped.items()}
        )
