"""Finds a program's scripts and notebooks, and parses them. Nothing in them is run."""

import ast
import json
import os
import re
import warnings
from pathlib import Path
from typing import Any, Callable, Iterator, List, NamedTuple, Union

from pipestages.base.filesystem.files import read_text
from pipestages.errors import UserError

MAX_SCRIPT_BYTES = 2 << 20  # a syntax tree takes about a hundred times the memory of its text
MAX_NOTEBOOK_BYTES = 64 << 20  # most of it is pictures

_NOTEBOOK = ".ipynb"
_INSTALLED = ("site-packages", "dist-packages", "node_modules")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
# IPython's own lines: %magic, !command, name = !command, and name?
_MAGIC = re.compile(r"^([ \t]*)(?:(?:[\w, ]+= *)?[%!](?:.*\\\n)*.*|\?.*|[\w.]+\?+[ \t]*)$", re.MULTILINE)
_TIMED = re.compile(r"^([ \t]*)%time[ \t]+", re.MULTILINE)
_PYTHON_CELLS = ("%%time", "%%timeit", "%%capture", "%%prun")
_WRITTEN_SCRIPT = re.compile(r"%%(writefile|file) .*\.py\s")

Complain = Callable[[str], None]


class Piece(NamedTuple):
    """A script, or a cell of a notebook. `place` is what stands before a line's number in a report."""

    place: str
    tree: ast.Module


def files_in(path: Path, complain: Complain) -> Iterator[Path]:
    """`path` itself, or the scripts and notebooks below it, apart from hidden and installed ones."""
    if not path.is_dir():
        yield path
        return
    for folder, below, names in os.walk(str(path), onerror=lambda error: complain(_explained(error.filename, error))):
        below[:] = sorted(name for name in below if _is_own(Path(folder, name)))
        for link in filter(Path.is_symlink, (Path(folder, name) for name in below)):
            if not {path.resolve()} & {link.resolve(), *link.resolve().parents}:
                complain(f"{link} is a link to another folder, which is not followed. Check it by its own name.")
        wanted = (name for name in names if name.lower().endswith((".py", _NOTEBOOK)) and not name.startswith("."))
        yield from (Path(folder, name) for name in sorted(wanted))


def pieces_of(path: Path, complain: Complain) -> List[Piece]:
    """What can be parsed of a file. `complain` is told of the rest."""
    try:
        if not path.is_file():
            raise UserError(f"{path} is not a regular file.")
        if path.suffix.lower() == _NOTEBOOK:
            return _cells(path, complain)
        if path.stat().st_size > MAX_SCRIPT_BYTES:
            raise UserError(f"{path} is larger than the limit of {MAX_SCRIPT_BYTES >> 20} MiB for a script.")
        return [_parsed(str(path), path.read_bytes())]  # as bytes, so that it is decoded as Python would
    except UserError as error:
        complain(str(error))
    except OSError as error:
        complain(_explained(path, error))
    return []


def _is_own(folder: Path) -> bool:
    is_environment = any(os.path.exists(str(folder / mark)) for mark in _ENVIRONMENT_MARKS)
    return not (folder.name.startswith(".") or folder.name in _INSTALLED or is_environment)


def _explained(path: Any, error: OSError) -> str:
    return f"{path} cannot be read: {error.strerror}."


def _cells(path: Path, complain: Complain) -> List[Piece]:
    text, pieces = read_text(path, MAX_NOTEBOOK_BYTES), []
    try:
        cells = enumerate(json.loads(text)["cells"], 1)
        code = {number: "".join(cell["source"]) for number, cell in cells if cell["cell_type"] == "code"}
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{error.lineno}: this is not a notebook's JSON ({error.msg}).") from None
    except (LookupError, TypeError, RecursionError):
        raise UserError(f"{path} is not a notebook of format 4. Open it in Jupyter, and save it again.") from None
    for number, source in code.items():
        try:
            pieces.append(_parsed_cell(f"{path}:cell {number}", source.replace("\r\n", "\n")))
        except UserError as error:
            complain(str(error))
    return pieces


def _parsed_cell(place: str, source: str) -> Piece:
    start = source.lstrip()
    if len(source) > MAX_SCRIPT_BYTES:
        raise UserError(f"{place} is larger than the limit of {MAX_SCRIPT_BYTES >> 20} MiB for a cell.")
    if start.startswith("%%") and not (start.split()[0] in _PYTHON_CELLS or _WRITTEN_SCRIPT.match(start)):
        return _parsed(place, "")  # a cell in another language
    try:
        return _parsed(place, source)  # first as it is: a continued line of Python may begin with % or != too
    except UserError:
        blanked = _MAGIC.sub(lambda line: line[1] + "pass" + "\n" * line[0].count("\n"), _TIMED.sub(r"\1", source))
        return _parsed(place, blanked)


def _parsed(place: str, source: Union[str, bytes]) -> Piece:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of the program's style, such as an unknown escape in a string
            return Piece(place, ast.parse(source))
    except (SyntaxError, ValueError) as error:
        line, cause = getattr(error, "lineno", None), getattr(error, "msg", error)
        if isinstance(source, bytes) and b"\0" in source:
            line, cause = None, "it has zero bytes, as UTF-16 does: save it as UTF-8"
        raise UserError(f"{place}{f':{line}' if line else ''}: this Python cannot parse it ({cause}).") from None
    except (RecursionError, MemoryError):
        raise UserError(f"{place}: this Python cannot parse it (it is nested too deeply).") from None
