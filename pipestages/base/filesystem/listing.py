"""What is in a user's folder of data, on any file system."""

from typing import List, Sequence

from pipestages.base.filesystem.paths import AnyPath
from pipestages.base.notices import report_once
from pipestages.errors import UserError

_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir", "lost+found")


def listed(folder: AnyPath) -> List[AnyPath]:
    """The entries of a folder, by name, without the hidden ones and those that systems and archivers leave."""
    try:
        entries: List[AnyPath] = [entry for entry in folder.iterdir() if visible(entry.name)]
    except OSError as error:
        raise UserError(f"Cannot read {folder}: {error.strerror}.") from None
    return sorted(entries, key=lambda entry: entry.name)


def visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _CLUTTER


def report_left_out(paths: Sequence[object], reason: str) -> None:
    """One notice for all the files and folders that a reader passes over for one reason."""
    if paths:
        others = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
        report_once(f"Left out, as {reason}: {paths[0]}{others}.")
