"""Paths to the layers of a model whose parts are nested attributes, lists and dicts."""

import contextlib
import copy
import difflib
import inspect
import re
from collections import deque
from typing import Any, Callable, Dict, Iterator, List, Mapping, Sequence, Tuple, Union

from pipestages.errors import UserError
from pipestages.tfcompat import tf

Key = Union[str, int]
Path = Tuple[Key, ...]

_MOST_SEARCHED = 20000  # objects, when looking for the paths nearest to a wrong one
_LONGEST_PATH = 1000  # characters
_INDEX = re.compile(r"-?[0-9]+")


def path_name(path: Path) -> str:
    return "".join(f"__{key}" if isinstance(key, int) else f".{key}" for key in path).lstrip(".")


def find(model: Any, text: str) -> Tuple[Path, Any]:
    """The path that `text` spells, and what is there. An index is `name__2`, `name.2` or `name[2]`."""
    if not isinstance(text, str) or not 0 < len(text.strip()) <= _LONGEST_PATH:
        raise UserError(f"A path is text of 1 to {_LONGEST_PATH} characters, such as 'blocks__2', not {text!r:.60}.")
    words = deque(word.strip() for word in re.sub(r"\[['\"]?([^]'\"]*)['\"]?\]", r".\1", text).lstrip(".").split("."))
    path, found = (), model  # type: Path, Any
    while words:
        word, children = words.popleft(), _children(found)
        name, _, index = word.rpartition("__")
        if word not in children and _INDEX.fullmatch(index) and name:
            words.extendleft([index, name])
            continue
        key: Key = int(word) if word not in children and _INDEX.fullmatch(word) else word
        if isinstance(key, int) and key < 0 and isinstance(found, (list, tuple)):
            key += len(found)
        if key not in children:
            raise UserError(f"{type(model).__name__} has nothing at {text!r}. {_nearest(model, path, [word, *words])}")
        path, found = (*path, key), children[key]
    return path, found


def find_layer(model: Any, text: str) -> Path:
    """Like `find`, for something that the model calls and that this path alone picks out."""
    path, found = find(model, text)
    if not callable(found):
        kind = type(found).__name__
        raise UserError(f"{text!r} is a {kind}, not a layer that the model calls. {_nearest(model, path, [])}")
    trail = _trail(model, path)
    for depth, (holder, part) in enumerate(zip(trail, trail[1:-1])):
        twins = [path_name((*path[:depth], key)) for key, child in _children(holder).items() if child is part]
        if len(twins) > 1 and isinstance(holder, (list, tuple)):
            raise UserError(
                f"{text!r} is ambiguous, since {' and '.join(twins[:2])} are one object. "
                f"Use {path_name(path[: depth + 1])!r} itself."
            )
    return path


@contextlib.contextmanager
def replaced(model: Any, path: Path, replace: Callable[[Any], Any]) -> Iterator[None]:
    """Inside the scope, the model finds `replace(layer)` where it keeps the layer.

    Only one attribute changes, behind the back of Keras's tracking. Lists and dicts below it are copied, not edited.
    """
    trail = _trail(model, path)
    value, depth = replace(trail[-1]), len(path) - 1
    while not _has_attribute(trail[depth], path[depth]):
        value = _copy_with(trail[depth], path[depth], value)
        depth -= 1
    attributes, name = vars(trail[depth]), path[depth]
    attributes[name] = value
    try:
        yield
    finally:
        attributes[name] = trail[depth + 1]


def _trail(model: Any, path: Path) -> List[Any]:
    trail = [model]
    for key in path:
        if key not in _children(trail[-1]):
            raise UserError(f"{type(model).__name__} no longer has anything at {path_name(path)!r}.")
        trail.append(_children(trail[-1])[key])
    return trail


def _children(value: Any) -> Dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    is_opaque = inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)
    return {} if is_opaque or tf.is_tensor(value) else getattr(value, "__dict__", {})


def _has_attribute(holder: Any, key: Key) -> bool:
    return isinstance(key, str) and not isinstance(holder, (Mapping, list, tuple))


def _copy_with(container: Any, key: Any, value: Any) -> Any:
    if isinstance(container, tuple):
        items = [value if index == key else item for index, item in enumerate(container)]
        return getattr(container, "_make", tuple)(items)
    plain = dict if isinstance(container, Mapping) else list
    result = copy.copy(container) if callable(container) else plain(container)
    result[key] = value
    return result


def _layer_paths(model: Any) -> Iterator[Path]:
    """Breadth first, so that an object with several paths is opened under its shortest."""
    waiting, seen = deque([((), model)]), {id(model)}  # type: Any, Any
    while waiting and len(seen) < _MOST_SEARCHED:
        path, holder = waiting.popleft()
        for key, child in _children(holder).items():
            if isinstance(key, (str, int)) and not str(key).startswith("_"):
                if callable(child):
                    yield (*path, key)
                if id(child) not in seen:
                    seen.add(id(child))
                    waiting.append(((*path, key), child))


def _nearest(model: Any, known: Path, rest: Sequence[str]) -> str:
    names = {path_name(path).lower(): path_name(path) for path in _layer_paths(model)}
    wrong = path_name((*known, *(int(word) if _INDEX.fullmatch(word) else word for word in rest))).lower()
    nearest = difflib.get_close_matches(wrong, names, n=5, cutoff=0)
    return f"The nearest layers are: {', '.join(names[name] for name in nearest)}." if names else "It has no layers."
