"""Writes checkpoints and SavedModels, for the command line and the estimators.

Only the chief touches files, so workers need no shared file system. It takes the variables in batches, so that
it never holds the whole model.
"""

import contextlib
from typing import Any, Dict, Iterator, List, Mapping, Optional

import numpy as np

from pipestages.base.failures import RunFailed
from pipestages.cluster import host_device
from pipestages.tfcompat import nest, tf

SAVED_MODEL_FILE = "saved_model.pb"  # by which loaders tell that a folder is a SavedModel; as text, with "txt" added
_BATCH_BYTES = 256 << 20  # also well below the 2 GB that a message between workers may hold


def batches(variables: Mapping[str, tf.Variable]) -> List[Dict[str, tf.Variable]]:
    """`variables` in consecutive parts of limited size. A larger variable is a part of its own."""
    parts: List[Dict[str, tf.Variable]] = []
    room = 0
    for name, variable in variables.items():
        size = (variable.shape.num_elements() or 0) * variable.dtype.base_dtype.size
        if size > room or not parts:
            parts.append({})
            room = _BATCH_BYTES
        parts[-1][name] = variable
        room -= size
    return parts


def non_finite(values: Mapping[str, Any]) -> List[str]:
    """The names of the arrays that hold a NaN or an infinity."""
    floats = {name: value for name, value in values.items() if tf.as_dtype(np.asarray(value).dtype).is_floating}
    return [name for name, value in floats.items() if not np.isfinite(np.asarray(value, np.float32)).all()]


def non_finite_variables(session: tf.Session, variables: Mapping[str, tf.Variable]) -> List[str]:
    """The names of the variables that hold a NaN or an infinity, and so must not be saved."""
    return [name for batch in batches(variables) for name in non_finite(session.run(batch))]


def host_saver(variables: Optional[Mapping[str, tf.Variable]], **options: Any) -> tf.train.Saver:
    """A `tf.train.Saver` that reads and writes on the chief. None stands for all variables."""
    with tf.device(host_device()):
        return tf.train.Saver(variables, save_relative_paths=True, **options)


@contextlib.contextmanager
def writing() -> Iterator[None]:
    """Lets TensorFlow's failure to write a file be an OSError, as Python's is."""
    try:
        yield
    except tf.errors.OpError as error:
        # The message is "FILE; REASON", amid lines about the graph.
        raise OSError(
            next((line.rpartition("; ")[2] for line in error.message.splitlines() if "; " in line), error.message)
        ) from None


class CheckpointWriter:
    """Writes one standard TensorFlow checkpoint, with a data file for each batch."""

    def __init__(self, variables: Mapping[str, tf.Variable]) -> None:
        self._savers = [host_saver(batch, max_to_keep=None) for batch in batches(variables)]
        with tf.device(host_device()):
            self._parts, self._prefix = tf.placeholder(tf.string, [None]), tf.placeholder(tf.string, [])
            self._merge = tf.raw_ops.MergeV2Checkpoints(
                checkpoint_prefixes=self._parts, destination_prefix=self._prefix, delete_old_dirs=False
            )

    def write(self, session: tf.Session, prefix: str) -> None:
        with writing():
            parts = [
                saver.save(session, f"{prefix}-part{index}", write_meta_graph=False, write_state=False)
                for index, saver in enumerate(self._savers)
            ]
            session.run(self._merge, {self._parts: parts, self._prefix: prefix})


def write_saved_model(session: tf.Session, folder: str, inputs: Any, outputs: Any, as_text: bool = False) -> None:
    """Saves the default graph and the session's variables in a new `folder`, to serve `outputs` from `inputs`."""
    signature = tf.saved_model.predict_signature_def(_named(inputs, "input"), _named(outputs, "output"))
    try:
        with writing():
            builder = tf.saved_model.Builder(folder)
            builder.add_meta_graph_and_variables(
                session,
                [tf.saved_model.SERVING],
                {tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY: signature},
                assets_collection=tf.get_collection(tf.GraphKeys.ASSET_FILEPATHS),
                main_op=tf.group(tf.local_variables_initializer(), tf.tables_initializer()),
                clear_devices=True,
                strip_default_attrs=True,
            )
            builder.save(as_text)
    except OSError as error:
        raise RunFailed(f"Cannot write to {folder}: {error.strerror or error}. Earlier exports are kept.") from None


def _named(tensors: Any, name: str) -> Dict[str, tf.Tensor]:
    """A flat dict keeps its keys. One tensor is called `name`, and several are numbered after it."""
    if isinstance(tensors, Mapping) and not any(map(nest.is_nested, tensors.values())):
        return dict(tensors)
    flat = nest.flatten(tensors)
    return {name: flat[0]} if len(flat) == 1 else {f"{name}_{place}": tensor for place, tensor in enumerate(flat)}
