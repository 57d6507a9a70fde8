"""A path in one of TensorFlow's file systems, such as an object store, with the methods of `pathlib.Path`."""

import contextlib
import errno
import fnmatch
import io
import os
import posixpath
from dataclasses import dataclass
from types import SimpleNamespace
from typing import IO, Any, Iterator, List, Optional

from pipestages.base.optional import require

_BUFFER_BYTES = 1 << 18  # each read may be a request
_ERROR_NUMBERS = {"NotFoundError": errno.ENOENT, "AlreadyExistsError": errno.EEXIST}


@contextlib.contextmanager
def gfile(path: object) -> Iterator[Any]:
    """Gives `tf.io.gfile`, whose failures in the block become an `OSError` about `path`.

    TensorFlow is loaded only here, so work on local paths never waits for it.
    """
    tf = require("tensorflow")
    try:
        yield tf.io.gfile
    except tf.errors.OpError as error:
        number = _ERROR_NUMBERS.get(type(error).__name__)
        raise OSError(number or errno.EIO, os.strerror(number) if number else error.message, str(path)) from None


@dataclass(frozen=True, order=True)
class RemotePath:
    """`scheme://place`. It is no `os.PathLike`, so code for local files fails on it, and makes no folder `gs:`."""

    scheme: str
    place: str

    def __str__(self) -> str:
        return f"{self.scheme}://{self.place}"

    def __truediv__(self, name: Any) -> "RemotePath":
        return RemotePath(self.scheme, posixpath.join(self.place, str(name)).rstrip("/"))

    @property
    def name(self) -> str:
        return posixpath.basename(self.place)

    @property
    def stem(self) -> str:
        return posixpath.splitext(self.name)[0]

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name)[1]

    @property
    def parent(self) -> "RemotePath":
        return RemotePath(self.scheme, posixpath.dirname(self.place) or self.place)

    def with_name(self, name: str) -> "RemotePath":
        return RemotePath(self.scheme, posixpath.join(posixpath.dirname(self.place), name))

    def resolve(self) -> "RemotePath":
        return self

    def exists(self) -> bool:
        with gfile(self) as files:
            return files.exists(str(self)) and not self._is_phantom(files)

    def is_dir(self) -> bool:
        with gfile(self) as files:
            return files.isdir(str(self)) and not self._is_phantom(files)

    def is_file(self) -> bool:
        return self.exists() and not self.is_dir()

    def is_symlink(self) -> bool:
        return False

    def stat(self) -> Any:
        """Has `st_size` and `st_mtime`."""
        with gfile(self) as files:
            found = files.stat(str(self))
        return SimpleNamespace(st_size=found.length, st_mtime=found.mtime_nsec / 1e9)

    def iterdir(self) -> Iterator["RemotePath"]:
        with gfile(self) as files:
            names = {name.rstrip("/") for name in files.listdir(str(self))}  # a store ends a folder's name with one
            children = [self / name for name in sorted(names) if name]
            return iter([child for child in children if self.scheme != "ram" or files.exists(str(child))])

    def glob(self, pattern: str) -> Iterator["RemotePath"]:
        """As `Path.glob`. TensorFlow's own would read this folder's name as a pattern too."""
        first, _, rest = pattern.partition("/")
        children = list(self.iterdir()) if self.is_dir() else []
        if first == "**":
            yield from self.glob(rest) if rest else [self]
            yield from (found for child in children if child.is_dir() for found in child.glob(pattern))
        else:
            matches: List[RemotePath] = [child for child in children if fnmatch.fnmatchcase(child.name, first)]
            yield from (found for child in matches for found in child.glob(rest)) if rest else matches

    def open(self, mode: str = "r", encoding: str = "utf-8", newline: Optional[str] = None) -> IO[Any]:
        raw = _RawFile(self, mode[0])
        file: Any = (io.BufferedReader if raw.readable() else io.BufferedWriter)(raw, _BUFFER_BYTES)
        return file if "b" in mode else io.TextIOWrapper(file, encoding, newline=newline)

    def read_bytes(self) -> bytes:
        with self.open("rb") as file:
            return file.read()

    def read_text(self, encoding: str = "utf-8") -> str:
        with self.open("r", encoding) as file:
            return file.read()

    def write_bytes(self, data: bytes) -> None:
        with self.open("wb") as file:
            file.write(data)

    def mkdir(self, parents: bool = True, exist_ok: bool = True) -> None:
        """Always with its parents, and whether it exists or not: in a store, a folder is only a prefix."""
        with gfile(self) as files:
            files.makedirs(str(self))

    def replace(self, target: "RemotePath") -> None:
        """Renames a file. The target is whole at every moment, but both names may exist for a while."""
        with gfile(self) as files:
            files.rename(str(self), str(target), overwrite=True)

    def unlink(self) -> None:
        with gfile(self) as files:
            files.remove(str(self))

    def _is_phantom(self, files: Any) -> bool:
        """ram:// takes the beginning of any name for a folder, whose entries are the rests of such names."""
        if self.scheme != "ram" or not files.isdir(str(self)) or not files.listdir(str(self)):
            return False
        return not any(self.iterdir()) and self.name not in files.listdir(str(self.parent))


class _RawFile(io.RawIOBase):
    """A `GFile` as a standard stream, which every library takes."""

    def __init__(self, path: RemotePath, mode: str) -> None:
        self.name, self._reads, self._position = str(path), mode == "r", 0
        self._file: Any = None
        with gfile(path) as files:
            file = files.GFile(self.name, mode + "b")
            if self._reads:
                self._size = file.size()
            else:
                file.write(b"")  # a GFile opens on first use
        self._file = file

    def readable(self) -> bool:
        return self._reads

    seekable = readable

    def writable(self) -> bool:
        return not self._reads

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        return self._position

    def readall(self) -> bytes:
        return self._read(self._size)

    def readinto(self, buffer: Any) -> int:
        data = self._read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def write(self, data: Any) -> int:
        with gfile(self.name):
            self._file.write(bytes(data))
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        file, self._file = self._file, None
        super().close()
        if file is not None:
            with gfile(self.name):
                file.close()

    def _read(self, count: int) -> bytes:
        count = min(count, self._size - self._position)
        if count <= 0:
            return b""
        with gfile(self.name):
            self._file.seek(self._position)
            data = self._file.read(count)
        self._position += len(data)
        return data
