"""Finds the segment of each op that runs once per micro-batch.

Forward ops belong to the stage that made them. A backward op belongs to the earliest stage whose gradient mark is
among its ancestors; one with no such ancestor (it only prepares forward values) goes to the first stage that needs it.
Of a stage's backward ops, B is what an earlier stage waits for, and W is the rest.
"""

from typing import Dict, Iterable, List, Optional, Tuple

from pipestages.engine.analyse.dataflow import Dataflow, Rate, joins_replicas
from pipestages.engine.partition.segments import SegmentKey
from pipestages.engine.trace import marks
from pipestages.engine.trace.recorder import Phase
from pipestages.schedule import Kind
from pipestages.tfcompat import tf

_SHAPE_OPS = ("Shape", "ShapeN", "Size", "Rank")


class GradientStages:
    """For each op that carries a gradient, the stage that the gradient has got back to."""

    def __init__(self, flow: Dataflow) -> None:
        self._last = flow.trace.last_stage
        self._stages: Dict[tf.Operation, int] = {}
        for op in flow.ops:
            meaning, number = marks.mark_of(op)
            found = [self._stages[need] for need in flow.needs(op) if need in self._stages]
            found += [number] if meaning is marks.Meaning.GRADIENT else []
            if found:
                self._stages[op] = min(found)

    def get(self, op: tf.Operation) -> Optional[int]:
        return self._stages.get(op)

    def of_all(self, tensors: Iterable[Optional[tf.Tensor]]) -> int:
        """The first stage, going backwards, that has all of `tensors`."""
        return min(self._stages.get(tensor.op, self._last) for tensor in tensors if tensor is not None)


def find_owners(
    flow: Dataflow, stages: GradientStages, uses: List[Tuple[tf.Tensor, SegmentKey]], split: bool
) -> Dict[tf.Operation, SegmentKey]:
    """`uses` says which segments need which tensors besides their ops' inputs. `split` keeps B apart from W."""
    ops = flow.at(Rate.MICRO_BATCH)
    owners = _forward_owners(flow, ops)
    users: Dict[tf.Operation, List[SegmentKey]] = {op: [] for op in flow.ops}
    for tensor, key in uses:
        users[tensor.op].append(key)
    for op in reversed(ops):
        if op not in owners:
            owners[op] = _backward_owner(flow, op, stages.get(op), users[op], split)
        for need in flow.needs(op):
            users[need].append(owners[op])
    _check_state(flow, owners)
    for op in ops:
        parts = [owners[need].part for need in flow.needs(op) if need in owners and owners[need][:2] == owners[op][:2]]
        owners[op] = owners[op]._replace(part=max(parts, default=0) + joins_replicas(flow, op))
    return owners


def _forward_owners(flow: Dataflow, ops: List[tf.Operation]) -> Dict[tf.Operation, SegmentKey]:
    origins = flow.trace.origins
    owners: Dict[tf.Operation, SegmentKey] = {}
    for op in ops:
        sources = [owners.get(tensor.op) for tensor in op.inputs if flow.rates[tensor.op] is Rate.MICRO_BATCH]
        if op not in origins:  # an outer op on a variable that a stage writes: it goes with the writer
            writers = [origins.get(user) for handle in flow.variables(op) for user in flow.state.get(handle, ())]
            found = [place.stage for place in (*sources, *writers) if place is not None]
            owners[op] = SegmentKey(max(found + [0]), Kind.F)
        elif origins[op].phase is Phase.FORWARD:
            owners[op] = SegmentKey(origins[op].stage, Kind.F)
        elif op.type in _SHAPE_OPS and None not in sources:  # stash the shape, not the tensor
            owners[op] = SegmentKey(max(source.stage for source in sources if source), Kind.F)
    return owners


def _backward_owner(
    flow: Dataflow, op: tf.Operation, stage: Optional[int], users: List[SegmentKey], split: bool
) -> SegmentKey:
    first = min(users, key=lambda key: key.rank, default=None)
    if first is not None and first.kind is Kind.F:
        return first  # the gradient of a loop gives the forward loop further inputs
    if stage is None:
        stage = flow.trace.last_stage if first is None else first.stage
    if not split:
        return SegmentKey(stage, Kind.BW)
    has_state = any(handle in flow.state for handle in flow.variables(op))
    return SegmentKey(
        stage, Kind.B if has_state or any(user != SegmentKey(stage, Kind.W) for user in users) else Kind.W
    )


def _check_state(flow: Dataflow, owners: Dict[tf.Operation, SegmentKey]) -> None:
    """Stages run ahead of each other, so a variable that changes within a step must stay with one of them."""

    def title(op: tf.Operation) -> str:
        return ("" if owners[op].kind is Kind.F else "the backward pass of ") + flow.trace.titles[owners[op].stage]

    for handle, ops in flow.state.items():
        writer = next(op for op in ops if any(op.inputs[index] is handle for index in flow.effects(op).writes))
        if handle.dtype != tf.resource:
            raise ValueError(
                f"Variable {handle.op.name} is written in {title(writer)}, so it must be a resource variable. "
                "Make it inside the stage, or with use_resource=True."
            )
        for op in ops:
            if owners[op] != owners[writer]:
                raise ValueError(
                    f"Variable {handle.op.name} is written in {title(writer)} and also used in {title(op)}, which is "
                    "at another micro-batch by then. Keep it in one stage and hand its value on as an output."
                )
