"""A step's reads and casts of weights, which come before its first micro-batch and reach each device once."""

from typing import ContextManager, Dict, List, Sequence, Tuple

from pipestages.engine.analyse.dataflow import Dataflow, Rate
from pipestages.engine.devices.placement import Placement
from pipestages.engine.lower.copier import Copier
from pipestages.engine.partition.segments import Segment
from pipestages.engine.trace.recorder import Phase
from pipestages.graph.storage import RawVariable
from pipestages.graph.types import Dependency
from pipestages.tfcompat import tf


class SharedReads:
    """Copies ops, with one read for all that must see the same value: each read would cross to its users anew."""

    def __init__(self, flow: Dataflow, copier: Copier) -> None:
        self._flow, self._copier = flow, copier
        self._firsts: Dict[Tuple[tf.Tensor, frozenset], tf.Operation] = {}

    def copy(self, op: tf.Operation, after: Sequence[Dependency] = ()) -> None:
        copier = self._copier
        if op.type != "ReadVariableOp":
            return copier.copy_beside_inputs(op, after)
        first = self._firsts.setdefault((op.inputs[0], frozenset(self._flow.after[op])), op)
        if first is op:
            with tf.device(op.inputs[0].device or op.device):
                return copier.copy(op, after)
        copier.bind(op.outputs, copier.values(first.outputs))
        copier.copies[op] = copier.copies[first]


class Weights:
    """One lowering of the ops that depend on weights and inputs alone.

    Attributes:
        reads: what the update has to wait for.
        mirrored: what the device loops have to wait for.
    """

    def __init__(self, flow: Dataflow, placement: Placement, shared: Copier) -> None:
        self._flow, self._placement = flow, placement
        self._scope, self._ops = tf.get_default_graph().get_name_scope(), flow.at(Rate.STEP)
        reads = SharedReads(flow, shared)
        for op in self._ops:
            with self._named(op):
                reads.copy(op)
        self._copiers = [shared] + [self._for_copy(copy, shared.child()) for copy in range(1, placement.copies)]
        self._mirrors: Dict[Tuple[tf.Tensor, str], RawVariable] = {}
        self.reads = list(dict.fromkeys(shared.copies[op] for op in self._ops if flow.effects(op).reads))
        self.mirrored: List[tf.Operation] = []

    def for_loop(self, segments: Sequence[Segment], copy: int) -> Copier:
        """The values that one device's loop starts from."""
        flow, copier = self._flow, self._copiers[copy].child()
        device = self._placement.name(segments[0].key.stage, copy)
        # A stage's own conditionals and loops take variables, not values, and would read them from afar every time.
        handles = [handle for segment in segments for op in segment.ops for handle in flow.variables(op)]
        for handle in dict.fromkeys(handles) if self._placement.is_spread else ():
            if handle.dtype == tf.resource and handle not in flow.state and handle.device != device:
                copier.bind([handle], [self._mirror(handle, device).handle])
        return copier

    def _for_copy(self, copy: int, copier: Copier) -> Copier:
        """Redo on this copy's devices what its stages derive from the weights, so that only the weights travel."""
        trace = self._flow.trace
        for op in self._ops:
            origin = trace.origins.get(op)
            if self._flow.effects(op).reads:
                continue
            with self._named(op):
                if origin and origin.phase is Phase.FORWARD and op.device == trace.devices[origin.stage]:
                    with tf.device(self._placement.name(origin.stage, copy)):
                        copier.copy(op)
                else:
                    copier.copy_beside_inputs(op)
        return copier

    def _mirror(self, handle: tf.Tensor, device: str) -> RawVariable:
        if (handle, device) not in self._mirrors:
            dtype, shape = handle.op.get_attr("dtype"), tf.TensorShape(handle.op.get_attr("shape"))
            mirror = self._mirrors[handle, device] = RawVariable("mirror", dtype, shape, device)
            with tf.device(handle.device):
                value = tf.raw_ops.ReadVariableOp(resource=self._copiers[0].value(handle), dtype=dtype)
            self.mirrored.append(mirror.assign(value))
        return self._mirrors[handle, device]

    def _named(self, op: tf.Operation) -> ContextManager[str]:
        """Errors quote an op's name, which should say its stage."""
        origins = self._flow.trace.origins
        stage = origins[op].stage if op in origins else -1
        return tf.name_scope(f"{self._scope}/stage_{stage}/once/" if stage >= 0 else f"{self._scope}/")
