"""A run's checkpoints, on any file system. Each is a folder:

    checkpoint                  TensorFlow's pointer to the newest, for tf.train.latest_checkpoint
    ckpt-300/model.ckpt.*       a standard TensorFlow checkpoint, keyed by variable name
    ckpt-300/record.json        the step, the config and a checksum of each file

A store cannot rename a folder in one step. So while a checkpoint is written or removed, its record is called
`unfinished`, and such a folder does not count. Whenever a process dies, every other one is whole. The checksums catch
what happens to it afterwards.
"""

import contextlib
import itertools
import json
import logging
import re
import zlib
from dataclasses import dataclass
from typing import Any, Callable, Dict, List, Mapping, Optional, Tuple

import pipestages
from pipestages.base.filesystem.files import atomic_write, flush_to_disk, move_folder
from pipestages.base.filesystem.lease import confirm_lease
from pipestages.base.filesystem.paths import AnyPath, as_path, files_under, remove_folder
from pipestages.errors import UserError

FORMAT_VERSION = 1
POINTER = "checkpoint"
RECORD = "record.json"
_PREFIX = "model.ckpt"
_NAME = re.compile(r"ckpt-(0|[1-9][0-9]*)")
_UNFINISHED = "unfinished"

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose files match their checksums.

    Attributes:
        step: the weight updates done. It also fixes the position in the data and every random draw.
        training: the speed and the metrics of training when it was saved.
    """

    folder: AnyPath
    step: int
    config: Mapping[str, Any]
    training: Mapping[str, Any]

    @property
    def prefix(self) -> str:
        """The name under which TensorFlow reads it."""
        return str(self.folder / _PREFIX)


class Damaged(UserError):
    """A checkpoint is not as it was written."""


def read_checkpoint(folder: AnyPath) -> Checkpoint:
    """Checks the checkpoint in `folder` against its record."""
    try:
        record = json.loads((folder / RECORD).read_text(encoding="utf-8"))
        version = record["format_version"]
        if version <= FORMAT_VERSION:
            if record.pop("checksum") != _record_checksum(record):
                raise ValueError
            changed = [name for name, checksum in record["files"].items() if _file_checksum(folder / name) != checksum]
    except FileNotFoundError as error:
        raise Damaged(f"{folder} is damaged: {as_path(error.filename).name} is missing.") from None
    except (ValueError, KeyError, TypeError):
        raise Damaged(f"{folder} is damaged: {RECORD} is not as it was written.") from None
    if version > FORMAT_VERSION:
        raise UserError(f"{folder} has format {version}, and this pipestages reads up to {FORMAT_VERSION}. Upgrade it.")
    if changed:
        raise Damaged(f"{folder} is damaged: {changed[0]} is not as it was written.")
    return Checkpoint(folder, record["step"], record["config"], record["training"])


class Checkpoints:
    """The checkpoints in one run's folder. Whoever changes them holds the folder's lock."""

    def __init__(self, folder: AnyPath) -> None:
        self._folder = folder

    def newest(self) -> Optional[Checkpoint]:
        """The newest good checkpoint, with a warning for each damaged one after it."""
        for _, folder in reversed(self._listing()):
            try:
                return read_checkpoint(folder)
            except Damaged as error:
                _logger.warning("%s It is not used.", error)
        return None

    def refuse_foreign(self) -> None:
        """Refuses a folder with another program's checkpoints, which would lose their pointer file to ours."""
        if any(self._folder.glob("*.index")):
            raise UserError(
                f"{self._folder} holds checkpoints that pipestages did not write. "
                "Choose another --output; init_checkpoint can start from them."
            )

    def go_back_to(self, step: int) -> None:
        """Makes room for the steps after `step`: drops unfinished checkpoints, and renames the later, damaged ones."""
        for later, folder in self._folders():
            if not _is_finished(folder):
                _discard(folder)
            elif later > step:
                names = (folder.with_name(f"{folder.name}.damaged-{n}") for n in itertools.count(1))
                move_folder(folder, next(name for name in names if not name.exists()))
        self._write_pointer()

    def save(
        self, step: int, config: Mapping[str, Any], training: Mapping[str, Any], write: Callable[[str], Any]
    ) -> Checkpoint:
        """Adds a checkpoint, then drops all but the newest `max_to_keep`. `write(prefix)` writes the variables."""
        confirm_lease(self._folder)
        folder = self._folder / f"ckpt-{step}"
        folder.mkdir()
        with contextlib.ExitStack() as unless_finished:
            unless_finished.callback(_discard, folder)
            (folder / _UNFINISHED).write_bytes(b"")
            write(str(folder / _PREFIX))
            _write_record(folder, {"step": step, "config": dict(config), "training": dict(training)})
            unless_finished.pop_all()
        flush_to_disk(self._folder)
        self._write_pointer()
        for _, old in self._listing()[: -config["max_to_keep"]]:  # [:0] is empty, so 0 keeps all
            _retire(old)
        return Checkpoint(folder, step, config, training)

    def _folders(self) -> List[Tuple[int, AnyPath]]:
        matches = ((_NAME.fullmatch(path.name), path) for path in self._folder.glob("ckpt-*"))
        return sorted((int(match.group(1)), path) for match, path in matches if match and path.is_dir())

    def _listing(self) -> List[Tuple[int, AnyPath]]:
        return [(step, folder) for step, folder in self._folders() if _is_finished(folder)]

    def _write_pointer(self) -> None:
        listing = self._listing()
        if listing:
            with atomic_write(self._folder / POINTER) as file:
                file.write(f'model_checkpoint_path: "{listing[-1][1].name}/{_PREFIX}"\n')


def _is_finished(folder: AnyPath) -> bool:
    names = [path.name for path in folder.glob("*")]
    return bool(names) and _UNFINISHED not in names


def _retire(folder: AnyPath) -> None:
    if folder.is_symlink():  # what it leads to is not this run's
        return folder.unlink()
    with contextlib.suppress(FileNotFoundError):
        _rename(folder, RECORD, _UNFINISHED)
    _discard(folder)


def _discard(folder: AnyPath) -> None:
    """Removes an unfinished checkpoint, its mark last. What cannot be removed now is left to the next run."""
    with contextlib.suppress(OSError):
        for name in files_under(folder):
            if name != _UNFINISHED:
                (folder / name).unlink()
        remove_folder(folder)


def _rename(folder: Any, old: str, new: str) -> None:
    (folder / old).replace(folder / new)
    flush_to_disk(folder)


def _write_record(folder: AnyPath, content: Mapping[str, Any]) -> None:
    files = sorted(path for path in folder.iterdir() if path.name != _UNFINISHED)
    record: Dict[str, Any] = {"format_version": FORMAT_VERSION, "pipestages": pipestages.__version__, **content}
    record["files"] = {path.name: _file_checksum(path) for path in files}
    (folder / _UNFINISHED).write_bytes(json.dumps({**record, "checksum": _record_checksum(record)}, indent=2).encode())
    for path in (*files, folder / _UNFINISHED):
        flush_to_disk(path)
    _rename(folder, _UNFINISHED, RECORD)


def _record_checksum(record: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(record).encode())


def _file_checksum(path: AnyPath) -> int:
    checksum = 0
    with path.open("rb") as file:
        for block in iter(lambda: file.read(1 << 20), b""):
            checksum = zlib.crc32(block, checksum)
    return checksum
