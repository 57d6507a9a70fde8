"""What an IPU keeps in its own memory: variables that no collection or checkpoint holds."""

from typing import Any

from pipestages.graph.storage import RawVariable, unique_name
from pipestages.tfcompat import tf


class State:
    """A variable that starts at zero by itself, as an accumulator on an IPU.

    A replicated loop reads it before its first iteration, so the handle itself waits for the zeros.

    Args:
        outlives_run: whether it keeps its value from run to run. If not, each starts afresh, also after a failure.
    """

    def __init__(self, dtype: tf.DType, shape: Any, outlives_run: bool) -> None:
        self._dtype, self._shape, self._name = dtype.base_dtype, shape, unique_name("accumulator")
        start = self._kept_or_zeros if outlives_run else self.zeros
        # In a stage, only a tf.Variable's initializer is left out of the step.
        variable = tf.Variable(start, trainable=False, collections=[], name=self._name + "/", use_resource=True)
        with tf.init_scope(), tf.control_dependencies([variable.initializer]):
            self._handle = self._new_handle()

    def zeros(self) -> tf.Tensor:
        return tf.zeros(self._shape, self._dtype)

    def read(self) -> tf.Tensor:
        return tf.raw_ops.ReadVariableOp(resource=self._handle, dtype=self._dtype)

    def assign(self, value: tf.Tensor) -> tf.Operation:
        return tf.raw_ops.AssignVariableOp(resource=self._handle, value=value)

    def add(self, value: tf.Tensor) -> tf.Operation:
        return tf.raw_ops.AssignAddVariableOp(resource=self._handle, value=value)

    def _new_handle(self) -> tf.Tensor:
        return tf.raw_ops.VarHandleOp(dtype=self._dtype, shape=self._shape, shared_name=self._name)

    def _kept_or_zeros(self) -> tf.Tensor:
        handle = self._new_handle()
        is_set = tf.raw_ops.VarIsInitializedOp(resource=handle)
        return tf.cond(is_set, lambda: tf.raw_ops.ReadVariableOp(resource=handle, dtype=self._dtype), self.zeros)


class Carried:
    """A value on its way into a stage. Stages are traced outside the enclosing loops, and cannot use their tensors.

    Attributes:
        stored: the ops that the pipeline has to wait for.
    """

    def __init__(self, value: Any) -> None:
        tensor = tf.convert_to_tensor(value)
        self._constant, self._dtype = tf.get_static_value(tensor), tensor.dtype.base_dtype
        self.stored = []
        if self._constant is None:
            self._variable = RawVariable("carried", self._dtype, tensor.shape, "")
            self.stored.append(self._variable.assign(tensor))

    def read(self) -> tf.Tensor:
        return self._variable.read() if self.stored else tf.constant(self._constant, self._dtype)
