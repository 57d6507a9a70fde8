"""The checks on indices and labels that TensorFlow's CPU kernels make, and XLA does not.

A compiled function notes a bad value in a variable on its own device. The step reads that once, before its update, so
no micro-batch waits for an answer from a GPU.
"""

from typing import List, Sequence

from pipestages.graph.device_names import host_of
from pipestages.graph.storage import RawVariable
from pipestages.tfcompat import tf

_PHRASES = {
    "SparseSoftmaxCrossEntropyWithLogits": "Received a label value of {} which is outside the valid range of [0, {})",
    "UnsortedSegmentSum": "segment_ids = {} is out of range [0, {})",
}


class IndexCheck:
    """The check for one op of one segment. Its record holds: whether a value was bad, that value, and the limit.

    It is of floats, since TensorFlow may keep a variable of integers on the host.
    """

    def __init__(self, op: tf.Operation, place: str, devices: Sequence[str]) -> None:
        self.op, self._place = op, place
        self._records = [RawVariable("bad_index", tf.float64, [3], device) for device in devices]

    def reset(self) -> List[tf.Operation]:
        resets = []
        for record in self._records:
            with tf.device(record.device):
                resets.append(record.assign(tf.zeros([3], tf.float64)))
        return resets

    def examine(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        """A record of the op's `inputs` in one micro-batch."""
        indices, limits = tf.cast(inputs[1], tf.float64), tf.cast(self._limits(inputs), tf.float64)
        is_bad = indices >= limits
        if self.op.type != "UnsortedSegmentSum":  # which drops negative ids by design
            is_bad = tf.logical_or(is_bad, indices < 0)
        value = tf.reduce_max(tf.where_v2(is_bad, indices, tf.float64.min))
        limit = tf.reduce_max(tf.where_v2(tf.logical_and(is_bad, tf.equal(indices, value)), limits, 0))
        return tf.stack([tf.cast(tf.reduce_any(is_bad), tf.float64), value, limit])

    def note(self, found: tf.Tensor, copy: int) -> tf.Operation:
        """Keep the first bad record."""
        record = self._records[copy]
        before = record.read()
        return record.assign(tf.where_v2(before[0] > 0, before, found))

    def verdicts(self) -> List[tf.Operation]:
        """Ops that fail if a bad value was noted."""
        verdicts = []
        for record in self._records:
            noted = record.read()
            with tf.device(host_of(record.device)):
                is_bad, value, limit = tf.unstack(tf.cast(tf.where_v2(noted[0] > 0, noted, 0), tf.int64), 3)
                before, between, after = _PHRASES.get(self.op.type, "indices = {} is not in [0, {})").split("{}")
                words = [f"In {self._place}: {before}", tf.as_string(value), between, tf.as_string(limit), after]
                message = tf.strings.join([*words, f", at {self.op.name}"])
                verdicts.append(tf.raw_ops.Assert(condition=tf.equal(is_bad, 0), data=[message], name="index_check"))
        return verdicts

    def _limits(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        if self.op.type == "UnsortedSegmentSum":
            return inputs[2]
        if self.op.type == "GatherV2":
            return tf.shape(inputs[0])[int(tf.get_static_value(self.op.inputs[2]))]
        if self.op.type == "SparseSoftmaxCrossEntropyWithLogits":
            return tf.shape(inputs[0])[-1]
        return tf.shape(inputs[0])[: int(inputs[1].shape[-1])]
