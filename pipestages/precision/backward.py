"""Mends the gradient ops of a forward pass that autocast has converted."""

from typing import Dict, List

from pipestages import tfcompat
from pipestages.precision import retyping
from pipestages.precision.autocast import Autocast
from pipestages.tfcompat import tf

_SUMS = ("Sum", "UnsortedSegmentSum")
_SHAPES = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike")


def mend(autocast: Autocast, ops: List[tf.Operation]) -> None:
    for op in ops:
        retyping.redirect(op, autocast.replacements)  # a custom gradient holds on to the unconverted tensors
    _cast_again(autocast, [op for op in ops if op.type not in _SHAPES and not tfcompat.in_v1_control_flow(op)])
    for op in ops:
        if op.type in _SUMS and op.outputs[0].dtype == autocast.dtype and not tfcompat.in_v1_control_flow(op):
            _add_in_float32(op)
        else:
            retyping.require_kernel(op, autocast.dtype)


def _cast_again(autocast: Autocast, ops: List[tf.Operation]) -> None:
    """Repeat a forward cast where that saves stashing a value in float32, or in both types."""
    needed = {tensor for op in ops for tensor in op.inputs}
    is_wide = {wide for wide, low in autocast.low.items() if wide.op.type == "Cast" and wide.op.inputs[0] is low}
    narrowed = [low for wide, low in autocast.low.items() if wide not in is_wide]
    repeated = is_wide.union(low for low in narrowed if low.op.inputs[0] in needed)
    casts: Dict[tf.Tensor, tf.Tensor] = {}
    for op in ops:
        for tensor in op.inputs:
            if tensor in repeated and tensor not in casts:
                casts[tensor] = retyping.cast_for(op, tensor.op.inputs[0], tensor.dtype)
        retyping.redirect(op, casts)


def _add_in_float32(op: tf.Operation) -> None:
    """The gradient of a broadcast is a sum over the batch, and in float16 on a CPU, 2048 + 1 is 2048."""
    old, (values, *rest) = op.outputs[0], op.inputs
    twin = retyping.retyped(op, tf.float32, [retyping.cast_for(op, values, tf.float32), *rest])
    new = retyping.cast_for(op, twin.outputs[0], old.dtype)
    for consumer in old.consumers():
        retyping.redirect(consumer, {old: new})
