"""Finds which parts of the update differ between replicas, and refuses an update that would let them drift."""

from typing import Set

from pipestages.engine.analyse.dataflow import Dataflow, Rate, joins_replicas
from pipestages.engine.trace import marks
from pipestages.graph.effects import nodes_within
from pipestages.tfcompat import tf

_AFFINE_IN_ALL_INPUTS = ("Identity", "Add", "AddV2", "AddN", "Sub", "Neg", "Reshape", "StopGradient")


class Divergence:
    """
    Attributes:
        pooled: the gradients reach their cross-replica op through affine ops at most. The mean of all replicas can then
            stand in for each one's gradient, so that folded replicas share one accumulator.
        ops: the ops whose outputs differ between replicas.
    """

    def __init__(self, flow: Dataflow) -> None:
        self._flow, self.replicas = flow, flow.trace.context.replicas
        self.pooled = True
        self.ops: Set[tf.Operation] = set()
        if self.replicas > 1:
            _check_joins(flow)
            totals = {gradient.total.op for gradient in flow.trace.gradients}
            local = self._spread(set(flow.at(Rate.MICRO_BATCH)))
            self.pooled = self._is_affine(self._spread(totals, sources_only=True), local)
            self._check_writes(self._spread(local | totals))
            self.ops = local if self.pooled else self._spread(local | totals)

    def joins(self, op: tf.Operation) -> bool:
        """Whether `op` is a cross-replica op that has differing values to combine."""
        return marks.is_cross_replica(op) and op.inputs[0].op in self.ops

    def _joins_all(self, op: tf.Operation) -> bool:
        meaning, size = marks.mark_of(op)
        return meaning in marks.ACROSS_REPLICAS and size == self.replicas

    def _spread(self, sources: Set[tf.Operation], sources_only: bool = False) -> Set[tf.Operation]:
        found = set(sources)
        for op in self._flow.at(Rate.UPDATE):
            is_source = not sources_only and marks.mark_of(op).meaning is marks.Meaning.REPLICA
            if is_source or (any(tensor.op in found for tensor in op.inputs) and not self._joins_all(op)):
                found.add(op)
        return found

    def _is_affine(self, gradient_ops: Set[tf.Operation], local: Set[tf.Operation]) -> bool:
        if any(
            tensor.op in gradient_ops for enqueue in self._flow.trace.context.enqueues for tensor in enqueue.tensors
        ):
            return False
        for op in gradient_ops:
            carries = [tensor.op in gradient_ops for tensor in op.inputs]
            scales = (op.type == "Mul" and not all(carries)) or (op.type == "RealDiv" and not carries[1])
            widens = op.type == "Cast" and op.outputs[0].dtype in (tf.float32, tf.float64)
            if op in local or not (op.type == "Placeholder" or op.type in _AFFINE_IN_ALL_INPUTS or scales or widens):
                return False
        return True

    def _check_writes(self, differing: Set[tf.Operation]) -> None:
        flow = self._flow
        for op in flow.at(Rate.UPDATE):
            if op in differing and flow.effects(op).writes:
                name = op.inputs[min(flow.effects(op).writes)].op.name
                raise ValueError(
                    f"With replicas={self.replicas}, each replica would write its own value to {name} and they would "
                    "drift apart. Wrap the optimizer in CrossReplicaOptimizer, and pass whatever else it uses from a "
                    "replica's own data through cross_replica_mean."
                )
        if any(skip.op in differing for skip in flow.trace.context.skips):
            raise ValueError(
                "Replicas must all skip a step or all take it: pass the condition through cross_replica_sum."
            )


def _check_joins(flow: Dataflow) -> None:
    for op in flow.ops:
        _, *inner = nodes_within(op.graph, op.node_def)
        if any(marks.read_mark(node).meaning in (*marks.ACROSS_REPLICAS, marks.Meaning.REPLICA) for node in inner):
            raise ValueError(
                f"In {flow.place_of(op)}: {op.name} holds a cross-replica op inside a conditional, a loop or a "
                "tf.function, where replicas cannot meet. Move it out; for CrossReplicaOptimizer, make it the "
                "outermost wrapper."
            )
        if joins_replicas(flow, op) and not op.inputs[0].shape.is_fully_defined():
            raise ValueError(
                f"In {flow.place_of(op)}: a cross-replica op needs a fixed shape, but {op.inputs[0].name} has "
                f"{op.inputs[0].shape}. Set it with tf.ensure_shape."
            )
