"""Paths as users give them: local ones, and addresses with any scheme that `tf.io.gfile` has.

`as_path` turns either into an object with the methods of `pathlib.Path`. A path means itself, whatever characters it
has. Only `matching` reads patterns.
"""

import contextlib
import glob
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Iterator, List, Union

from pipestages.base.filesystem.remote import RemotePath, gfile
from pipestages.base.optional import require
from pipestages.errors import UserError

AnyPath = Union[Path, RemotePath]
PathLike = Union[str, Path, RemotePath]

_ADDRESS = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):(//?)(.*)", re.DOTALL)
_WILDCARD = re.compile(r"[*?[]")
_PATTERN_CHARACTER = re.compile(r"[*?[\\]")


def as_path(source: Union[PathLike, bytes]) -> AnyPath:
    """A `Path` for a local path or a `file://` address, and else a `RemotePath`. Refuses an unknown scheme."""
    if isinstance(source, RemotePath):
        return source
    text = os.fsdecode(source)
    address = _ADDRESS.fullmatch(text)
    if address is None or (address.group(2) == "/" and os.path.isdir(address.group(1) + ":")):
        return Path(text)
    scheme, slashes, place = address.group(1).lower(), address.group(2), address.group(3)
    if slashes == "/":
        raise UserError(f"{text} needs two slashes after {scheme}:. Give an address as text: pathlib.Path drops one.")
    if scheme == "file":
        host, slash, rest = place.partition("/")
        if host not in ("", "localhost") or not slash:
            raise UserError(f"{text} names the host {host!r}. A local address has three slashes: file:///folder.")
        return Path("/" + rest)
    if not _has_scheme(scheme):
        raise UserError(
            f"Cannot use {text}: this TensorFlow has no file system for {scheme}://. Give a local path, or import "
            "a package that adds the scheme, such as tensorflow_io."
        )
    return RemotePath(scheme, re.sub("/+", "/", place).rstrip("/"))


def path_text(source: str) -> str:
    """`source` with an address checked and in its plain spelling. A local path stays as it was typed."""
    return str(as_path(source)) if _ADDRESS.fullmatch(source) else source


def looks_like_pattern(path: AnyPath) -> bool:
    """Whether TensorFlow would take `path` for a pattern that does not match `path` itself."""
    return bool(_PATTERN_CHARACTER.search(str(path)))


def matching(pattern: PathLike) -> List[AnyPath]:
    """The file or folder of this very name if there is one, and else the sorted matches of it as a pattern.

    A leading part that names a folder means that folder, so `lr[0.1]/*.txt` needs no escapes. `**` spans folders.
    """
    folder, parts = as_path(pattern), []  # type: AnyPath, List[str]
    while not folder.exists() and folder != folder.parent:
        folder, parts = folder.parent, [folder.name, *parts]
    if not parts:
        return [folder] if folder.exists() else []
    rest = "/".join(parts)
    if not _WILDCARD.search(rest):
        return []
    if isinstance(folder, RemotePath):
        return sorted(folder.glob(rest))
    return [Path(name) for name in sorted(glob.glob(os.path.join(glob.escape(str(folder)), rest), recursive=True))]


def files_under(folder: AnyPath) -> List[str]:
    """The files at any depth of `folder`, by their sorted paths from it."""
    names: List[str] = []
    for child in folder.iterdir():
        names += [f"{child.name}/{name}" for name in files_under(child)] if child.is_dir() else [child.name]
    return sorted(names)


def copy_file(source: AnyPath, target: AnyPath) -> None:
    """Copies between any two file systems, and makes the target's folder."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as reader, target.open("wb") as writer:
        shutil.copyfileobj(reader, writer, 1 << 24)


def remove_folder(folder: AnyPath) -> None:
    """Removes `folder` and all in it, as far as that is possible."""
    if isinstance(folder, Path):
        return shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError), gfile(folder) as files:
        if folder.is_dir():
            files.rmtree(str(folder))


@contextlib.contextmanager
def local_copy(source: PathLike) -> Iterator[Path]:
    """A file or folder for a library that reads only local ones: itself, or a copy that lasts for the block."""
    path = as_path(source)
    if isinstance(path, Path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="pipestages-") as scratch:
        copy = Path(scratch, path.name)
        try:
            if path.is_dir():
                copy.mkdir()
                for name in files_under(path):
                    copy_file(path / name, copy / name)
            else:
                copy_file(path, copy)
        except OSError as error:
            raise UserError(f"Cannot copy {path} to {scratch}: {error.strerror}.") from None
        yield copy


def _has_scheme(scheme: str) -> bool:
    tf = require("tensorflow")
    if hasattr(tf.io.gfile, "get_registered_schemes"):
        return scheme in tf.io.gfile.get_registered_schemes()
    try:
        tf.io.gfile.exists(f"{scheme}://")  # TensorFlow 1.15 has no list. This names no bucket, so it asks no server.
    except tf.errors.OpError as error:
        return not isinstance(error, tf.errors.UnimplementedError)
    return True
