"""Everything that a lowered pipeline keeps between segments, made once, outside its loops."""

import itertools
from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Set, Tuple, Union

from pipestages.core.options import OutfeedMode, ReductionMethod
from pipestages.engine.analyse.dataflow import Dataflow
from pipestages.engine.buffers.accumulators import Accumulator, Reduction, RowAccumulator
from pipestages.engine.buffers.all_reduce import AllReduce
from pipestages.engine.buffers.collectors import Collector, LastValues, PaddedSumCollector, SumCollector
from pipestages.engine.buffers.index_checks import IndexCheck
from pipestages.engine.buffers.state import StageVariable
from pipestages.engine.devices.placement import Placement
from pipestages.engine.devices.transfers import Transfer, Transfers
from pipestages.engine.kernels.compiler import Compiler
from pipestages.engine.kernels.operations import INDEXED
from pipestages.engine.lower.copier import Copier
from pipestages.engine.lower.merger import Merger
from pipestages.engine.partition.segments import PartialGradient, Partition, Segment, SegmentKey
from pipestages.engine.trace.marks import Enqueue
from pipestages.graph.storage import Fifo, Stash, channel
from pipestages.tfcompat import tf


class Link(NamedTuple):
    """One segment puts to `sender`, and another gets from `queue`. On one TensorFlow device, the two are the same."""

    sender: Union[Fifo, Transfer]
    queue: Fifo


class Depths(NamedTuple):
    """How many turns a channel holds: the infeed's, and the others' where no backward pass holds a stage back."""

    prefetch: int
    slack: Optional[int]


class Resources:
    """The queues and buffers of one lowered pipeline.

    Attributes:
        feeds: for each copy, the channel of its infeed elements.
        links: for each link, each copy's two ends.
        weight: the sum of `loss_weight`, under a mean reduction.
        all_reduces: by the segment that hands in the inputs.
        checks: for each segment, those of its compiled ops that take indices.
    """

    def __init__(
        self, flow: Dataflow, partition: Partition, reduction: Reduction, compiler: Compiler, depths: Depths
    ) -> None:
        self.placement, self.count = reduction.placement, reduction.count
        self.in_flight = compiler.kernels.in_flight or 1
        prefetch, slack = depths
        placement, trace, segments = self.placement, flow.trace, partition.segments
        copies = range(placement.copies)
        self.feeds = [channel(trace.elements, placement.name(0, copy), prefetch) for copy in copies if trace.elements]
        self.transfers = Transfers()
        self.links: Dict[Tuple[SegmentKey, SegmentKey], List[Link]] = {}
        for (source, target), tensors in partition.links.items():
            if placement.stage_devices[source.stage] != placement.stage_devices[target.stage]:
                self.links[source, target] = [self._link(tensors, source, target, copy, slack or -1) for copy in copies]
            elif tensors:
                kind = Stash if self.in_flight == 1 else channel  # whose reader may come first
                stashes = [kind(tensors, placement.name(target.stage, copy)) for copy in copies]
                self.links[source, target] = [Link(stash, stash) for stash in stashes]
        self.accumulators: Dict[PartialGradient, Accumulator] = {
            partial: _accumulator(partial, trace.loss_weight is not None, reduction)
            for segment in segments.values()
            for partial in segment.partials
        }
        self.mergers = {
            key: Merger(s, reduction.merged, self.accumulators, placement) for key, s in segments.items() if s.merged
        }
        self.weight = None
        if trace.loss_weight is not None and reduction.method is not ReductionMethod.SUM:
            pooled = Reduction(reduction.method, self.count, placement, pooled=True)
            self.weight = Accumulator(tf.TensorSpec([], tf.float32), trace.last_stage, pooled)
        stages = {op: key.stage for key, segment in segments.items() for op in segment.ops}
        self.state = {handle: StageVariable(handle, stages[ops[0]], placement) for handle, ops in flow.state.items()}
        self.all_reduces = {
            key: AllReduce(s.joins, key.stage, placement, self.transfers) for key, s in segments.items() if s.joins
        }
        self.latest = {
            key: LastValues(s.latest, self.count, key.stage, placement) for key, s in segments.items() if s.latest
        }
        self.checks = {key: _index_checks(flow, s, placement, compiler.compiled) for key, s in segments.items()}
        owners = {enqueue: key for key, segment in segments.items() for enqueue in segment.enqueues}
        self.outfeeds = {enqueue: self._collector(enqueue, owners.get(enqueue)) for enqueue in trace.context.enqueues}

    def _link(
        self, tensors: Sequence[tf.Tensor], source: SegmentKey, target: SegmentKey, copy: int, capacity: int
    ) -> Link:
        sender, receiver = self.placement.name(source.stage, copy), self.placement.name(target.stage, copy)
        queue = channel(tensors, receiver, capacity)
        return Link(self.transfers.sender(tensors, sender, receiver, queue, capacity), queue)

    def _collector(self, enqueue: Enqueue, owner: Optional[SegmentKey]) -> Union[Collector, SumCollector]:
        if owner is None:  # the update's own
            return Collector(enqueue.tensors, 1, 0, self.placement)
        if not enqueue.accumulate:
            last_only = enqueue.store.mode is OutfeedMode.LAST
            return Collector(enqueue.tensors, self.count, owner.stage, self.placement, last_only)
        if all(tensor.shape.is_fully_defined() for tensor in enqueue.tensors):
            return SumCollector(enqueue.tensors, owner.stage, self.placement)
        return PaddedSumCollector(enqueue.tensors, self.count, owner.stage, self.placement)

    def begin_run(self) -> List[tf.Operation]:
        """Drop whatever a failed run left behind."""
        queues = self.feeds + [link.queue for links in self.links.values() for link in links]
        others: List[Any] = [self.transfers, *self.all_reduces.values(), *self.latest.values(), *self.outfeeds.values()]
        others += self.mergers.values()
        return [queue.clear() for queue in queues] + [op for holder in others for op in holder.begin_run()]

    def begin_step(self, shared: Copier) -> List[tf.Operation]:
        sums: List[Any] = [*self.accumulators.values(), *itertools.chain(*self.checks.values())]
        with shared.region.compiling():
            resets = [op for one in sums + ([self.weight] if self.weight else []) for op in one.reset()]
        resets += [op for handle, one in self.state.items() for op in one.begin_step(shared.value(handle))]
        return resets + [op for one in self.outfeeds.values() for op in one.begin_step()]

    def verdicts(self) -> List[tf.Operation]:
        """Ops that fail if a compiled op met a bad index in this step."""
        scope = tf.get_default_graph().get_name_scope()
        verdicts: List[tf.Operation] = []
        for key, checks in self.checks.items():
            # In a micro-batch's order, since a gradient's check finds the same index again.
            with tf.name_scope(f"{scope}/stage_{key.stage}/"), tf.control_dependencies(verdicts):
                verdicts += [op for check in checks for op in check.verdicts()]
        return verdicts


def _index_checks(
    flow: Dataflow, segment: Segment, placement: Placement, compiled: Set[tf.Operation]
) -> List[IndexCheck]:
    ops = [op for op in segment.ops if op in compiled and op.type in INDEXED]
    return [IndexCheck(op, flow.place_of(op), placement.of_stage(segment.key.stage)) for op in ops]


def _accumulator(partial: PartialGradient, is_weighted: bool, reduction: Reduction) -> Accumulator:
    total, field = partial.gradient.total, partial.gradient.field
    if field:
        return RowAccumulator(total, field, partial.stage, reduction)
    # A 16-bit gradient times a count of tokens would overflow before it is divided by their total.
    dtype = tf.float32 if is_weighted and total.dtype.size < 4 else total.dtype
    return Accumulator(tf.TensorSpec(total.shape, dtype), partial.stage, reduction)
