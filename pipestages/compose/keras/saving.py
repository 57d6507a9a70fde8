"""Makes Keras' own saving safe from a kill, a failed write and a second run. Keras writes over its files in place."""

import contextlib
import functools
import os
import re
import zlib
from typing import Any, Callable, Iterator, Sequence

from pipestages.base.filesystem.files import remove_partial, written_aside
from pipestages.base.filesystem.lease import confirm_lease
from pipestages.base.filesystem.locks import exclusive
from pipestages.base.filesystem.paths import AnyPath, as_path, local_copy
from pipestages.base.overriding import attributes
from pipestages.compose.keras.versions.backups import kept_whole

# The other formats are TensorFlow's checkpoints and SavedModels, whose files it writes under other names first.
_SINGLE_FILES = (".keras", ".h5", ".hdf5")
_SHARD_INDEX = ".json"


def save(write: Callable[..., Any], filepath: Any, overwrite: bool = True, *arguments: Any, **keywords: Any) -> Any:
    """Calls `write`, a model's `save` or `save_weights`, so that only a whole new file replaces the old."""
    if not _ends_with(filepath, *_SINGLE_FILES, _SHARD_INDEX):
        return write(filepath, overwrite, *arguments, **keywords)
    target = as_path(filepath)
    if not overwrite and target.exists():  # Keras asks the user
        return write(str(target), overwrite, *arguments, **keywords)
    with written_aside(target) as local:
        result = write(str(local), True, *arguments, **keywords)
        confirm_lease(target.parent)
    return result


def load(read: Callable[..., Any], filepath: Any, *arguments: Any, **keywords: Any) -> Any:
    """Calls `read`, a model's `load_weights`. Keras 2 opens only local HDF5 files."""
    if not _ends_with(filepath, *_SINGLE_FILES):
        return read(filepath, *arguments, **keywords)
    with local_copy(filepath) as local:
        return read(str(local), *arguments, **keywords)


@contextlib.contextmanager
def guarded(api: Any, model: Any, callbacks: Sequence[Any]) -> Iterator[None]:
    """Inside, the model saves as `save` does, and no other run can take the places where `callbacks` save."""
    writers = {name: functools.partial(save, getattr(model, name)) for name in ("save", "save_weights")}
    patterns = {as_path(one.filepath) for one in callbacks if isinstance(one, api.callbacks.ModelCheckpoint)}
    backups: Sequence[Any] = [
        one for one in callbacks if isinstance(one, getattr(api.callbacks, "BackupAndRestore", ()))
    ]
    with attributes(model, **writers), contextlib.ExitStack() as stack:
        for pattern in patterns:
            stack.enter_context(exclusive(_lock_for(pattern), pattern, "filepath"))
            remove_partial(pattern)
        for backup in backups:
            folder = as_path(backup.backup_dir)
            stack.enter_context(exclusive(folder / ".lock", folder, "backup_dir"))
            stack.enter_context(kept_whole(backup, folder))
        yield


def _lock_for(pattern: AnyPath) -> AnyPath:
    """It is named after the whole pattern, so that runs with other file names can share the folder."""
    folder, rest = pattern.parent, pattern.name
    while re.search("[{}]", str(folder)) and folder != folder.parent:
        folder, rest = folder.parent, f"{folder.name}/{rest}"
    return folder / f".lock.{zlib.crc32(os.fsencode(rest)):08x}"


def _ends_with(filepath: Any, *suffixes: str) -> bool:
    return isinstance(filepath, (str, os.PathLike)) and os.fsdecode(filepath).endswith(suffixes)
