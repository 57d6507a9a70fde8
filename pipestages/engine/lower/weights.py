"""A step's reads and casts of weights, which come before its first micro-batch and reach each device once."""

from typing import ContextManager, Dict, List, Optional, Sequence, Tuple

from pipestages.engine.analyse.dataflow import Dataflow, Rate
from pipestages.engine.buffers.mirrors import Mirrors
from pipestages.engine.devices.placement import Placement
from pipestages.engine.devices.variables import counterparts
from pipestages.engine.lower.copier import Copier
from pipestages.engine.partition.segments import Segment
from pipestages.engine.trace.recorder import Phase
from pipestages.graph.storage import RawVariable, held_by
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
            with tf.device(copier.value(op.inputs[0]).device or op.device):
                return copier.copy(op, after)
        copier.bind(op.outputs, copier.values(first.outputs))
        copier.copies[op] = copier.copies[first]


class Weights:
    """One lowering of the ops that depend on weights and inputs alone.

    Attributes:
        reads: what the update has to wait for.
        fetched: what the device loops have to wait for.
    """

    def __init__(self, flow: Dataflow, placement: Placement, shared: Copier, mirrors: Optional[Mirrors]) -> None:
        self._flow, self._placement, self._counterparts = flow, placement, counterparts(placement)
        self._scope, self._ops = tf.get_default_graph().get_name_scope(), flow.at(Rate.STEP)
        reads = SharedReads(flow, shared)
        for op in self._ops:
            with self._named(op):
                reads.copy(op)
        own = [mirrors.in_copy(copy) if mirrors else {} for copy in range(placement.copies)]
        self._copiers = [self._for_copy(copy, shared, handles) for copy, handles in enumerate(own)]
        self._fetches: Dict[Tuple[tf.Tensor, str], RawVariable] = {}
        made = [copier.copies.get(op) for copier in self._copiers for op in self._ops if flow.effects(op).reads]
        made += [shared.copies[op] for op in self._ops if flow.effects(op).reads]
        self.reads = [op for op in dict.fromkeys(made) if op is not None]
        self.fetched: List[tf.Operation] = []

    def for_loop(self, segments: Sequence[Segment], copy: int) -> Copier:
        """The values that one device's loop starts from."""
        flow, copier = self._flow, self._copiers[copy].child()
        device = self._placement.name(segments[0].key.stage, copy)
        # A stage's own conditionals and loops take variables, not values, and would read them from afar every time.
        handles = [handle for segment in segments for op in segment.ops for handle in flow.variables(op)]
        for handle in dict.fromkeys(handles) if self._placement.is_spread else ():
            if handle.dtype == tf.resource and handle not in flow.state and copier.value(handle).device != device:
                copier.bind([handle], [self._fetch(handle, copier.value(handle), device).handle])
        return copier

    def _for_copy(self, copy: int, shared: Copier, mirrors: Dict[tf.Tensor, tf.Tensor]) -> Copier:
        """Read this copy's mirrors, and redo on its devices what its stages derive from the weights."""
        if copy == 0 and all(handle is mirror for handle, mirror in mirrors.items()):
            return shared
        trace, copier = self._flow.trace, shared.child()
        copier.bind(mirrors, mirrors.values())
        reads = SharedReads(self._flow, copier)
        for op in self._ops:
            origin, handles = trace.origins.get(op), self._flow.variables(op)
            if not all(handle in mirrors for handle in handles):
                continue  # its result travels
            with self._named(op):
                if op.type == "ReadVariableOp":
                    reads.copy(op)
                elif handles:
                    with tf.device(mirrors[handles[0]].device):
                        copier.copy(op)
                elif origin and origin.phase is Phase.FORWARD and op.device == trace.devices[origin.stage]:
                    with tf.device(self._placement.name(origin.stage, copy)):
                        copier.copy(op)
                elif op.device in self._counterparts:
                    with tf.device(self._counterparts[op.device][copy]):
                        copier.copy(op)
                else:
                    copier.copy_beside_inputs(op)
        return copier

    def _fetch(self, handle: tf.Tensor, source: tf.Tensor, device: str) -> RawVariable:
        """A variable on `device` that gets the value of `source`, which stands for `handle`, in each step."""
        if (handle, device) not in self._fetches:
            like = held_by(handle.op)
            fetched = self._fetches[handle, device] = RawVariable("fetched", like.dtype, like.shape, device)
            with tf.device(source.device):
                self.fetched.append(fetched.assign(tf.raw_ops.ReadVariableOp(resource=source, dtype=like.dtype)))
        return self._fetches[handle, device]

    def _named(self, op: tf.Operation) -> ContextManager[str]:
        """Errors quote an op's name, which should say its stage."""
        origins = self._flow.trace.origins
        stage = origins[op].stage if op in origins else -1
        return tf.name_scope(f"{self._scope}/stage_{stage}/once/" if stage >= 0 else f"{self._scope}/")
