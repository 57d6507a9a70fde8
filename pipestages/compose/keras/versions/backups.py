"""Keeps the backup of a `BackupAndRestore` whole and readable, in each version's own layout."""

import contextlib
import functools
import tempfile
from pathlib import Path
from typing import Any, Callable, ContextManager, Iterator

from pipestages.base.filesystem.files import flush_to_disk, written_aside
from pipestages.base.filesystem.lease import confirm_lease
from pipestages.base.filesystem.paths import AnyPath, copy_file, looks_like_pattern, remove_folder
from pipestages.base.overriding import attributes
from pipestages.errors import UserError

_WEIGHTS, _EPOCH = "latest.weights.h5", "training_metadata.json"
_NEXT = ".next"


def kept_whole(backup: Any, folder: AnyPath) -> ContextManager[None]:
    """For the time of one `fit`, which holds the lock of `folder`."""
    if hasattr(backup, "_training_metadata_path") and hasattr(backup, "_save_model"):
        _take_over(folder)
        return attributes(backup, _save_model=functools.partial(_save_both, backup, backup._save_model, folder))
    return _under_a_plain_name(backup, folder)


def _save_both(backup: Any, save: Callable[[], None], folder: AnyPath) -> None:
    """Keras 3 has the weights in one file and their epoch in another. With only one of them new, an epoch runs twice.

    So both go to a subfolder first, the epoch last. From then on the backup counts, and `_take_over` can be repeated.
    """
    with written_aside(folder / _NEXT / _EPOCH) as epoch:
        paths = {"_weights_path": str(epoch.with_name(_WEIGHTS)), "_training_metadata_path": str(epoch)}
        with attributes(backup, **paths):
            save()
        confirm_lease(folder)
    if getattr(backup, "double_checkpoint", False):
        for name in (name for name in (_WEIGHTS, _EPOCH) if (folder / name).exists()):
            copy_file(folder / name, folder / f"{name}.bkp")
    _take_over(folder)


def _take_over(folder: Any) -> None:
    if (folder / _NEXT / _EPOCH).exists():
        for name in (name for name in (_WEIGHTS, _EPOCH) if (folder / _NEXT / name).exists()):
            (folder / _NEXT / name).replace(folder / name)
        flush_to_disk(folder)
    remove_folder(folder / _NEXT)


@contextlib.contextmanager
def _under_a_plain_name(backup: Any, folder: AnyPath) -> Iterator[None]:
    """Keras 2 keeps a TensorFlow checkpoint. That is safe, but under a name like a pattern it is not found again."""
    with contextlib.ExitStack() as stack:
        if looks_like_pattern(folder):
            if not isinstance(folder, Path):
                raise UserError(f"Keras 2 cannot read a backup from {folder}. Choose a backup_dir without * ? [ or \\.")
            alias = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pipestages-")), "backup")
            alias.symlink_to(folder.resolve())
            folder = alias
        with attributes(backup, backup_dir=str(folder)):
            yield
