"""Changes to other people's modules, each of which can be taken back."""

import contextlib
from typing import Any, Callable, MutableMapping

_ABSENT = object()


class Patches:
    """A list of changes, which `undo` takes back."""

    def __init__(self) -> None:
        self._undoing = contextlib.ExitStack()

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute of a module, a class or an object."""
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        self.on_undo(lambda: delattr(owner, name) if before is _ABSENT else setattr(owner, name, before))

    def set_item(self, mapping: MutableMapping[str, Any], key: str, value: Any) -> None:
        """Set an entry of `sys.modules`, `os.environ` or the like."""
        before = mapping.get(key, _ABSENT)
        mapping[key] = value
        self.on_undo(lambda: mapping.pop(key, None) if before is _ABSENT else mapping.__setitem__(key, before))

    def on_undo(self, action: Callable[[], Any]) -> None:
        self._undoing.callback(action)

    def undo(self) -> None:
        """Take every change back, the newest first."""
        self._undoing.close()
