"""Finding the files that a config names."""

import glob
import os
from pathlib import Path
from typing import List, Sequence, Union

from pipestages.errors import UserError
from pipestages.files import PathLike

Patterns = Union[PathLike, Sequence[PathLike]]


def find_files(patterns: Patterns, in_folder: str) -> List[str]:
    """The files that comma-separated globs match, each once. A folder stands for its files that match `in_folder`."""
    if isinstance(patterns, (str, Path)):
        patterns = [patterns] if os.path.exists(patterns) else [part.strip() for part in str(patterns).split(",")]
    files: List[str] = []
    for pattern in filter(None, map(str, patterns)):
        pattern = os.path.expanduser(os.path.expandvars(pattern))
        if os.path.isdir(pattern):
            pattern = os.path.join(glob.escape(pattern), in_folder)
        matches = [pattern] if os.path.isfile(pattern) else sorted(filter(os.path.isfile, glob.glob(pattern)))
        if not matches:
            raise UserError(f"No file matches {pattern}.")
        files += matches
    if not files:
        raise UserError("No data file is named.")
    return list(dict.fromkeys(map(os.path.normpath, files)))
