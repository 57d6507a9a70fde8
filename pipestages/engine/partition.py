"""Cuts the traced micro-batch into segments, and finds what passes between them."""

from typing import Dict, List, Optional, Tuple

from pipestages.engine.dataflow import Dataflow, Rate
from pipestages.engine.gradients import Term
from pipestages.engine.homes import GradientStages, find_homes, joins_replicas
from pipestages.engine.recomputation import Recomputer
from pipestages.engine.recorder import Phase
from pipestages.engine.segments import Key, Program, Segment, Share
from pipestages.schedule import Kind
from pipestages.tfcompat import tf

Links = Dict[Tuple[Key, Key], List[tf.Tensor]]


def partition(flow: Dataflow, kinds: Tuple[Kind, ...], recomputer: Recomputer) -> Program:
    """`kinds` are the actions that the schedule has: F alone, F and BW, or F, B and W."""
    stages = GradientStages(flow)
    ends = {Key(stage, kind): Segment(Key(stage, kind)) for stage in range(len(flow.trace.titles)) for kind in kinds}
    _add_results(flow, stages, ends, kinds[-1])
    uses = [(tensor, key) for key, segment in ends.items() for tensor in segment.results()]
    homes = find_homes(flow, stages, uses, split=Kind.W in kinds)
    segments = _fill(flow, homes, ends)
    links: Links = {}
    for segment in segments.values():
        recomputer.extend(segment, homes, stages)
        _link(flow, segment, recomputer.homes_for(segment.key, homes), links)
    program = Program(segments, links)
    for kind in kinds[:2]:
        _chain_stages(program, kind, len(flow.trace.titles))
    return program


def _add_results(flow: Dataflow, stages: GradientStages, ends: Dict[Key, Segment], last_kind: Kind) -> None:
    trace = flow.trace
    for gradient in trace.gradients:
        groups: Dict[Tuple[int, bool], List[Term]] = {}
        for term in gradient.terms:
            groups.setdefault((stages.of_all(term), term.rows is None), []).append(term)
        for (stage, _), terms in groups.items():
            ends[Key(stage, last_kind)].shares.append(Share(gradient, stage, tuple(terms)))
    for enqueue in trace.notes.enqueues:
        origin = trace.origins[enqueue.op]
        if origin.phase is Phase.FORWARD:
            ends[Key(origin.stage, Kind.F)].enqueues.append(enqueue)
        elif origin.phase is Phase.BACKWARD:
            ends[Key(stages.of_all(enqueue.tensors), last_kind)].enqueues.append(enqueue)
    if trace.loss_weight is not None:
        for key, segment in ends.items():
            if segment.shares or key == Key(trace.last_stage, Kind.F):
                segment.extras.append(trace.loss_weight)


def _fill(flow: Dataflow, homes: Dict[tf.Operation, Key], ends: Dict[Key, Segment]) -> Dict[Key, Segment]:
    """Make every part of every action. Results leave from the last part, where all of their tensors exist."""
    last_parts = dict.fromkeys(ends, 0)
    for key in homes.values():
        last_parts[key._replace(part=0)] = max(last_parts[key._replace(part=0)], key.part)
    segments: Dict[Key, Segment] = {}
    for key in sorted(ends, key=lambda key: key.rank):
        segments.update((key._replace(part=part), Segment(key._replace(part=part))) for part in range(last_parts[key]))
        ends[key].key = key._replace(part=last_parts[key])
        segments[ends[key].key] = ends[key]
    for op in flow.at(Rate.MICRO_BATCH):
        segments[homes[op]].ops.append(op)
        if joins_replicas(flow, op):
            segments[homes[op]._replace(part=homes[op].part - 1)].joins.append(op)
    for tensor in dict.fromkeys(_read_by_update(flow)):
        if tensor.op in homes:
            segments[homes[tensor.op]].latest.append(tensor)
    return segments


def _read_by_update(flow: Dataflow) -> List[tf.Tensor]:
    notes = flow.trace.notes
    tensors = [tensor for op in flow.at(Rate.UPDATE) for tensor in op.inputs]
    return (
        tensors + notes.skips + [t for enqueue in notes.enqueues if flow.is_update(enqueue.op) for t in enqueue.tensors]
    )


def _link(flow: Dataflow, segment: Segment, homes: Dict[tf.Operation, Key], links: Links) -> None:
    needed = [tensor for op in segment.ops if not joins_replicas(flow, op) for tensor in op.inputs]
    for tensor in dict.fromkeys(needed + segment.results()):
        source: Optional[Key] = homes.get(tensor.op)
        if source is None or source == segment.key:
            continue
        if source.rank > segment.key.rank:
            titles = flow.trace.titles
            raise ValueError(f"{titles[segment.key.stage]} uses {tensor.name}, which only {titles[source.stage]} has.")
        links.setdefault((source, segment.key), []).append(tensor)


def _chain_stages(program: Program, kind: Kind, stages: int) -> None:
    """Make neighbours wait for each other even where no tensor passes, or one would run ahead without bound."""
    for stage in range(stages - 1):
        sender, receiver = (stage, stage + 1) if kind is Kind.F else (stage + 1, stage)
        senders, receivers = program.parts(sender, kind), program.parts(receiver, kind)
        if not any(source in senders and target in receivers for source, target in program.links):
            program.links[senders[-1], receivers[0]] = []
