"""Finding the files that a config names."""

import glob
import os
from pathlib import Path
from typing import List, Sequence, Union

from pipestages.base.files import PathLike
from pipestages.errors import UserError

Patterns = Union[PathLike, Sequence[PathLike]]


def find_files(patterns: Patterns, *in_folder: str) -> List[str]:
    """The files that comma-separated globs match, each once.

    A folder stands for the files that match the first of the globs `in_folder` to match any.
    """
    if isinstance(patterns, (str, Path)):
        patterns = [patterns] if os.path.exists(patterns) else [part.strip() for part in str(patterns).split(",")]
    files: List[str] = []
    for pattern in filter(None, map(str, patterns)):
        pattern = os.path.expanduser(os.path.expandvars(pattern))
        tried = [os.path.join(glob.escape(pattern), one) for one in in_folder] if os.path.isdir(pattern) else [pattern]
        matches = next(filter(None, map(_matches, tried)), None)
        if matches is None:
            raise UserError(f"No file matches {' or '.join(tried)}.")
        files += matches
    if not files:
        raise UserError("No data file is named.")
    return list(dict.fromkeys(map(os.path.normpath, files)))


def _matches(pattern: str) -> List[str]:
    return [pattern] if os.path.isfile(pattern) else sorted(filter(os.path.isfile, glob.glob(pattern)))
