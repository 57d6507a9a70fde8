"""Lowers the program to loops.

    lock, and clear what a failed run left
    for each step:
        read the weights, and compute what depends on them alone; reset the accumulators
        side by side: loops that deal out the infeed, one for each device of each copy, and the couriers between them
        update, and commit

These are version 1 loops and conditionals, which both TensorFlow 1.15 and 2 run in the same executor as the stages'
ops, with no function call and no added ordering between them.
"""

from dataclasses import dataclass
from typing import Any, Dict, List, Optional, Sequence

from pipestages.engine.accumulators import Reduction
from pipestages.engine.copier import Copier
from pipestages.engine.dataflow import Dataflow
from pipestages.engine.device_loop import DeviceLoops
from pipestages.engine.feeds import Reader
from pipestages.engine.kernels import Kernels
from pipestages.engine.loops import after, repeat
from pipestages.engine.merging import set_products_aside
from pipestages.engine.placement import Placement, host
from pipestages.engine.randomness import Seeder, StepCounter
from pipestages.engine.replicas import Divergence
from pipestages.engine.resources import Resources
from pipestages.engine.segments import Program
from pipestages.engine.storage import Lock
from pipestages.engine.tables import Tables
from pipestages.engine.update import Update
from pipestages.engine.weights import Weights
from pipestages.options import ReductionMethod
from pipestages.schedule import Schedule
from pipestages.spec import PipelineSpec
from pipestages.tfcompat import tf


@dataclass(frozen=True)
class Counts:
    """Each is an int or an int32 scalar: micro-batches for each replica in a step, and steps in a run."""

    micro_batches: Any
    steps: Any


class Lowering:
    def __init__(
        self, spec: PipelineSpec, flow: Dataflow, program: Program, placement: Placement, counts: Counts, seeder: Seeder
    ) -> None:
        self._spec, self._flow, self._program, self._placement = spec, flow, program, placement
        self._counts, self._seeder = counts, seeder
        self._divergence = Divergence(flow)
        self._tables = Tables(spec.schedule, program, placement)
        method = spec.training.reduction_method if spec.training else ReductionMethod.SUM
        merged = spec.training.merged if spec.training else 1
        reduction = Reduction(method, counts.micro_batches, placement, self._divergence.pooled, merged)
        if merged > 1:
            set_products_aside(flow, program, reduction)
        prefetch = spec.infeed.native.prefetch_depth if spec.infeed else 0
        self._resources = Resources(flow, program, reduction, self._slack(), prefetch)
        self._loops = DeviceLoops(flow, program, self._resources, Kernels(flow, spec))
        self.step_counter, self.lock = StepCounter(host()), Lock(host())
        self._readers = spec.infeed.native.readers(placement.of_stage(0)) if self._resources.feeds else []

    def _slack(self) -> Optional[int]:
        """In the built-in schedules a stage is at most one micro-batch per stage ahead of a later one."""
        if self._tables.trains or isinstance(self._spec.schedule, Schedule):
            return None
        return (len(self._placement.stage_devices) + 1) * self._tables.turns

    def run(self) -> tf.Operation:
        rows = self._tables.rows(self._counts.micro_batches)
        # Snapshots come before any update. Runs from two threads would share the channels, so they take turns.
        with after([*self._flow.trace.inputs, *self._flow.preconditions]):
            return tf.group(self.lock.holding(lambda: [self._steps(rows)]))

    def _steps(self, rows: Dict[int, tf.Tensor]) -> tf.Tensor:
        with after(self._resources.begin_run()):
            first = tf.identity(self.step_counter.read())
        end = first + tf.cast(self._counts.steps, tf.int64)
        return tf.while_loop(
            lambda step: step < end,
            lambda step: self._step(step, rows),
            [first],
            parallel_iterations=1,
            back_prop=False,
            name="step",
        )

    def _step(self, step: tf.Tensor, rows: Dict[int, tf.Tensor]) -> tf.Tensor:
        flow, resources, shared = self._flow, self._resources, Copier(self._flow, self._seeder, step)
        turns = self._counts.micro_batches * self._placement.fold
        with after([step]):  # or the reads would not wait for the last step's update
            weights = Weights(flow, self._placement, shared)
            loops = [
                (slots, rows[device], copy, weights.for_loop([self._program.segments[key] for key in slots], copy))
                for copy in range(self._placement.copies)
                for device, slots in self._tables.slots.items()
            ]
            ends = weights.reads + resources.couriers.carry(turns)
            for number, reader in enumerate(self._readers):
                ends.append(_deal(reader, resources.feeds[number :: len(self._readers)], turns))
            with after(resources.begin_step() + weights.mirrored):
                ends += [self._loops.run(*loop) for loop in loops]
        with after(ends), tf.name_scope("update"):
            done = Update(flow, self._program, resources, self._divergence, shared).run()
            with after(done):
                counted = self.step_counter.write(step + 1)
        with tf.control_dependencies([counted]):
            return step + 1


def _deal(reader: Reader, feeds: Sequence[Any], turns: Any) -> tf.Tensor:
    """Deal one step's elements to `feeds` in turn. The end of the data fails here, and cancels the step."""

    def deal(turn: tf.Tensor) -> List[tf.Tensor]:
        dealt: Any = turn
        for feed in feeds:
            with tf.control_dependencies([dealt]):
                dealt = feed.put(reader.next_element())
        with tf.control_dependencies([dealt]):
            return [turn + 1]

    with tf.device(reader.device):
        return repeat(turns, deal, [], "feed")[0]
