"""Checkpoints on disk. Each is a folder that appears, and disappears, by one rename:

    checkpoint                  TensorFlow's pointer to the newest, for tf.train.latest_checkpoint
    ckpt-300/model.ckpt.*       a standard TensorFlow checkpoint, keyed by variable name
    ckpt-300/record.json        the step, the config and a checksum of each file

So whenever a process dies, every `ckpt-*` is whole. The checksums catch what happens to it afterwards.
"""

import itertools
import json
import logging
import os
import re
import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Dict, List, Mapping, Optional, Tuple

import pipestages
from pipestages.base.files import atomic_write
from pipestages.errors import UserError

FORMAT_VERSION = 1
RECORD = "record.json"
_PREFIX = "model.ckpt"
_NAME = re.compile(r"ckpt-(0|[1-9][0-9]*)")
_SCRATCH = ".ckpt-partial"

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose files match their checksums.

    Attributes:
        step: the weight updates done. It also fixes the position in the data and every random draw.
        training: the speed and the metrics of training when it was saved.
    """

    folder: Path
    step: int
    config: Mapping[str, Any]
    training: Mapping[str, Any]

    @property
    def prefix(self) -> str:
        """The name under which TensorFlow reads it."""
        return str(self.folder / _PREFIX)


class Damaged(UserError):
    """A checkpoint is not as it was written."""


def read_checkpoint(folder: Path) -> Checkpoint:
    """Checks the checkpoint in `folder` against its record."""
    try:
        record = json.loads((folder / RECORD).read_text(encoding="utf-8"))
        version = record["format_version"]
        if version <= FORMAT_VERSION:
            if record.pop("checksum") != _record_checksum(record):
                raise ValueError
            changed = [name for name, checksum in record["files"].items() if _file_checksum(folder / name) != checksum]
    except FileNotFoundError as error:
        raise Damaged(f"{folder} is damaged: {Path(error.filename).name} is missing.") from None
    except (ValueError, KeyError, TypeError):
        raise Damaged(f"{folder} is damaged: {RECORD} is not as it was written.") from None
    if version > FORMAT_VERSION:
        raise UserError(f"{folder} has format {version}, and this pipestages reads up to {FORMAT_VERSION}. Upgrade it.")
    if changed:
        raise Damaged(f"{folder} is damaged: {changed[0]} is not as it was written.")
    return Checkpoint(folder, record["step"], record["config"], record["training"])


class Checkpoints:
    """The checkpoints in one run's folder. Whoever changes them holds the folder's lock."""

    def __init__(self, folder: Path) -> None:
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
        """Renames the checkpoints after `step`, which are damaged, so that the run can write those steps again."""
        for later, folder in self._listing():
            if later > step:
                names = (folder.with_name(f"{folder.name}.damaged-{n}") for n in itertools.count(1))
                folder.rename(next(name for name in names if not name.exists()))
        self._clear_scratch()
        self._write_pointer()

    def save(
        self, step: int, config: Mapping[str, Any], training: Mapping[str, Any], write: Callable[[str], Any]
    ) -> Checkpoint:
        """Adds a checkpoint, then drops all but the newest `max_to_keep`. `write(prefix)` writes the variables."""
        scratch, folder = self._folder / _SCRATCH, self._folder / f"ckpt-{step}"
        try:
            scratch.mkdir()
            write(str(scratch / _PREFIX))
            _write_record(scratch, {"step": step, "config": dict(config), "training": dict(training)})
            scratch.rename(folder)
        finally:
            self._clear_scratch()
        _flush_to_disk(self._folder)
        self._write_pointer()
        for _, old in self._listing()[: -config["max_to_keep"]]:  # [:0] is empty, so 0 keeps all
            old.rename(scratch)
            self._clear_scratch()
        return Checkpoint(folder, step, config, training)

    def _listing(self) -> List[Tuple[int, Path]]:
        matches = ((_NAME.fullmatch(path.name), path) for path in self._folder.glob("ckpt-*") if path.is_dir())
        return sorted((int(match.group(1)), path) for match, path in matches if match)

    def _write_pointer(self) -> None:
        listing = self._listing()
        if listing:
            with atomic_write(self._folder / "checkpoint") as file:
                file.write(f'model_checkpoint_path: "{listing[-1][1].name}/{_PREFIX}"\n')

    def _clear_scratch(self) -> None:
        shutil.rmtree(self._folder / _SCRATCH, ignore_errors=True)


def _write_record(folder: Path, content: Mapping[str, Any]) -> None:
    files = sorted(folder.iterdir())
    for path in files:
        _flush_to_disk(path)
    record: Dict[str, Any] = {"format_version": FORMAT_VERSION, "pipestages": pipestages.__version__, **content}
    record["files"] = {path.name: _file_checksum(path) for path in files}
    with atomic_write(folder / RECORD) as file:
        json.dump({**record, "checksum": _record_checksum(record)}, file, indent=2)
    _flush_to_disk(folder)


def _record_checksum(record: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(record).encode())


def _file_checksum(path: Path) -> int:
    checksum = 0
    with open(path, "rb") as file:
        for block in iter(lambda: file.read(1 << 20), b""):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
