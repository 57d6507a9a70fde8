"""Finding the files that a config names."""

import fnmatch
from typing import List, Sequence, Union

from pipestages.base import values
from pipestages.base.filesystem.listing import listed, report_left_out
from pipestages.base.filesystem.paths import AnyPath, PathLike, as_path, matching
from pipestages.errors import UserError

Patterns = Union[PathLike, Sequence[PathLike]]


def find_files(patterns: Patterns, *in_folder: str, expected: str = "") -> List[str]:
    """The files that comma-separated globs match, each once. What exists under its very name is no glob.

    A folder stands for the files in it that match the first of the globs `in_folder` to match any, in any letter
    case. What else it holds is reported, unless it matches `expected`.
    """
    files: List[AnyPath] = []
    for pattern in _parts(patterns):
        path = as_path(pattern)
        found = _in_folder(path, in_folder, expected) if path.is_dir() else [m for m in matching(path) if m.is_file()]
        if not found:
            raise UserError(f"No file matches {pattern}.")
        files += found
    if not files:
        raise UserError("No data file is named.")
    return list({file.resolve(): str(file) for file in files}.values())


def _parts(patterns: Patterns) -> List[str]:
    if isinstance(patterns, (list, tuple)):
        return [_expanded(str(part)) for part in patterns if part]
    whole = str(patterns)
    if "," not in whole or matching(_expanded(whole)):
        return [_expanded(whole)] if whole else []
    return [_expanded(part.strip()) for part in whole.split(",") if part.strip()]


def _expanded(pattern: str) -> str:
    return pattern if as_path(pattern).exists() else values.path(pattern)


def _in_folder(folder: AnyPath, globs: Sequence[str], expected: str) -> List[AnyPath]:
    entries = listed(folder)
    for glob in globs:
        found = [entry for entry in entries if fnmatch.fnmatchcase(entry.name.lower(), glob) and entry.is_file()]
        if found:
            others = sorted(set(entries) - set(found), key=str)
            report_left_out([one for one in others if not fnmatch.fnmatchcase(one.name, expected)], f"not {glob}")
            return found
    raise UserError(
        f"No file in {folder} matches {' or '.join(globs)}. For other names, or for subfolders, give a pattern such "
        f"as '{folder}/**/*.txt'."
    )
