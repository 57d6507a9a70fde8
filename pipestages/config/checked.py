"""A checked config: flat keys, each with its type and default."""

import enum
import os
import reprlib
from typing import Any, Dict, FrozenSet, Iterable, Iterator, List, Mapping, Optional

from pipestages.base import values
from pipestages.base.documents import normal_spelling
from pipestages.base.notices import report_once
from pipestages.config.keys import COMMON_KEYS, Key, Role
from pipestages.errors import UserError, suggest


class Config(Mapping[str, Any]):
    """A checked config: a read-only mapping that holds every key of a model, under its main name.

    `Config.parse` makes one from raw settings.

    Args:
        keys: the model's keys, by name.
        settings: checked values, by name. A key that is absent gets its default.
        given: the names that the user set. They are kept as the attribute `given`.
    """

    def __init__(self, keys: Mapping[str, Key], settings: Mapping[str, Any], given: Iterable[str]) -> None:
        self._keys = keys
        self._settings = {name: settings.get(name, key.default) for name, key in keys.items()}
        self.given: FrozenSet[str] = frozenset(given)

    @classmethod
    def parse(cls, keys: Iterable[Key], *layers: Mapping[str, Any]) -> "Config":
        """The config that raw settings describe. An unknown key or a bad value raises `UserError`.

        Args:
            keys: the model's own keys. One with the name of a common key replaces it.
            layers: mappings of raw settings, under any name or spelling. A later one overrides an earlier one.
        """
        table = _table(keys)
        settings: Dict[str, Any] = {}
        for layer in layers:
            settings.update(parse_layer(table, layer))
        settings = {name: value for name, value in settings.items() if value is not None}
        return cls(table, settings, given=settings)

    def replace(self, **derived: Any) -> "Config":
        """A copy with some values replaced.

        Args:
            derived: values that the model has worked out, by name. They are not checked, and do not count as given.
        """
        unknown = sorted(set(derived) - set(self._keys))
        if unknown:
            raise KeyError(f"{', '.join(unknown)}: not among the model's keys")
        return Config(self._keys, {**self._settings, **derived}, self.given)

    def names(self, role: Role) -> List[str]:
        """The names of the keys that have a role.

        Args:
            role: the role to look for.
        """
        return [name for name, key in self._keys.items() if key.role is role]

    def __getitem__(self, name: str) -> Any:
        return self._settings[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._settings)

    def __len__(self) -> int:
        return len(self._settings)

    def __repr__(self) -> str:
        return f"Config({self._settings!r})"


def parse_layer(table: Mapping[str, Key], layer: Mapping[str, Any]) -> Dict[str, Any]:
    """The raw settings in `layer`, checked against the keys in `table`, under their main names. None is unset."""
    by_spelling = _by_spelling(table)
    settings: Dict[str, Any] = {}
    spelt_as: Dict[str, str] = {}
    for name, raw in layer.items():
        key = by_spelling.get(normal_spelling(name))
        if key is None:
            raise UserError(f"Unknown key {reprlib.repr(name)}.{suggest(str(name), list(table))}")
        value = _convert(key, name, raw)
        if settings.setdefault(key.name, value) != value:
            raise UserError(
                f"{spelt_as[key.name]} is {settings[key.name]} but {name} is {value}; they are one setting. Keep one."
            )
        spelt_as[key.name] = name
    return settings


def pipeline_settings(keys: Iterable[Key], opts: Mapping[str, Any]) -> Dict[str, Any]:
    """The entries of a script's `opts` that bear on a pipeline, still raw. The others are reported once."""
    known = {spelling for spelling, key in _by_spelling(_table(keys)).items() if not key.commands_only}
    left = [str(name) for name, raw in opts.items() if normal_spelling(name) not in known and raw is not None]
    if left:
        report_once(f"Only the pipeline is built from opts. These keys are left to your program: {', '.join(left)}.")
    return {name: raw for name, raw in opts.items() if normal_spelling(name) in known}


def _table(keys: Iterable[Key]) -> Dict[str, Key]:
    return {key.name: key for key in (*COMMON_KEYS, *keys)}


def _by_spelling(table: Mapping[str, Key]) -> Dict[str, Key]:
    return {normal_spelling(name): key for key in table.values() for name in (key.name, *key.aliases)}


def _as_in_a_file(raw: Any) -> Any:
    """A script may give a member of an enum, a path, a range or a NumPy array."""
    if isinstance(raw, (enum.Enum, os.PathLike)):
        return raw.name if isinstance(raw, enum.Enum) else os.fspath(raw)
    return list(raw) if isinstance(raw, range) or getattr(raw, "ndim", 0) == 1 else raw


def _convert(key: Key, name: str, raw: Any) -> Optional[Any]:
    if raw is None or (isinstance(raw, str) and not raw.strip()):
        return None
    return values.checked(name, raw, lambda value: key.type(_as_in_a_file(value)))
