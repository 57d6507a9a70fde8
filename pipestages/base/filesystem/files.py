"""Reading text as people save it, and writing files and folders that are whole or absent, on any file system."""

import codecs
import contextlib
import errno
import os
import shutil
import tempfile
import uuid
from pathlib import Path
from typing import IO, Any, Iterator, List

from pipestages.base.filesystem.paths import AnyPath, PathLike, as_path, files_under, remove_folder
from pipestages.errors import UserError


@contextlib.contextmanager
def open_bytes(path: PathLike) -> Iterator[IO[bytes]]:
    """Open a file to read. A failure to open or read it is a `UserError`."""
    try:
        with as_path(path).open("rb") as file:
            yield file
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def encoding_of(start: bytes) -> str:
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def read_text(path: PathLike, max_bytes: int = 1 << 30) -> str:
    """Read UTF-8, or UTF-16 with a byte-order mark, with every kind of line end turned into a newline."""
    with open_bytes(path) as file:
        if as_path(path).stat().st_size > max_bytes:
            raise UserError(f"{path} is larger than the limit of {max_bytes:,} bytes.")
        data = file.read(max_bytes)
    try:
        return data.decode(encoding_of(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None


@contextlib.contextmanager
def atomic_write(path: PathLike, mode: str = "w") -> Iterator[IO[Any]]:
    """Open a file that takes the place of `path` only once it is complete and on disk."""
    target: Any = as_path(path)
    partial = partial_name(target)
    try:
        with partial.open(mode) if "b" in mode else partial.open(mode, encoding="utf-8", newline="") as file:
            yield file
        flush_to_disk(partial)
        partial.replace(target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            partial.unlink()


def partial_name(target: AnyPath) -> AnyPath:
    """A new, hidden name beside `target`, under which to write it."""
    return target.with_name(f".{target.name}.{uuid.uuid4().hex}.partial")


def remove_partial(target: AnyPath) -> None:
    """Removes what killed writers of `target` have left. The caller holds a lock that keeps live ones out."""
    partials: List[AnyPath] = [*target.parent.glob(".*.partial")]
    for path in partials:
        if path.name.rsplit(".", 2)[0] == f".{target.name}":
            remove_folder(path)
            with contextlib.suppress(OSError):
                path.unlink()


def flush_to_disk(path: AnyPath) -> None:
    """Make a local file or folder outlast a power cut. A store has done so when a file is closed."""
    if isinstance(path, Path) and os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def move_folder(source: Any, target: Any, last: str = "") -> None:
    """Rename a folder. A store moves one file at a time, and then `last`, which vouches for the rest, comes last."""
    if isinstance(source, Path):
        source.rename(target)
        return
    for name in sorted(files_under(source), key=lambda name: name.startswith(last)):
        (target / name).parent.mkdir()
        (source / name).replace(target / name)
    remove_folder(source)


@contextlib.contextmanager
def written_locally(folder: PathLike, last: str = "") -> Iterator[Path]:
    """A folder for code that writes only local files: itself, or one whose files go to `folder` after the block."""
    target = as_path(folder)
    if isinstance(target, Path):
        yield target
        return
    with tempfile.TemporaryDirectory(prefix="pipestages-") as scratch:
        yield Path(scratch)
        for name in sorted(files_under(Path(scratch)), key=last.__eq__):
            (target / name).parent.mkdir()
            with atomic_write(target / name, "wb") as writer, Path(scratch, name).open("rb") as reader:
                shutil.copyfileobj(reader, writer, 1 << 24)


@contextlib.contextmanager
def written_aside(target: AnyPath) -> Iterator[Path]:
    """A local path for a library that writes in place. After the block it replaces `target`, in one step.

    Any files that the library puts beside it go first. An `OSError` is about `target`.
    """
    try:
        if isinstance(target, Path):
            with _beside(target) as scratch:
                yield scratch / target.name
        else:
            with written_locally(target.parent, last=target.name) as scratch:
                yield scratch / target.name
    except OSError as error:
        if not error.errno:
            raise
        reason = error.strerror if error.errno in (errno.EIO, errno.EBUSY) else os.strerror(error.errno)
        raise OSError(error.errno, reason, str(target)) from error


@contextlib.contextmanager
def _beside(target: Path) -> Iterator[Path]:
    """As writing in place would, this follows a link and keeps a file's permissions."""
    real = target.resolve()
    scratch = Path(str(partial_name(real)))
    try:
        scratch.mkdir(parents=True)
        yield scratch
        for name in sorted(files_under(scratch), key=target.name.__eq__):
            place = real if name == target.name else target.parent / name
            place.parent.mkdir(parents=True, exist_ok=True)
            if place.is_file():
                shutil.copymode(place, scratch / name)
            flush_to_disk(scratch / name)
            (scratch / name).replace(place)
    finally:
        remove_folder(scratch)


def bundled_configs() -> Path:
    """The folder of bundled configs: inside the package once installed, beside it in a checkout."""
    package = Path(__file__).resolve().parents[2]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
