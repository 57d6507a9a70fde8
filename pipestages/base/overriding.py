"""Changes one object for a while, behind the back of its `__setattr__`, which in Keras tracks what it is given."""

import contextlib
from typing import Any, Iterator


@contextlib.contextmanager
def attributes(instance: Any, **values: Any) -> Iterator[None]:
    own = vars(instance)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)
        own.update(before)


@contextlib.contextmanager
def overridden(instance: Any, **members: Any) -> Iterator[None]:
    """For what Python looks up in the class: `__call__`, or a property. Other objects of the class are not touched."""
    kind = type(instance)
    metaclass: Any = type(kind)
    special = metaclass(kind.__name__, (kind,), {"__module__": kind.__module__, **members})
    object.__setattr__(instance, "__class__", special)
    try:
        yield
    finally:
        object.__setattr__(instance, "__class__", kind)
