"""Autocast, as a rewrite of a forward pass that has been traced in float32.

    x ──> MatMul ──> Relu ──> Softmax        x ──> cast ──> MatMul' ──> Relu' ──> cast ──> Softmax

A converted op gets a low-precision twin, and its users are moved to the twin. The old op stays in the graph, unused,
so a tensor that Python code still holds is never wrong. User code sees float32 alone, and TensorFlow differentiates
the twins and the casts like any other ops.
"""

from typing import Any, Dict, List, Set

from pipestages import tfcompat
from pipestages.base.notices import report_once
from pipestages.graph.effects import nodes_within
from pipestages.precision import exemptions, op_lists, retyping
from pipestages.precision.settings import Settings
from pipestages.tfcompat import is_tensor, nest, tf

Made = Dict[tf.Operation, tf.Operation]

_KEY = ("pipestages", "autocast")  # a key that is no string stays out of saved graphs
_IDENTITIES = ("Identity", "IdentityN", "StopGradient")


class Autocast:
    """One forward pass's conversion.

    Attributes:
        replacements: for each output of a converted op, the tensor of the same type that has taken its place.
        low: for float32 tensors, the same value in low precision, where the graph has it.
        rounded: the float32 tensors that hold low-precision results.
    """

    def __init__(self, policy: Settings) -> None:
        self.dtype = tf.as_dtype(policy.autocast)
        self.replacements: Dict[tf.Tensor, tf.Tensor] = {}
        self.low: Dict[tf.Tensor, tf.Tensor] = {}
        self.rounded: Set[tf.Tensor] = set()
        self._listed = frozenset(policy.low_precision_ops or ())
        self._following = frozenset(op_lists.FOLLOWING).difference(policy.float32_ops or ())

    def convert(self, ops: List[tf.Operation]) -> Made:
        """Convert `ops`, which are in the order of their making. Return each new op with the old one that it serves."""
        retyping.check_platform(self.dtype)
        keepers, made = exemptions.state_keepers(ops), {}
        for op in ops:
            retyping.redirect(op, self.replacements)
            if op.type in _IDENTITIES:  # they may carry a custom gradient or a mark, so they stay as they are
                self.rounded.update(after for before, after in zip(op.inputs, op.outputs) if before in self.rounded)
            elif op not in keepers and self._goes_low(op):
                made.update(dict.fromkeys(self._replace(op), op))
        self._report_unreached(ops)
        self._update_collections(tf.get_default_graph())
        return made

    def converted(self, structure: Any) -> Any:
        """`structure` with the tensors that have taken the place of its own."""
        return nest.map_structure(lambda x: self.replacements.get(x, x) if is_tensor(x) else x, structure)

    def _goes_low(self, op: tf.Operation) -> bool:
        name = op_lists.family(op.type)
        if name not in self._listed and name not in self._following:
            return False
        if not op.outputs or op.outputs[0].dtype != tf.float32 or tfcompat.in_v1_control_flow(op):
            return False
        inputs = [op.inputs[index] for index in retyping.typed_inputs(op, self.dtype)]
        if not inputs and name in self._listed:
            report_once(f"{op.type} is in low_precision_ops, but has no {self.dtype.name} form, and stays in float32.")
        if not inputs or exemptions.is_exempt(op, self.dtype):
            return False
        activations = [tensor for tensor in inputs if not _takes_any_type(tensor)]
        return name in self._listed or (bool(activations) and self.rounded.issuperset(activations))

    def _replace(self, op: tf.Operation) -> List[tf.Operation]:
        inputs, made = list(op.inputs), []
        for index in retyping.typed_inputs(op, self.dtype):
            if inputs[index] not in self.low:
                self.low[inputs[index]] = retyping.cast_for(op, inputs[index], self.dtype)
                made.append(self.low[inputs[index]].op)
            inputs[index] = self.low[inputs[index]]
        twin = retyping.retyped(op, self.dtype, inputs)
        retyping.require_kernel(twin, self.dtype)
        made.append(twin)
        for old, new in zip(op.outputs, twin.outputs):
            self.replacements[old] = new
            if new.dtype != old.dtype:
                wide = self.replacements[old] = retyping.cast_for(op, new, tf.float32)
                self.low[wide] = new
                self.rounded.add(wide)
                made.append(wide.op)
        return made

    def _update_collections(self, graph: tf.Graph) -> None:
        for key in graph.get_all_collection_keys():
            entries = graph.get_collection_ref(key)
            entries[:] = [self.replacements.get(entry, entry) if is_tensor(entry) else entry for entry in entries]
        if self not in graph.get_collection(_KEY):
            graph.add_to_collection(_KEY, self)

    def _report_unreached(self, ops: List[tf.Operation]) -> None:
        nested = {op.type for op in ops if tfcompat.in_v1_control_flow(op)}
        for op in ops:
            _, *inner = nodes_within(op.graph, op.node_def)
            nested.update(node.op for node in inner)
        names = sorted(self._listed.intersection(map(op_lists.family, nested)))
        if names:
            report_once(
                f"Autocast does not reach into a tf.cond, tf.while_loop or tf.function: {', '.join(names)} "
                "stays in float32 there."
            )


def conversions(graph: tf.Graph) -> List[Autocast]:
    return graph.get_collection(_KEY)


def _takes_any_type(tensor: tf.Tensor) -> bool:
    """Weights, constants and masks go along with the activations: a bias does not lift a sum back to float32."""
    op = tensor.op
    if op.type == "Identity":
        return _takes_any_type(op.inputs[0])
    is_mask = op.type == "Cast" and op.inputs[0].dtype == tf.bool
    return is_mask or op.type in ("Const", "ReadVariableOp", "VariableV2")
