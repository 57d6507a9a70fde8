"""The ops that stay in float32 whatever the lists say, because rounding there would not be a passing error."""

from typing import Callable, Iterable, List, Set

import numpy as np

from pipestages import tfcompat
from pipestages.graph.walking import in_order
from pipestages.tfcompat import tf

_READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "VarIsInitializedOp")
_FLOAT16 = np.finfo(np.float16)


def state_keepers(ops: List[tf.Operation]) -> Set[tf.Operation]:
    """Those of `ops` that make a variable's initial value, or its next value from its present one.

    A moving average in bfloat16 would stop moving once its steps fell below 1/256 of its size.
    """
    among = set(ops)
    initializers = [variable.initializer for variable in tf.global_variables() + tf.local_variables()]
    found = _reached(initializers, _sources, among)
    for write in among.difference(initializers):
        if write.type not in _READS and write.inputs and _is_variable(write.inputs[0]):
            users = write.inputs[0].consumers()
            outer_reads = [reader for user in users if user not in among for reader in _consumers(user)]
            found |= _reached([write], _sources, _reached(users + outer_reads, _consumers, among))
    # A fused batch norm keeps its statistics in float32 by itself.
    return {op for op in found if not op.type.startswith("FusedBatchNorm")}


def is_exempt(op: tf.Operation, dtype: tf.DType) -> bool:
    """Scalars such as losses and rates gain nothing, and a gradient of the user's own expects float32."""
    return (
        all(tensor.shape.rank == 0 for tensor in op.outputs)
        or "_gradient_op_type" in op.node_def.attr
        or (dtype == tf.float16 and any(map(_is_beyond_float16, op.inputs)))
    )


def _is_beyond_float16(tensor: tf.Tensor) -> bool:
    """Whether this is a constant such as a mask of -1e9, which would be infinite, or an epsilon, which would be 0."""
    if tensor.op.type != "Const" or tensor.dtype != tf.float32:
        return False
    sizes = np.abs(tf.get_static_value(tensor))
    largest = np.max(sizes[np.isfinite(sizes)], initial=0)
    return bool(largest > _FLOAT16.max or 0 < largest < _FLOAT16.tiny)


def _is_variable(tensor: tf.Tensor) -> bool:
    return tensor.dtype == tf.resource or tfcompat.is_ref(tensor)


def _reached(
    starts: Iterable[tf.Operation], step: Callable[[tf.Operation], List[tf.Operation]], among: Set[tf.Operation]
) -> Set[tf.Operation]:
    return set(in_order(among.intersection(starts), lambda op: [other for other in step(op) if other in among]))


def _sources(op: tf.Operation) -> List[tf.Operation]:
    return [tensor.op for tensor in op.inputs]


def _consumers(op: tf.Operation) -> List[tf.Operation]:
    return [consumer for tensor in op.outputs for consumer in tensor.consumers()]
