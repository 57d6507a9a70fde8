"""Trades memory for time: a backward segment redoes forward ops instead of having their outputs stashed."""

from typing import Dict, List, Optional, Set

from pipestages.core.options import RecomputationMode
from pipestages.core.spec import PipelineSpec
from pipestages.engine.analyse.dataflow import Dataflow, joins_replicas
from pipestages.engine.kernels.operations import ELEMENTWISE, VIEWS
from pipestages.engine.partition.min_cut import worth_redoing
from pipestages.engine.partition.ownership import GradientStages
from pipestages.engine.partition.segments import Segment, SegmentKey
from pipestages.engine.trace import marks
from pipestages.graph.walking import in_order
from pipestages.schedule import Kind, PipelineSchedule
from pipestages.tfcompat import tf


class Recomputer:
    """Redoes whole stages where the user asks for it, and elsewhere what is cheap among the `compiled` ops."""

    def __init__(self, flow: Dataflow, spec: PipelineSpec, compiled: Set[tf.Operation]) -> None:
        mode = spec.recomputation.mode
        self._flow, self._compiled = flow, compiled
        self._keeps_checkpoints = mode is RecomputationMode.RecomputeAndBackpropagateInterleaved or (
            mode is RecomputationMode.Auto and spec.schedule is PipelineSchedule.Sequential
        )
        self._stages = [on for on, stage in zip(spec.recomputation.stages, spec.stages) for _ in stage.functions]
        # The last stage's backward pass follows its forward pass at once, so redoing all of it would save nothing.
        follows_at_once = isinstance(spec.schedule, PipelineSchedule) and spec.schedule.backward_follows_forward
        if follows_at_once and not self._keeps_checkpoints:
            self._stages[-1] = False
        self._redone: Dict[int, Dict[tf.Operation, SegmentKey]] = {stage: {} for stage in range(len(self._stages))}

    def owners_for(self, key: SegmentKey, owners: Dict[tf.Operation, SegmentKey]) -> Dict[tf.Operation, SegmentKey]:
        """Where segment `key` gets each op's outputs from."""
        return owners if key.kind is Kind.F else {**owners, **self._redone[key.stage]}

    def extend(self, segment: Segment, owners: Dict[tf.Operation, SegmentKey], stages: GradientStages) -> None:
        """Put each forward op that `segment` needs just before its first use, behind the latest gradient op."""
        stage = segment.key.stage
        if segment.key.kind is Kind.F or not (self._stages[stage] or self._compiled):
            return
        redone = self._redone[stage]
        chosen = None if self._stages[stage] else self._cheap_to_redo(segment, owners)

        def missing(op: tf.Operation) -> List[tf.Operation]:
            absent = [tensor.op for tensor in op.inputs if tensor.op not in redone]
            return [one for one in absent if (self._can_redo(one, owners, stage) if chosen is None else one in chosen)]

        ops: List[tf.Operation] = []
        gate: Optional[tf.Operation] = None
        for op in segment.ops:
            for forward in [] if joins_replicas(self._flow, op) else in_order(missing(op), missing):
                is_behind_one = any(tensor.op in segment.gates for tensor in forward.inputs)
                if gate is not None and chosen is None and not is_behind_one:
                    segment.gates[forward] = gate
                redone[forward] = segment.key
                ops.append(forward)
            ops.append(op)
            gate = op if stages.get(op) is not None else gate
        segment.ops = ops

    def _cheap_to_redo(self, segment: Segment, owners: Dict[tf.Operation, SegmentKey]) -> Set[tf.Operation]:
        stage, redone = segment.key.stage, self._redone[segment.key.stage]
        # What an op outside the compiled functions takes would have to be written out all the same.
        whole = {tensor.op for op in segment.ops if op not in self._compiled for tensor in op.inputs}

        def is_stashed(tensor: tf.Tensor) -> bool:
            return tensor.op in owners and owners[tensor.op].kind is Kind.F and tensor.op not in redone

        def is_cheap(op: tf.Operation) -> bool:
            fuses = op in self._compiled and (op.type in VIEWS or (op.type in ELEMENTWISE and op not in whole))
            is_sized = all(tensor.shape.is_fully_defined() for tensor in (*op.inputs, *op.outputs))
            return fuses and is_sized and op not in redone and self._can_redo(op, owners, stage)

        return worth_redoing((tensor for op in segment.ops for tensor in op.inputs), is_cheap, is_stashed)

    def _can_redo(self, op: tf.Operation, owners: Dict[tf.Operation, SegmentKey], stage: int) -> bool:
        """Random ops are seeded, so they repeat their draw. Whatever has an effect, or saw one, runs only once."""
        flow, meaning = self._flow, marks.mark_of(op).meaning
        if op not in owners or owners[op][:2] != (stage, Kind.F) or op.type == "Placeholder":
            return False
        if meaning is marks.Meaning.CHECKPOINT:
            return not self._keeps_checkpoints
        if meaning is marks.Meaning.ARRIVAL and owners.get(op.inputs[0].op, owners[op]).stage != stage:
            return False
        effects = flow.effects(op)
        has_state = any(handle in flow.state for handle in flow.variables(op))
        return not (effects.must_run or effects.varies or has_state or meaning in marks.ACROSS_REPLICAS)
