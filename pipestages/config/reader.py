"""Config files, their entries and `--set` arguments, as raw settings. The keys' types are applied later."""

import os
from pathlib import Path
from typing import Any, Dict, Optional

from pipestages.base.documents import parse_value, read_mapping
from pipestages.base.filesystem.files import bundled_configs
from pipestages.errors import UserError, suggest

_SUFFIXES = (".yml", ".yaml", ".json")


def find_config(source: str, folder: str = "") -> Path:
    """The file that `source` names, or else the bundled config of that name, in the bundled `folder`."""
    if os.path.exists(source) and not os.path.isdir(source):
        return Path(source)
    files = sorted((bundled_configs() / folder).glob("*"))
    bundled = {path.stem: path for path in files if path.suffix in _SUFFIXES}
    if source.lower() in bundled:
        return bundled[source.lower()]
    hint = suggest(source, bundled)
    if os.path.isdir(source):
        hint = " It is a folder; a run's folder goes after --output."
    elif "=" in source:
        hint = " Each KEY=VALUE needs its own --set."
    raise UserError(f"{source} is neither a file nor a bundled config ({', '.join(bundled)}).{hint}")


def read_settings(path: Path, entry: Optional[str] = None) -> Dict[str, Any]:
    """The settings of a flat file, or of one entry in a file of named entries."""
    content = read_mapping(path)
    entries = [name for name, value in content.items() if isinstance(value, dict)]
    if entry is not None:
        if entry not in entries:
            known = f"Its entries are {', '.join(entries)}." if entries else "It is a single config: leave out --name."
            raise UserError(f"{path} has no entry {entry!r}. {known}{suggest(entry, entries)}")
        return content[entry]
    if len(entries) < len(content):
        return content
    if len(entries) > 1:
        raise UserError(f"{path} has several entries. Choose one with --name: {', '.join(entries)}.")
    return content[entries[0]]


def parse_override(argument: str) -> Dict[str, Any]:
    """`KEY=VALUE` as a setting. A value in brackets or quotes is YAML; any other is taken as it stands."""
    name, equals, text = (part.strip() for part in argument.partition("="))
    if not name or not equals:
        raise UserError(f"--set takes KEY=VALUE, not {argument!r}.")
    if text.startswith(("[", "{", "'", '"')) or text.lower() == "null":
        return {name: parse_value(text, f"--set {name}")}
    return {name: text}
