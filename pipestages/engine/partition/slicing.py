"""Decides whether ops that update a variable give the same result when each replica runs them on a slice."""

from typing import Callable, Dict, List, Optional, Sequence

from pipestages.engine.kernels.operations import ELEMENTWISE
from pipestages.graph.slices import Slices
from pipestages.tfcompat import tf

_OPTIMIZERS = """
    AdaMax Adadelta Adagrad AdagradDA AdagradV2 Adam AdamWithAmsgrad AddSign CenteredRMSProp Ftrl FtrlV2 GradientDescent
    KerasMomentum Momentum PowerSign ProximalAdagrad ProximalGradientDescent RMSProp
"""
_BY_ELEMENT = (ELEMENTWISE - {"BiasAdd"}).union(
    ["ResourceApply" + name for name in _OPTIMIZERS.split()],
    ["AssignAddVariableOp", "AssignSubVariableOp", "AssignVariableOp", "ReadVariableOp"],
    ["CheckNumerics", "ClipByValue", "Identity", "Snapshot", "StopGradient"],
)
# How the slices' results, stacked, give that of the whole. A mean's are weighted first.
REDUCTIONS: Dict[str, Callable[..., tf.Tensor]] = {
    "All": tf.reduce_all,
    "Any": tf.reduce_any,
    "L2Loss": tf.reduce_sum,
    "Max": tf.reduce_max,
    "Mean": tf.reduce_sum,
    "Min": tf.reduce_min,
    "Sum": tf.reduce_sum,
}
_AXIS_INPUTS = {"ConcatV2": -1, "Split": 0, "SplitV": 2}
_EVEN_ENOUGH = 1.05


def shape_of(tensor: tf.Tensor) -> tf.TensorShape:
    """For a variable's handle, that of the variable."""
    return tf.TensorShape(tensor.op.get_attr("shape")) if tensor.op.type == "VarHandleOp" else tensor.shape


def is_single(tensor: tf.Tensor) -> bool:
    return shape_of(tensor).num_elements() == 1


def ways_to_slice(shape: tf.TensorShape, count: int) -> List[Slices]:
    """The best first: the most even, and among those the earliest axis, whose slices need no transposing."""
    ways = [Slices(axis, length, count) for axis, length in enumerate(shape.as_list())]
    ways = [way for way in ways if way.widths[-1] > 0]
    return sorted(ways, key=lambda way: max(way.width * count / way.length, _EVEN_ENOUGH))


def obstacle(ops: Sequence[tf.Operation], slices: Slices, rank: int) -> Optional[tf.Operation]:
    """The first of `ops` that needs more than a slice of some tensor."""

    def fits(tensor: tf.Tensor) -> bool:
        shape = shape_of(tensor)
        return shape.is_fully_defined() and shape.rank == rank and shape.as_list()[slices.axis] == slices.length

    def is_sliceable(op: tf.Operation) -> bool:
        if op.type in REDUCTIONS:
            return fits(op.inputs[0]) and is_single(op.outputs[0])
        if op.type in _AXIS_INPUTS:
            axis = tf.get_static_value(op.inputs[_AXIS_INPUTS[op.type]])
            return axis is not None and axis % rank != slices.axis and all(map(fits, op.outputs))
        return op.type in _BY_ELEMENT and all(map(fits, op.outputs)) and all(fits(t) or is_single(t) for t in op.inputs)

    return next((op for op in ops if not is_sliceable(op)), None)


def sliced_inputs(op: tf.Operation) -> List[bool]:
    """For each input of an op that is no obstacle, whether each replica takes its slice of it."""
    if op.type in REDUCTIONS or op.type in ("Split", "SplitV"):
        return [index == (op.type == "Split") for index in range(len(op.inputs))]
    return [not is_single(tensor) for tensor in op.inputs]
