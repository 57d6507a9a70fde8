"""The checkpoints in a `model_dir`, on any file system. They are laid out as `tf.estimator`'s are:

    checkpoint                      TensorFlow's pointer: the checkpoints that count, the newest last
    model.ckpt-300.index, .data-*   a standard TensorFlow checkpoint
    model.ckpt-300.position.json    where training stood in its data

The pointer names a checkpoint only once it is complete, and stops doing so before it is removed. TensorFlow's own
functions for all this read the folder's name as a pattern.
"""

import contextlib
import dataclasses
import json
import logging
import re
import time
from typing import Iterator, List, Optional

from estimators.position import Position
from pipestages.base.failures import RunFailed
from pipestages.base.filesystem.files import atomic_write, flush_to_disk, read_text
from pipestages.base.filesystem.lease import confirm_lease
from pipestages.base.filesystem.paths import AnyPath, PathLike, as_path
from pipestages.base.values import whole_number
from pipestages.errors import UserError
from pipestages.run.storage.checkpoints import POINTER, RECORD
from pipestages.run.storage.folder import FORMAT_VERSION, locked, write_json
from pipestages.run.storage.reading import checkpoint_files, has_index, pointed_to
from pipestages.run.storage.saving import writing
from pipestages.tfcompat import tf

_INDEX = re.compile(r"model\.ckpt-(\d+)\.index")
_TEMPORARY = ("model.ckpt-*.tempstate*", ".model.ckpt-*.partial", f".{POINTER}.*.partial")

log = logging.getLogger("pipestages.estimators")


class ModelDir:
    """A folder of checkpoints. Whoever saves in it holds `locked`."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = as_path(folder)
        self._kept_for_good = time.time()

    def newest(self) -> Optional[AnyPath]:
        """The prefix of the newest checkpoint."""
        return next(reversed(self._listing()), None)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out, and clears what a killed one left."""
        if any(self.folder.glob(f"ckpt-*/{RECORD}")):
            raise UserError(
                f"{self.folder} holds a run of `pipestages train`. Choose another model_dir; warm_start_from can "
                "start from its weights."
            )
        with locked(self.folder, "model_dir"):
            self._clear_temporary()
            for prefix in pointed_to(self.folder)[-1:]:
                if not has_index(self._nearest(prefix)):
                    log.warning("The newest checkpoint, %s, is gone. Training goes on from what is left.", prefix)
            yield

    def save(self, session: tf.Session, saver: tf.train.Saver, step: int, position: Position) -> AnyPath:
        """Adds a checkpoint, and then drops those that `saver` is not to keep."""
        earlier, prefix = self._listing(), self.folder / f"model.ckpt-{step}"
        kept, count = [*(old for old in earlier if old != prefix), prefix], saver.saver_def.max_to_keep
        with self._failures_explained(step):
            self._write_position(prefix, position)
            with writing():
                saver.save(session, str(prefix), write_meta_graph=False, write_state=False)
            for file in checkpoint_files(prefix):
                flush_to_disk(file)
            self._write_pointer(kept[-count:])  # [-0:] is all
            for old in kept[:-count]:
                self._drop(old, saver.saver_def.keep_checkpoint_every_n_hours * 3600)
        return prefix

    def save_position(self, step: int, position: Position) -> None:
        """Gives the newest checkpoint, which is of `step`, another position."""
        with self._failures_explained(step):
            self._write_position(self.folder / f"model.ckpt-{step}", position)

    def _listing(self) -> List[AnyPath]:
        """The complete checkpoints, the newest last. Without a pointer to any, they are found by their names."""
        named = [prefix for prefix in map(self._nearest, pointed_to(self.folder)) if has_index(prefix)]
        if named:
            return named
        matches = (_INDEX.fullmatch(path.name) for path in self.folder.glob("*.index"))
        return [
            self.folder / f"model.ckpt-{step}" for step in sorted(int(match.group(1)) for match in matches if match)
        ]

    def _nearest(self, prefix: AnyPath) -> AnyPath:
        """In a copied folder, a pointer with full paths still leads to the original."""
        return self.folder / prefix.name if has_index(self.folder / prefix.name) else prefix

    def _write_position(self, prefix: AnyPath, position: Position) -> None:
        confirm_lease(self.folder)
        write_json(_position_file(prefix), dataclasses.asdict(position))

    def _write_pointer(self, prefixes: List[AnyPath]) -> None:
        names = [prefix.name for prefix in prefixes if prefix.parent == self.folder]
        with atomic_write(self.folder / POINTER) as file:
            file.write(f"model_checkpoint_path: {json.dumps(names[-1])}\n")
            file.writelines(f"all_model_checkpoint_paths: {json.dumps(name, ensure_ascii=False)}\n" for name in names)

    def _drop(self, prefix: AnyPath, keep_every_seconds: float) -> None:
        if prefix.parent != self.folder:
            return
        index = prefix.with_name(prefix.name + ".index")
        if keep_every_seconds and index.stat().st_mtime > self._kept_for_good + keep_every_seconds:
            self._kept_for_good += keep_every_seconds
            return
        for file in (index, *checkpoint_files(prefix), _position_file(prefix)):
            with contextlib.suppress(FileNotFoundError):
                file.unlink()

    def _clear_temporary(self) -> None:
        for file in [file for pattern in _TEMPORARY for file in self.folder.glob(pattern)]:
            with contextlib.suppress(OSError):
                file.unlink()

    @contextlib.contextmanager
    def _failures_explained(self, step: int) -> Iterator[None]:
        kept = self.newest()
        try:
            yield
        except OSError as error:
            raise RunFailed(
                f"Cannot write to {self.folder} at step {step}: {error.strerror or error}. "
                + (f"The last good checkpoint is {kept}." if kept else "No checkpoint was saved.")
            ) from None


def read_position(prefix: Optional[AnyPath]) -> Position:
    """Where training stood at this checkpoint. One that another program wrote starts from the top."""
    if prefix is None or not _position_file(prefix).is_file():
        return Position()
    path = _position_file(prefix)
    try:
        saved = json.loads(read_text(path))
        if saved["format_version"] != FORMAT_VERSION:
            raise ValueError
        return Position(whole_number("began", saved["began"], 0), whole_number("read", saved["read"], 0))
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged, or of a newer format. Delete it to start the data from the top.") from None


def named_checkpoint(source: PathLike) -> Optional[AnyPath]:
    """The prefix `source`, or the newest checkpoint in the folder `source`."""
    path = as_path(source)
    return ModelDir(path).newest() if path.is_dir() else path


def _position_file(prefix: AnyPath) -> AnyPath:
    return prefix.with_name(prefix.name + ".position.json")
