"""Reads the weights and the config in a checkpoint, under any of its names."""

import os
import re
from pathlib import Path
from typing import Any, Dict, Iterable, Mapping, Optional

import numpy as np

from pipestages.base.text import shorten
from pipestages.errors import UserError
from pipestages.run.storage.checkpoints import RECORD, Checkpoint, Checkpoints, read_checkpoint
from pipestages.tfcompat import tf


def checkpoint_in(folder: Path) -> Optional[Checkpoint]:
    """The checkpoint that `folder` is, or else the newest good one in it."""
    return read_checkpoint(folder) if (folder / RECORD).is_file() else Checkpoints(folder).newest()


def saved_config(source: str) -> Optional[Mapping[str, Any]]:
    """The config of the run that wrote `source`: an output folder, a checkpoint or a file in one. None if not ours."""
    path = Path(source)
    if path.is_dir():
        checkpoint = checkpoint_in(path)
    else:
        checkpoint = read_checkpoint(path.parent) if (path.parent / RECORD).is_file() else None
    return checkpoint.config if checkpoint else None


def read_weights(source: str, names: Optional[Iterable[str]] = None) -> Dict[str, np.ndarray]:
    """The variables in a TensorFlow checkpoint, or those of them that are among `names`.

    `source` is a checkpoint's prefix, one of its files, a folder of checkpoints, or the output folder of a run.
    """
    prefix = _find_prefix(source)
    try:
        reader = tf.train.NewCheckpointReader(prefix)
        stored = set(reader.get_variable_to_shape_map())
        return {name: reader.get_tensor(name) for name in sorted(stored if names is None else stored & set(names))}
    except (tf.errors.OpError, RuntimeError, IndexError) as error:  # the reader's binding raises all three
        raise UserError(f"Cannot read the checkpoint {prefix}: {str(error).splitlines()[0]}") from None


def _find_prefix(source: str) -> str:
    if not os.path.isdir(source):
        prefix = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", source)
        if not os.path.isfile(prefix + ".index"):
            raise UserError(f"There is no checkpoint at {source}: it is not a folder, and {prefix}.index is missing.")
        return prefix
    ours = checkpoint_in(Path(source))
    if ours is not None:
        return ours.prefix
    prefixes = sorted(str(path)[: -len(".index")] for path in Path(source).glob("*.index"))
    if not prefixes:
        raise UserError(f"The folder {source} holds no usable checkpoint.")
    newest = prefixes[0] if len(prefixes) == 1 else tf.train.latest_checkpoint(source)
    if newest is None:
        raise UserError(f"The folder {source} holds several checkpoints. Name one: {shorten(prefixes)}.")
    return newest
