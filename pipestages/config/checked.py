"""A checked config: flat keys, each with its type and default."""

import reprlib
from typing import Any, Dict, FrozenSet, Iterable, Iterator, List, Mapping, Optional

from pipestages.base.documents import normal_spelling
from pipestages.config.keys import COMMON_KEYS, Key, Role
from pipestages.errors import UserError, suggest


class Config(Mapping[str, Any]):
    """A read-only mapping that holds every key of a model, under its main name.

    Attributes:
        given: the names that the user set; the others hold their defaults.
    """

    def __init__(self, keys: Mapping[str, Key], settings: Mapping[str, Any], given: Iterable[str]) -> None:
        self._keys = keys
        self._settings = {name: settings.get(name, key.default) for name, key in keys.items()}
        self.given: FrozenSet[str] = frozenset(given)

    @classmethod
    def parse(cls, keys: Iterable[Key], *layers: Mapping[str, Any]) -> "Config":
        """Checks raw settings against the common keys and `keys`. A later layer overrides an earlier one."""
        table = {key.name: key for key in (*COMMON_KEYS, *keys)}
        settings: Dict[str, Any] = {}
        for layer in layers:
            settings.update(parse_layer(table, layer))
        settings = {name: value for name, value in settings.items() if value is not None}
        return cls(table, settings, given=settings)

    def replace(self, **derived: Any) -> "Config":
        """A copy with values that a model has worked out. They do not count as given."""
        unknown = sorted(set(derived) - set(self._keys))
        if unknown:
            raise KeyError(f"{', '.join(unknown)}: not among the model's keys")
        return Config(self._keys, {**self._settings, **derived}, self.given)

    def names(self, role: Role) -> List[str]:
        """The keys that have this role."""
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
    by_spelling = {normal_spelling(name): key for key in table.values() for name in (key.name, *key.aliases)}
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


def _convert(key: Key, name: str, raw: Any) -> Optional[Any]:
    if raw is None or (isinstance(raw, str) and not raw.strip()):
        return None
    try:
        return key.type(raw)
    except ValueError as error:
        complaint = str(error)
        raise UserError(f"{name} is {reprlib.repr(raw)}: {complaint}{'' if complaint[-1:] in '.?' else '.'}") from None
