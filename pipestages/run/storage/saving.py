"""Variables on their way to and from the chief, a bounded amount at a time.

Only the chief touches files, so workers need no shared file system. It never holds the whole model for that.
"""

import contextlib
from typing import Any, Dict, Iterator, List

from pipestages.cluster import host_device
from pipestages.tfcompat import tf

_BATCH_BYTES = 256 << 20  # also well below the 2 GB that a message between workers may hold


def batches(variables: Dict[str, Any]) -> List[Dict[str, Any]]:
    """`variables` in consecutive parts of limited size. A larger variable is a part of its own."""
    parts: List[Dict[str, Any]] = []
    room = 0
    for name, variable in variables.items():
        size = (variable.shape.num_elements() or 0) * variable.dtype.base_dtype.size
        if size > room or not parts:
            parts.append({})
            room = _BATCH_BYTES
        parts[-1][name] = variable
        room -= size
    return parts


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


class Writer:
    """Writes one standard TensorFlow checkpoint, with a data file for each batch."""

    def __init__(self, variables: Dict[str, Any]) -> None:
        with tf.device(host_device()):
            self._savers = [tf.train.Saver(batch, max_to_keep=None) for batch in batches(variables)]
            self._parts, self._prefix = tf.placeholder(tf.string, [None]), tf.placeholder(tf.string, [])
            self._merge = tf.raw_ops.MergeV2Checkpoints(
                checkpoint_prefixes=self._parts, destination_prefix=self._prefix, delete_old_dirs=False
            )

    def write(self, session: Any, prefix: str) -> None:
        parts = [
            saver.save(session, f"{prefix}-part{index}", write_meta_graph=False, write_state=False)
            for index, saver in enumerate(self._savers)
        ]
        session.run(self._merge, {self._parts: parts, self._prefix: prefix})
