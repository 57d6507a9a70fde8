"""Cuts the traced micro-batch into segments, and finds what passes between them."""

from typing import Dict, List, Optional, Tuple

from pipestages.engine.analyse.dataflow import Dataflow, Rate, joins_replicas
from pipestages.engine.partition.ownership import GradientStages, find_owners
from pipestages.engine.partition.recomputation import Recomputer
from pipestages.engine.partition.segments import PartialGradient, Partition, Segment, SegmentKey
from pipestages.engine.trace.gradients import Term
from pipestages.engine.trace.recorder import Phase
from pipestages.schedule import Kind
from pipestages.tfcompat import tf

Links = Dict[Tuple[SegmentKey, SegmentKey], List[tf.Tensor]]


def make_partition(flow: Dataflow, kinds: Tuple[Kind, ...], recomputer: Recomputer) -> Partition:
    """`kinds` are the actions that the schedule has: F alone, F and BW, or F, B and W."""
    stages = GradientStages(flow)
    ends = {
        SegmentKey(stage, kind): Segment(SegmentKey(stage, kind))
        for stage in range(len(flow.trace.titles))
        for kind in kinds
    }
    _add_results(flow, stages, ends, kinds[-1])
    uses = [(tensor, key) for key, segment in ends.items() for tensor in segment.results()]
    owners = find_owners(flow, stages, uses, split=Kind.W in kinds)
    segments = _fill(flow, owners, ends)
    links: Links = {}
    for segment in segments.values():
        recomputer.extend(segment, owners, stages)
        _link(flow, segment, recomputer.owners_for(segment.key, owners), links)
    partition = Partition(segments, links)
    for kind in kinds[:2]:
        _chain_stages(partition, kind, len(flow.trace.titles))
    return partition


def _add_results(flow: Dataflow, stages: GradientStages, ends: Dict[SegmentKey, Segment], last_kind: Kind) -> None:
    trace = flow.trace
    for gradient in trace.gradients:
        groups: Dict[Tuple[int, bool], List[Term]] = {}
        for term in gradient.terms:
            groups.setdefault((stages.of_all(term), term.rows is None), []).append(term)
        for (stage, _), terms in groups.items():
            ends[SegmentKey(stage, last_kind)].partials.append(PartialGradient(gradient, stage, tuple(terms)))
    for enqueue in trace.context.enqueues:
        origin = trace.origins[enqueue.op]
        if origin.phase is Phase.FORWARD:
            ends[SegmentKey(origin.stage, Kind.F)].enqueues.append(enqueue)
        elif origin.phase is Phase.BACKWARD:
            ends[SegmentKey(stages.of_all(enqueue.tensors), last_kind)].enqueues.append(enqueue)
    if trace.loss_weight is not None:
        for key, segment in ends.items():
            if segment.partials or key == SegmentKey(trace.last_stage, Kind.F):
                segment.extras.append(trace.loss_weight)


def _fill(
    flow: Dataflow, owners: Dict[tf.Operation, SegmentKey], ends: Dict[SegmentKey, Segment]
) -> Dict[SegmentKey, Segment]:
    """Make every part of every action. Results leave from the last part, where all of their tensors exist."""
    last_parts = dict.fromkeys(ends, 0)
    for key in owners.values():
        last_parts[key._replace(part=0)] = max(last_parts[key._replace(part=0)], key.part)
    segments: Dict[SegmentKey, Segment] = {}
    for key in sorted(ends, key=lambda key: key.rank):
        segments.update((key._replace(part=part), Segment(key._replace(part=part))) for part in range(last_parts[key]))
        ends[key].key = key._replace(part=last_parts[key])
        segments[ends[key].key] = ends[key]
    for op in flow.at(Rate.MICRO_BATCH):
        segments[owners[op]].ops.append(op)
        if joins_replicas(flow, op):
            segments[owners[op]._replace(part=owners[op].part - 1)].joins.append(op)
    for tensor in dict.fromkeys(_read_by_update(flow)):
        if tensor.op in owners:
            segments[owners[tensor.op]].latest.append(tensor)
    return segments


def _read_by_update(flow: Dataflow) -> List[tf.Tensor]:
    context = flow.trace.context
    tensors = [tensor for op in flow.at(Rate.UPDATE) for tensor in op.inputs]
    outfed = [tensor for enqueue in context.enqueues if flow.is_update(enqueue.op) for tensor in enqueue.tensors]
    return tensors + context.skips + outfed


def _link(flow: Dataflow, segment: Segment, owners: Dict[tf.Operation, SegmentKey], links: Links) -> None:
    needed = [tensor for op in segment.ops if not joins_replicas(flow, op) for tensor in op.inputs]
    for tensor in dict.fromkeys(needed + segment.results()):
        source: Optional[SegmentKey] = owners.get(tensor.op)
        if source is None or source == segment.key:
            continue
        if source.rank > segment.key.rank:
            titles = flow.trace.titles
            raise ValueError(f"{titles[segment.key.stage]} uses {tensor.name}, which only {titles[source.stage]} has.")
        links.setdefault((source, segment.key), []).append(tensor)


def _chain_stages(partition: Partition, kind: Kind, stages: int) -> None:
    """Make neighbours wait for each other even where no tensor passes, or one would run ahead without bound."""
    for stage in range(stages - 1):
        sender, receiver = (stage, stage + 1) if kind is Kind.F else (stage + 1, stage)
        senders, receivers = partition.parts(sender, kind), partition.parts(receiver, kind)
        if not any(source in senders and target in receivers for source, target in partition.links):
            partition.links[senders[-1], receivers[0]] = []
