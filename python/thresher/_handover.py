"""What a replica of an elastic job gives to newcomers beside its weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from thresher import _core, _data


class Handover:
    """The objects in `state=`. The native replica calls the last two methods."""

    def __init__(self, objects: Mapping[str, Any] | None) -> None:
        self._objects = dict(objects or {})

    def layout(self) -> list[str]:
        """Lines that the workers compare."""
        return [f"state of {', '.join(sorted(map(str, self._objects))) or 'nothing'}"]

    def check(self) -> None:
        """Raises now what would otherwise fail when a newcomer comes."""
        self.save(_core.Part.WHOLE, b"")

    def save(self, part: _core.Part, note: bytes) -> bytes:
        chosen = {} if part == _core.Part.BULK else self._objects
        return _data.dumps({name: each.state_dict() for name, each in chosen.items()})

    def load(self, part: _core.Part, data: bytes) -> None:
        for name, state in _data.loads(data).items():
            self._objects[name].load_state_dict(state)
