"""A policy's settings as people write them, in a config, a file of their own or Habana's gaudi_config.json."""

import reprlib
from pathlib import Path
from typing import Any, Dict, List, Mapping

from pipestages.base import values
from pipestages.base.documents import MAX_BYTES, normal_spelling
from pipestages.base.filesystem.files import read_text
from pipestages.base.filesystem.paths import AnyPath
from pipestages.errors import UserError, suggest
from pipestages.precision import gaudi, op_lists

FORMAT_VERSION = 1
_LISTS = ("low_precision_ops", "float32_ops")
_NAMES = values.list_of(values.text)
_TYPES: Dict[str, values.ValueType] = {
    "format_version": values.integer(1),
    "autocast": lambda value: value,  # the policy itself checks it
    **dict.fromkeys((*_LISTS, *gaudi.LISTS), _NAMES),
    **{name + "_file": values.path for name in _LISTS},
    **dict.fromkeys((gaudi.AUTOCAST, gaudi.HMP, *gaudi.SWITCHES, *gaudi.SWITCHES.values()), values.boolean),
}


def arguments_of(raw: Mapping[Any, Any], folder: AnyPath) -> Dict[str, Any]:
    """A policy's arguments. Files of ops are looked for in `folder`."""
    settings = _typed(raw)
    if settings.pop("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise UserError(f"This release reads format_version {FORMAT_VERSION} only. Upgrade pipestages.")
    habanas = {key: settings.pop(key) for key in gaudi.KEYS if key in settings}
    arguments = gaudi.translated(habanas)
    for name in _LISTS:
        if name + "_file" in settings:
            _put(settings, name, read_op_list(folder / settings.pop(name + "_file")))
    for name, value in settings.items():
        _put(arguments, name, value)
    return arguments


def read_op_list(path: Path) -> List[str]:
    """One op a line. Blank lines and what follows a # are left out."""
    lines = enumerate((line.partition("#")[0].strip() for line in read_text(path, MAX_BYTES).split("\n")), 1)
    return [op_lists.spelling(name, f"{path}, line {number}") for number, name in lines if name]


def _typed(raw: Mapping[Any, Any]) -> Dict[str, Any]:
    settings: Dict[str, Any] = {}
    for spelt, value in raw.items():
        name = normal_spelling(spelt)
        if name not in _TYPES and name not in gaudi.BOOKKEEPING:
            raise UserError(f"A precision policy has no key {reprlib.repr(spelt)}.{suggest(name, _TYPES)}")
        if name in _TYPES and value is not None and value != "":
            _put(settings, name, values.checked(name, value, _TYPES[name]))
    return settings


def _put(settings: Dict[str, Any], name: str, value: Any) -> None:
    if settings.setdefault(name, value) != value:
        raise UserError(f"Two keys set {name}, and they disagree. Keep one.")
