"""`SlicedState`: an optimizer's variable of which each copy of the pipeline holds one slice, and none the whole."""

from typing import List, Sequence

from pipestages.cluster import host_device
from pipestages.engine.buffers.mirrors import read
from pipestages.graph.slices import Slices
from pipestages.graph.storage import RawVariable
from pipestages.tfcompat import redirected, tf


class SlicedState:
    """The store behind a variable, through which reads, assignments and savers see the whole value.

    Attributes:
        handles: the slices.
    """

    def __init__(self, variable: tf.Variable, slices: Slices, devices: Sequence[str]) -> None:
        self.slices, self.devices, self._whole = slices, tuple(devices), variable.op.outputs[0]
        self._host = host_device()
        self._shapes = [slices.shape(variable.shape, index) for index in range(slices.count)]
        parts = [RawVariable("slice", variable.dtype, shape, device) for shape, device in zip(self._shapes, devices)]
        self.handles = [part.handle for part in parts]
        with tf.control_dependencies(None), tf.name_scope(variable.op.name + "/"):
            redirected.redirect(variable, self, self._initializer(variable.initializer.inputs[1]))

    def read(self) -> tf.Tensor:
        with tf.device(self._host):
            return tf.concat([read(handle) for handle in self.handles], self.slices.axis)

    def assign(self, value: tf.Tensor) -> tf.Operation:
        with tf.device(value.device):
            value = tf.ensure_shape(value, self._whole.op.get_attr("shape"))
            return self._write(tf.split(value, self.slices.widths, self.slices.axis))

    def is_initialized(self) -> tf.Tensor:
        return tf.reduce_all([_exists(handle) for handle in self.handles])

    def is_bypassed(self) -> tf.Tensor:
        """Whether some op has written to the variable's own handle, which the slices do not follow."""
        return _exists(self._whole)

    def _initializer(self, value: tf.Tensor) -> tf.Operation:
        if value.op.type != "Fill":
            return self.assign(value)
        parts = []
        for shape, device in zip(self._shapes, self.devices):  # zeros, as a rule, which need never exist in one place
            with tf.device(device):
                parts.append(tf.fill(shape, value.op.inputs[1]))
        return self._write(parts)

    def _write(self, parts: Sequence[tf.Tensor]) -> tf.Operation:
        writes: List[tf.Operation] = []
        for handle, part in zip(self.handles, parts):
            with tf.device(handle.device):
                writes.append(tf.raw_ops.AssignVariableOp(resource=handle, value=part))
        with tf.device(self._whole.device):
            return tf.group(tf.raw_ops.DestroyResourceOp(resource=self._whole, ignore_lookup_error=True), *writes)


def _exists(handle: tf.Tensor) -> tf.Tensor:
    with tf.device(handle.device):
        return tf.raw_ops.VarIsInitializedOp(resource=handle)
