"""Trades memory for time: a backward segment redoes forward ops instead of having their outputs stashed."""

from typing import Dict, List, Optional

from pipestages.engine import marks
from pipestages.engine.dataflow import Dataflow, in_order
from pipestages.engine.homes import GradientStages, joins_replicas
from pipestages.engine.segments import Key, Segment
from pipestages.options import RecomputationMode
from pipestages.schedule import Kind, PipelineSchedule
from pipestages.spec import PipelineSpec
from pipestages.tfcompat import tf


class Recomputer:
    def __init__(self, flow: Dataflow, spec: PipelineSpec) -> None:
        mode = spec.recomputation.mode
        self._flow = flow
        self._keeps_checkpoints = mode is RecomputationMode.RecomputeAndBackpropagateInterleaved or (
            mode is RecomputationMode.Auto and spec.schedule is PipelineSchedule.Sequential
        )
        self._stages = [on for on, stage in zip(spec.recomputation.stages, spec.stages) for _ in stage.functions]
        # The last stage's backward pass follows its forward pass at once, so redoing all of it would save nothing.
        follows_at_once = isinstance(spec.schedule, PipelineSchedule) and spec.schedule is not PipelineSchedule.GPipe
        if follows_at_once and not self._keeps_checkpoints:
            self._stages[-1] = False
        self._redone: Dict[int, Dict[tf.Operation, Key]] = {stage: {} for stage in range(len(self._stages))}

    def homes_for(self, key: Key, homes: Dict[tf.Operation, Key]) -> Dict[tf.Operation, Key]:
        """Where segment `key` gets each op's outputs from."""
        return homes if key.kind is Kind.F else {**homes, **self._redone[key.stage]}

    def extend(self, segment: Segment, homes: Dict[tf.Operation, Key], stages: GradientStages) -> None:
        """Put each forward op that `segment` needs just before its first use, behind the latest gradient op."""
        if segment.key.kind is Kind.F or not self._stages[segment.key.stage]:
            return
        redone = self._redone[segment.key.stage]

        def missing(op: tf.Operation) -> List[tf.Operation]:
            return [t.op for t in op.inputs if t.op not in redone and self._can_redo(t.op, homes, segment.key.stage)]

        ops: List[tf.Operation] = []
        gate: Optional[tf.Operation] = None
        for op in segment.ops:
            for forward in [] if joins_replicas(self._flow, op) else in_order(missing(op), missing):
                if gate is not None and not any(tensor.op in segment.gates for tensor in forward.inputs):
                    segment.gates[forward] = gate
                redone[forward] = segment.key
                ops.append(forward)
            ops.append(op)
            gate = op if stages.get(op) is not None else gate
        segment.ops = ops

    def _can_redo(self, op: tf.Operation, homes: Dict[tf.Operation, Key], stage: int) -> bool:
        """Random ops are seeded, so they repeat their draw. Whatever has an effect, or saw one, runs only once."""
        flow, meaning = self._flow, marks.mark_of(op).meaning
        if op not in homes or homes[op][:2] != (stage, Kind.F) or op.type == "Placeholder":
            return False
        if meaning is marks.Meaning.CHECKPOINT:
            return not self._keeps_checkpoints
        if meaning is marks.Meaning.ARRIVAL and homes.get(op.inputs[0].op, homes[op]).stage != stage:
            return False
        effects = flow.effects(op)
        has_state = any(handle in flow.state for handle in flow.variables(op))
        return not (effects.must_run or effects.varies or has_state or meaning in marks.ACROSS_REPLICAS)
