"""Ops that an IPU cannot compile, or that behave otherwise on it."""

from typing import Dict, Iterator, List

from pipestages.engine import Dataflow, Phase
from pipestages.graph.effects import LOOPS, STATELESS_FORMS, nodes_within
from pipestages.graph.walking import in_order
from pipestages.portability.finding import Finding, listed
from pipestages.tfcompat import tf

_SHAPED_BY_VALUES = {"Where", "Unique", "UniqueV2", "UniqueWithCounts", "DynamicPartition", "ListDiff", "Bincount"}
# These need their sizes when the program is compiled.
_SHAPED_BY_ARGUMENTS = {
    "BroadcastTo", "Fill", "OneHot", "Pad", "Range", "Reshape", "SegmentSum", "Slice", "StridedSlice", "Tile", "TopKV2",
}  # fmt: skip
_SHAPE_ONLY = {"Shape", "ShapeN", "Size", "Rank"}
_ON_THE_HOST = {"PyFunc", "PyFuncStateless", "EagerPyFunc", "IteratorGetNext", "LookupTableFindV2", "ReadFile"}
_CHECKS = {"Assert", "CheckNumerics", "CheckNumericsV2", "PrintV2", "Print"}
_MISSING_DTYPES = (tf.float64, tf.bfloat16, tf.complex64, tf.complex128)
_ADVICE = {
    "dynamic_shape": "IPUs need fixed shapes, but values decide the shape of {}. Mask with zeros instead.",
    "host_op": "only the host can run {}. Move that work into the dataset, or behind the outfeed.",
    "dtype": "IPUs lack the type of {}. Compute in float32 or float16.",
    "unbounded_loop": "IPUs train only through bounded loops. Give maximum_iterations to {}.",
    "random": "IPUs draw other numbers for {}, which depend on the layout and do not continue after a resume.",
    "check": "IPUs leave out {}, so the step goes on regardless. Outfeed the value and look at that.",
}
_STILL_RUNS = ("random", "check")


def operation_findings(flow: Dataflow, trains: bool) -> Iterator[Finding]:
    """One finding for each kind of op in each of the user's functions."""
    live = set(flow.ops)
    for title, ops in flow.trace.recorder.made:
        names: Dict[str, List[str]] = {}
        for op in (op for op in ops if op in live or op.type == "RandomShuffle"):  # which the engine has replaced
            for kind in _kinds(op, flow, trains):
                names.setdefault(kind, []).append(op.name)
        for kind, found in names.items():
            yield Finding(kind, f"In {title}: {_ADVICE[kind].format(listed(found))}", refused=kind not in _STILL_RUNS)


def _kinds(op: tf.Operation, flow: Dataflow, trains: bool) -> List[str]:
    types, phase = {node.op for node in nodes_within(op.graph, op.node_def)}, flow.trace.origins[op].phase
    is_loop = op.type in LOOPS and phase is Phase.FORWARD
    applies = {
        # Gradients only repeat the shapes and types of the stages, and the engine adds ops of its own among them.
        "dynamic_shape": phase is not Phase.BACKWARD and (types & _SHAPED_BY_VALUES or _sized_by_data(op, flow)),
        "host_op": types & _ON_THE_HOST,
        "dtype": phase is not Phase.BACKWARD and any(tensor.dtype in _MISSING_DTYPES for tensor in op.outputs),
        # A loop's inputs begin with its counter and its bound.
        "unbounded_loop": trains and is_loop and tf.get_static_value(op.inputs[1]) == -1,
        "random": types.intersection(STATELESS_FORMS) or flow.effects(op).unseedable,
        "check": types & _CHECKS,
    }
    return [kind for kind, found in applies.items() if found]


def _sized_by_data(op: tf.Operation, flow: Dataflow) -> bool:
    """Whether values from the infeed decide the shape of the op's result, as in `x[:length]`."""
    if op.type not in _SHAPED_BY_ARGUMENTS or op.outputs[0].shape.is_fully_defined():
        return False
    sizes = {"Range": slice(None), "Fill": slice(1), "OneHot": slice(1, 2), "Slice": slice(2, 3)}
    makers = [tensor.op for tensor in list(op.inputs)[sizes.get(op.type, slice(1, None))]]
    deciding = in_order(makers, lambda one: [] if one.type in _SHAPE_ONLY else [tensor.op for tensor in one.inputs])
    return any(element.op in deciding for element in flow.trace.elements)
