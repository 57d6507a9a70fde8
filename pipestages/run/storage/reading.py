"""Reads the weights and the config in a checkpoint, under any of its names."""

import contextlib
import re
import tempfile
from pathlib import Path
from typing import Any, Dict, Iterable, Iterator, List, Mapping, Optional

import numpy as np
from google.protobuf import text_format

from pipestages.base.filesystem.files import read_text
from pipestages.base.filesystem.paths import AnyPath, PathLike, as_path, copy_file, looks_like_pattern
from pipestages.base.text import shorten
from pipestages.errors import UserError
from pipestages.run.storage.checkpoints import POINTER, RECORD, Checkpoint, Checkpoints, read_checkpoint
from pipestages.tfcompat import tf

_FILE_ENDING = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")


def checkpoint_in(folder: AnyPath) -> Optional[Checkpoint]:
    """The checkpoint that `folder` is, or else the newest good one in it."""
    return read_checkpoint(folder) if (folder / RECORD).is_file() else Checkpoints(folder).newest()


def saved_config(source: PathLike) -> Optional[Mapping[str, Any]]:
    """The config of the run that wrote `source`: an output folder, a checkpoint or a file in one. None if not ours."""
    path = as_path(source)
    if path.is_dir():
        checkpoint = checkpoint_in(path)
    else:
        checkpoint = read_checkpoint(path.parent) if (path.parent / RECORD).is_file() else None
    return checkpoint.config if checkpoint else None


def read_weights(source: PathLike, names: Optional[Iterable[str]] = None) -> Dict[str, np.ndarray]:
    """The variables in a TensorFlow checkpoint, or those of them that are among `names`. See `find_prefix`."""
    with checkpoint_reader(find_prefix(source)) as reader:
        stored = set(reader.get_variable_to_shape_map())
        return {name: reader.get_tensor(name) for name in sorted(stored if names is None else stored & set(names))}


@contextlib.contextmanager
def checkpoint_reader(prefix: PathLike) -> Iterator[Any]:
    """TensorFlow's reader of a checkpoint. A failure in the block is a `UserError`."""
    try:
        with literal_prefix(prefix) as literal:
            yield tf.train.NewCheckpointReader(literal)
    except (tf.errors.OpError, RuntimeError, IndexError) as error:  # the reader's binding raises all three
        raise UserError(f"Cannot read the checkpoint {prefix}: {str(error).splitlines()[0]}") from None


@contextlib.contextmanager
def literal_prefix(prefix: PathLike) -> Iterator[str]:
    """A name under which TensorFlow can read the checkpoint during the block.

    It takes a prefix first as a pattern and then as a name, so no escape suits both. A checkpoint whose prefix looks
    like a pattern is linked into a temporary folder, or from a store copied there.
    """
    path = as_path(prefix)
    if not looks_like_pattern(path):
        yield str(path)
        return
    with tempfile.TemporaryDirectory(prefix="pipestages-") as scratch:
        for file in checkpoint_files(path):
            alias = Path(scratch, "model" + file.name[len(path.name) :])
            if isinstance(file, Path):
                alias.symlink_to(file.resolve())
            else:
                copy_file(file, alias)
        yield str(Path(scratch, "model"))


def checkpoint_files(prefix: AnyPath) -> List[AnyPath]:
    return [path for path in prefix.parent.glob("*") if _FILE_ENDING.sub("", path.name) == prefix.name]


def has_index(prefix: AnyPath) -> bool:
    """Whether there is a checkpoint of this prefix. TensorFlow writes the index last."""
    return prefix.with_name(prefix.name + ".index").is_file()


def pointed_to(folder: AnyPath) -> List[AnyPath]:
    """The prefixes that TensorFlow's pointer file in `folder` names, the newest last."""
    if not (folder / POINTER).is_file():
        return []
    state = tf.train.generate_checkpoint_state_proto("/", "/")
    state.Clear()
    try:
        text_format.Merge(read_text(folder / POINTER), state)
    except text_format.ParseError as error:
        raise UserError(f"{folder / POINTER} is damaged ({error}). Delete it: it only lists the checkpoints.") from None
    newest = state.model_checkpoint_path
    names = [*(name for name in state.all_model_checkpoint_paths if name != newest), newest]
    return [as_path(name) if name.startswith("/") or "://" in name else folder / name for name in names if name]


def find_prefix(source: PathLike) -> AnyPath:
    """The prefix that `source` stands for: itself, one of its files, a folder of checkpoints, or a run's folder."""
    path = as_path(source)
    if not path.is_dir():
        prefix = path.with_name(_FILE_ENDING.sub("", path.name))
        if not has_index(prefix):
            raise UserError(f"There is no checkpoint at {source}: it is not a folder, and {prefix}.index is missing.")
        return prefix
    ours = checkpoint_in(path)
    if ours is not None:
        return as_path(ours.prefix)
    prefixes = sorted(index.with_name(index.stem) for index in path.glob("*.index"))
    if not prefixes:
        raise UserError(f"The folder {source} holds no usable checkpoint.")
    # By name, since the pointer in a copied folder may still lead to the original.
    named = [path / prefix.name for prefix in pointed_to(path)[-1:]] if len(prefixes) > 1 else prefixes
    if not (named and named[0] in prefixes):
        raise UserError(
            f"The folder {source} holds several checkpoints. Name one: {shorten(list(map(str, prefixes)))}."
        )
    return named[0]
