"""Lowers the end of a step: `apply_gradients`, then the commit of stage variables and outfeed entries.

What all replicas have in common is computed once. What differs is computed in a loop over the folded replicas, one
*pass* for each round of cross-replica ops:

    accumulated gradients --(pass 1: per replica, summed)--> common ops --(pass 2, if any)--> ... --> writes

Where copies of the pipeline run side by side, each repeats the common ops on weights for itself: see `RepeatedUpdate`.
"""

from typing import Dict, List, Optional, Sequence

from pipestages.engine.analyse.dataflow import Dataflow, Rate
from pipestages.engine.analyse.replicas import Divergence
from pipestages.engine.buffers.accumulators import Accumulator, summed
from pipestages.engine.buffers.all_reduce import group_result
from pipestages.engine.buffers.micro_batch import MicroBatch
from pipestages.engine.lower.copier import Copier
from pipestages.engine.lower.exchange import Exchange
from pipestages.engine.lower.repeated_update import RepeatedUpdate
from pipestages.engine.lower.resources import Resources
from pipestages.engine.partition.segments import Partition
from pipestages.engine.trace import marks
from pipestages.engine.trace.gradients import Gradient
from pipestages.graph.loops import repeat
from pipestages.graph.types import Dependency, Integer
from pipestages.graph.walking import in_order
from pipestages.tfcompat import tf


class Update:
    """One lowering of the update. Make it under control dependencies on the device loops."""

    def __init__(
        self, flow: Dataflow, partition: Partition, resources: Resources, divergence: Divergence, shared: Copier
    ) -> None:
        self._flow, self._resources, self._divergence = flow, resources, divergence
        self._placement, self._common = resources.placement, shared.child()
        self._gradients = {gradient.total.op: gradient for gradient in flow.trace.gradients}
        self._accumulators: Dict[Gradient, List[Accumulator]] = {gradient: [] for gradient in flow.trace.gradients}
        for partial, accumulator in resources.accumulators.items():
            self._accumulators[partial.gradient].append(accumulator)
        self._weight = resources.weight.pooled_total() if resources.weight else None
        self._latest = [(partition.segments[key].latest, one.take()) for key, one in resources.latest.items()]
        self._group_sums: Dict[tf.Operation, tf.Tensor] = {}

    def run(self, exchange: Exchange) -> List[tf.Operation]:
        state, enqueues = self._resources.state, self._flow.trace.context.enqueues
        self._common.bind(state, [one.working_copies[0].handle for one in state.values()])
        with tf.control_dependencies([op for one in state.values() for op in one.average_replicas()]):
            applied = [tf.group(self._apply(exchange))]
        # The stages' entries set out for the host while the update runs.
        outfeeds, own = self._resources.outfeeds, [one for one in enqueues if self._flow.is_update(one.op)]
        entries = {enqueue: outfeeds[enqueue].take() for enqueue in enqueues if enqueue not in own}
        with tf.control_dependencies(applied):
            ready = self._pass([], own) if own else []
            skips = self._common.values(self._flow.trace.context.skips)
            commits = [one.commit(tf.reduce_any(skips) if skips else None) for one in state.values()]
        with tf.control_dependencies([*applied, *ready]):
            entries.update({enqueue: outfeeds[enqueue].take() for enqueue in own})
            return applied + commits + [self._publish(enqueue, entries[enqueue]) for enqueue in enqueues]

    def _publish(self, enqueue: marks.Enqueue, tensors: List[tf.Tensor]) -> tf.Operation:
        return enqueue.store.publish([tensor[:, 0] for tensor in tensors] if self._placement.replicas == 1 else tensors)

    def _apply(self, exchange: Exchange) -> List[Dependency]:
        flow, differing = self._flow, self._divergence.ops
        means = {total: [self._mean(total, one) for one in sums] for total, sums in exchange.sums.items()}
        common = RepeatedUpdate(flow, exchange.replication, self._common, means)
        if self._placement.replicas == 1:
            self._bind_latest(self._common, 0)
        ends: List[Dependency] = []
        passes: List[Dependency] = []
        for ops in self._rounds():
            joins = [op for op in ops if self._ends_pass(op)]
            passes += self._pass(joins, []) if joins else []
            for op in (op for op in ops if not (op in self._gradients and op.outputs[0] in means)):
                if op in self._group_sums and op not in differing:
                    self._common.bind(op.outputs, [self._group_result(op, 0)])
                elif op in self._gradients and op not in differing:
                    with self._common.region.compiling(not self._gradients[op].field):
                        self._common.bind(op.outputs, [self._total(self._gradients[op], None)])
                elif op not in differing:
                    waits = any(need in differing or need in self._group_sums for need in flow.after[op])
                    common.copy(op, passes if waits else [])
                    if flow.effects(op).must_run or op in flow.trace.results:
                        ends += common.ends(op)
        return ends + passes + exchange.gather_weights(ends + passes)

    def _ends_pass(self, op: tf.Operation) -> bool:
        return self._divergence.joins(op) or (op in self._divergence.ops and self._flow.effects(op).must_run)

    def _rounds(self) -> List[List[tf.Operation]]:
        """The update's ops, grouped by how many passes must come before them."""
        depths: Dict[tf.Operation, int] = {}
        for op in self._flow.at(Rate.UPDATE):
            depths[op] = max((depths.get(need, 0) for need in self._flow.needs(op)), default=0) + self._ends_pass(op)
        return [[op for op in depths if depths[op] == depth] for depth in sorted(set(depths.values()))]

    def _pass(self, ops: Sequence[tf.Operation], enqueues: Sequence[marks.Enqueue]) -> List[Dependency]:
        """Run `ops` and `enqueues` for every replica, and keep the group sums of the cross-replica ops among them."""
        joins = [op for op in ops if self._divergence.joins(op)]

        def local_rank(turn: tf.Tensor, *sums: tf.Tensor) -> List[tf.Tensor]:
            done: List[Dependency] = []
            for copy in range(self._placement.copies):
                at = MicroBatch.of(self._placement, copy, turn)
                copier = self._replica(at, ops, enqueues)
                sums = tuple(self._add_to_group(total, op, copier, at) for op, total in zip(joins, sums))
                done += [copier.copies[op] for op in ops if op not in joins]
                done += [self._resources.outfeeds[one].put(copier.values(one.tensors), at) for one in enqueues]
            with tf.control_dependencies(done):
                return [turn + 1, *sums]

        end, *sums = repeat(
            self._placement.fold, local_rank, [tf.zeros([], op.inputs[0].dtype) for op in joins], "replicas"
        )
        self._group_sums.update(zip(joins, sums))
        return [end]

    def _add_to_group(self, sums: tf.Tensor, op: tf.Operation, copier: Copier, at: MicroBatch) -> tf.Tensor:
        value, size = copier.value(op.inputs[0]), marks.mark_of(op).number
        groups = self._placement.replicas // size
        with tf.device(value.device):
            value = value[None]
            return sums + (value if groups == 1 else tf.unsorted_segment_sum(value, [at.replica // size], groups))

    def _group_result(self, op: tf.Operation, replica: Integer) -> tf.Tensor:
        with tf.device(self._group_sums[op].device):
            return group_result(op, self._group_sums[op], replica)

    def _replica(self, at: MicroBatch, ops: Sequence[tf.Operation], enqueues: Sequence[marks.Enqueue]) -> Copier:
        """Compute, for one replica, what `ops` and `enqueues` need."""
        copier = self._common.child(MicroBatch(at.copy, at.turn, 0, at.local_rank, at.replica))
        self._bind_latest(copier, at.replica)

        def own(candidates: Sequence[tf.Operation]) -> List[tf.Operation]:
            return [op for op in candidates if op in self._divergence.ops and self._flow.is_update(op)]

        wanted = [op.inputs[0].op if self._divergence.joins(op) else op for op in ops]
        wanted += [tensor.op for enqueue in enqueues for tensor in enqueue.tensors]
        for op in in_order(own(wanted), lambda op: [] if op in self._group_sums else own([t.op for t in op.inputs])):
            if op in self._group_sums:
                copier.bind(op.outputs, [self._group_result(op, at.replica)])
            elif op in self._gradients:
                copier.bind(op.outputs, [self._total(self._gradients[op], at)])
            else:
                copier.copy_beside_inputs(op)
        return copier

    def _bind_latest(self, copier: Copier, replica: Integer) -> None:
        for tensors, values_of in self._latest:
            copier.bind(tensors, values_of(replica))

    def _total(self, gradient: Gradient, at: Optional[MicroBatch]) -> tf.Tensor:
        """One replica's accumulated gradient, or with no position the mean of all replicas'."""
        sums = [(at.copy, at.local_rank)] if at else [(copy, 0) for copy in range(self._placement.copies)]
        with tf.device(gradient.variable.device):
            parts = [one.total(*where) for where in sums for one in self._accumulators[gradient]]
            if gradient.field:
                return tf.concat(parts, 0)
            return self._scaled(summed(parts), len(sums), gradient.total.dtype)

    def _mean(self, placeholder: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
        """The mean of all replicas' gradients, on the device that has `total`, the sum over the copies."""
        with tf.device(total.device):
            return self._scaled(total, self._placement.copies, placeholder.dtype)

    def _scaled(self, total: tf.Tensor, terms: int, dtype: tf.DType) -> tf.Tensor:
        total = total if terms == 1 else total / terms
        total = total if self._weight is None else tf.div_no_nan(total, tf.cast(self._weight, total.dtype))
        return tf.cast(total, dtype)
