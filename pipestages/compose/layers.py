"""Layers: functions that read named values and write named values."""

import functools
import inspect
from collections import Counter
from typing import Any, Callable, Dict, Iterable, List, Mapping, Optional, Sequence, Set, Tuple, Union

from pipestages.errors import UserError

Names = Union[str, Sequence[str]]


class Layer:
    """The smallest piece of a model that can be given to a stage.

    Args:
        name: what assignments and errors call the layer. It is no scope, so it does not reach variable names.
        function: its parameter names pick its arguments from the dataset's fields, the pipeline's inputs and the
            results of earlier layers. A parameter with a default is optional, and a keyword bound by
            `functools.partial` is left alone. It returns a dict of new values.
        reads: names to pass by position, for a function whose parameters are called something else. None passes
            the values that its parameters name.
        writes: the name of the function's result, or a name for each member of the tuple that it returns. None
            means that it returns a dict.

    Attributes:
        reads: every name that the layer uses if it is there.
        requires: the names that it cannot do without.
        writes: the names that it is known to set. Those in a returned dict are not known until it is called.
    """

    def __init__(
        self, name: str, function: Callable[..., Any], reads: Optional[Names] = None, writes: Optional[Names] = None
    ) -> None:
        if not callable(function):
            raise UserError(f"Layer {name!r} needs a function, not {type(function).__name__}.")
        self.name = name
        self.function = function
        self._by_position = reads is not None
        self._returns_one_value = isinstance(writes, str)
        self.reads, self.requires = _parameters(name, function) if reads is None else (as_names(reads),) * 2
        self.writes = as_names(writes or ())

    def __repr__(self) -> str:
        return f"Layer({self.name!r}, reads={self.reads}, writes={self.writes})"

    def __call__(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Call the function on the values that it reads, and return those that it wrote.

        Args:
            values: all values that are available, by name.
        """
        if self._by_position:
            return self._named(self.function(*[values[name] for name in self.reads]))
        return self._named(self.function(**{name: values[name] for name in self.reads if name in values}))

    def _named(self, result: Any) -> Mapping[str, Any]:
        if self._returns_one_value and result is not None:
            return {self.writes[0]: result}
        if self.writes and isinstance(result, (list, tuple)) and len(result) == len(self.writes):
            return dict(zip(self.writes, result))
        if not self.writes and isinstance(result, Mapping):
            return result
        found = f"{len(result)} values" if isinstance(result, (list, tuple)) else type(result).__name__
        if self.writes:
            raise UserError(f"Layer {self.name!r} should return {', '.join(self.writes)}, but returned {found}.")
        raise UserError(
            f"Layer {self.name!r} returned {found}. Return a dict of named values, or name the result with `writes`."
        )


def chain(steps: Union[Mapping[str, Callable[..., Any]], Iterable[Any]], value: str = "x") -> List[Layer]:
    """Layers from tensor-to-tensor functions, each of which takes the result of the one before.

    Args:
        steps: a dict from name to function, or a list of (name, function) pairs or of functions, which are then
            named by their position.
        value: the name of the value that each layer reads and replaces.
    """
    entries = steps.items() if isinstance(steps, Mapping) else steps
    pairs = [entry if isinstance(entry, tuple) else (str(index), entry) for index, entry in enumerate(entries)]
    return [Layer(name, function, reads=value, writes=value) for name, function in pairs]


def as_names(names: Names) -> Tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def refuse_repeats(names: Iterable[str], where: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise UserError(f"The name {name!r} occurs {count} times in {where}. Each must have a name of its own.")


def _parameters(layer: str, function: Callable[..., Any]) -> Tuple[Tuple[str, ...], Tuple[str, ...]]:
    """The names that `function` takes, and those of them that have no default."""
    bound = _bound_keywords(function)
    free: Dict[str, bool] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise UserError(
                f"Layer {layer!r} has the parameter `{parameter}`, which names no value. "
                "Name each parameter, or list the values that it takes in `reads`."
            )
        if name not in bound:
            free[name] = parameter.default is parameter.empty
    return tuple(free), tuple(name for name, required in free.items() if required)


def _bound_keywords(function: Callable[..., Any]) -> Set[str]:
    if isinstance(function, functools.partial):
        return set(function.keywords) | _bound_keywords(function.func)
    return set()
