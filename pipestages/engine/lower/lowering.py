"""Lowers the partitioned pipeline to loops.

    lock, clear what a failed run left, and bring the copies' mirrors up to date
    for each step:
        read the weights, and compute what depends on them alone; reset the accumulators
        side by side: loops that deal out the infeed, one for each device of each copy, and the transfers between them
        sum each stage's gradients over the copies, once its loops have ended
        update, and commit

These are version 1 loops and conditionals, which both TensorFlow 1.15 and 2 run in the same executor as the stages'
ops, with no function call and no added ordering between them.
"""

from dataclasses import dataclass
from typing import Callable, Dict, List, Optional, Sequence, Tuple

from pipestages.cluster import host_device
from pipestages.core.kernels import Kernels
from pipestages.core.options import ReductionMethod
from pipestages.core.spec import PipelineSpec
from pipestages.engine.analyse.dataflow import Dataflow
from pipestages.engine.analyse.replicas import Divergence
from pipestages.engine.buffers.accumulators import Reduction
from pipestages.engine.buffers.feeds import Reader
from pipestages.engine.buffers.mirrors import Mirrors
from pipestages.engine.devices.placement import Placement
from pipestages.engine.kernels.compiler import Compiler
from pipestages.engine.lower.copier import Copier
from pipestages.engine.lower.device_loop import DeviceLoops
from pipestages.engine.lower.exchange import Exchange, StageEnds
from pipestages.engine.lower.randomness import Seeder, StepCounter
from pipestages.engine.lower.replication import Replication
from pipestages.engine.lower.resources import Depths, Resources
from pipestages.engine.lower.tables import Tables
from pipestages.engine.lower.update import Update
from pipestages.engine.lower.weights import Weights
from pipestages.engine.partition.merging import set_products_aside
from pipestages.engine.partition.partitioner import make_partition
from pipestages.engine.partition.recomputation import Recomputer
from pipestages.graph.effects import PYTHON_OPS, nodes_within
from pipestages.graph.loops import after, after_nearby, repeat
from pipestages.graph.storage import Fifo, Lock
from pipestages.graph.types import Dependency, Integer
from pipestages.schedule import Kind, Schedule
from pipestages.tfcompat import tf


@dataclass(frozen=True)
class Counts:
    """Each is an int or an int32 scalar: micro-batches for each replica in a step, and steps in a run."""

    micro_batches: Integer
    steps: Integer


@dataclass(frozen=True)
class Analysis:
    """All that is known of a pipeline before its kernels are chosen."""

    spec: PipelineSpec
    flow: Dataflow
    placement: Placement
    seeder: Seeder
    kinds: Tuple[Kind, ...]


@dataclass(frozen=True)
class _Start:
    """What a run gives each step: each device's table, the infeed's readers, and the ops that empty the queues."""

    rows: Dict[int, tf.Tensor]
    readers: Sequence[Reader]
    cleared: Sequence[Dependency]


class Lowering:
    """One pipeline's ops in the default graph, for one choice of kernels."""

    def __init__(self, analysis: Analysis, counts: Counts, kernels: Kernels) -> None:
        spec, flow, placement = analysis.spec, analysis.flow, analysis.placement
        self._spec, self._flow, self._placement, self._seeder = spec, flow, placement, analysis.seeder
        self._counts, self._compiler = counts, Compiler(flow, spec, kernels)
        self.partition = make_partition(flow, analysis.kinds, Recomputer(flow, spec, self._compiler.compiled))
        self._divergence = Divergence(flow)
        self._tables = Tables(spec.schedule, self.partition, placement)
        method = spec.training.reduction_method if spec.training else ReductionMethod.SUM
        merged = spec.training.merged if spec.training else 1
        reduction = Reduction(method, counts.micro_batches, placement, self._divergence.pooled, merged)
        if merged > 1:
            set_products_aside(flow, self.partition, reduction.local_ranks > 1)
        depths = Depths(spec.infeed.native.prefetch_depth if spec.infeed else 0, self._slack())
        self._resources = Resources(flow, self.partition, reduction, self._compiler, depths)
        self._loops = DeviceLoops(flow, self.partition, self._resources, self._compiler)
        self.step_counter, self.lock = StepCounter(host_device()), Lock(host_device())

    def _slack(self) -> Optional[int]:
        """In the built-in schedules a stage is at most one micro-batch per stage ahead of a later one."""
        if self._tables.trains or isinstance(self._spec.schedule, Schedule):
            return None
        return (len(self._placement.stage_devices) + 1) * self._tables.turns

    def run(self) -> tf.Operation:
        """The op that makes all the steps of a run."""
        readers = self._spec.infeed.native.readers(self._placement.of_stage(0)) if self._resources.feeds else []
        rows = self._rows()
        replication = Replication(self._flow, self._divergence, self._placement, self._spec.divides_optimizer_state)
        # Snapshots come before any update. Runs from two threads would share the channels, so they take turns.
        with after([*self._flow.trace.inputs, *self._flow.preconditions]):
            return tf.group(self.lock.holding(lambda: [self._steps(rows, readers, replication)]))

    def without_update(self, make_copier: Callable[..., Copier], readers: Sequence[Reader]) -> tf.Operation:
        """The op that runs one step's micro-batches, and leaves every variable as it was."""
        start = _Start(self._rows(), readers, self._resources.begin_run())
        with self._compiler.region() as region:
            shared = make_copier(self._flow, self._seeder, tf.constant(0, tf.int64), region)
            end = tf.group(self._micro_batches(shared, start, None)[0])
            region.finish([end])
        return end

    def _rows(self) -> Dict[int, tf.Tensor]:
        with tf.device(host_device()):
            return self._tables.rows(self._counts.micro_batches)

    def _steps(self, rows: Dict[int, tf.Tensor], readers: Sequence[Reader], replication: Replication) -> tf.Tensor:
        cleared = self._resources.begin_run()
        is_single = isinstance(self._counts.steps, int) and self._counts.steps == 1
        # A single step leaves it to each worker to wait for its own queues. Many share one wait for them all.
        start = _Start(rows, readers, cleared if is_single else [])
        with after(replication.begin_run() + ([] if is_single else [*cleared])):
            first = tf.identity(self.step_counter.read())
        if is_single:
            return self._step(first, start, replication)  # a loop would take an op to let each variable in
        end = first + tf.cast(self._counts.steps, tf.int64)
        return tf.while_loop(
            lambda step: step < end,
            lambda step: self._step(step, start, replication),
            [first],
            parallel_iterations=1,
            back_prop=False,
            name="step",
        )

    def _step(self, step: tf.Tensor, start: _Start, replication: Replication) -> tf.Tensor:
        with self._compiler.region() as region:
            shared = Copier(self._flow, self._seeder, step, region)
            with after([step]):  # or the reads would not wait for the last step's update
                ends, stage_ends = self._micro_batches(shared, start, replication.mirrors)
            exchange = Exchange(replication, self._resources)
            with tf.name_scope("exchange"):
                ends += exchange.reduce(stage_ends, self._stages_that_may_fail())
            with after(ends):
                ends += self._resources.verdicts()
            with after(ends), tf.name_scope("update"):
                done = Update(self._flow, self.partition, self._resources, self._divergence, shared).run(exchange)
                with after(done):
                    counted = self.step_counter.write(step + 1)
            region.finish([counted])
        with tf.control_dependencies([counted]):
            return step + 1

    def _micro_batches(
        self, shared: Copier, start: _Start, mirrors: Optional[Mirrors]
    ) -> Tuple[List[Dependency], StageEnds]:
        """What marks the end of all, and of each stage."""
        resources, turns = self._resources, self._counts.micro_batches * self._placement.fold
        weights = Weights(self._flow, self._placement, shared, mirrors)
        loops = [
            (slots, start.rows[device], copy, weights.for_loop([self.partition.segments[key] for key in slots], copy))
            for copy in range(self._placement.copies)
            for device, slots in self._tables.slots.items()
        ]
        ends = [*start.cleared, *weights.reads, *resources.transfers.run(turns, start.cleared)]
        for number, reader in enumerate(start.readers):
            ends.append(_deal(reader, resources.feeds[number :: len(start.readers)], turns, start.cleared))
        prepared = [*start.cleared, *resources.begin_step(shared), *weights.fetched]
        stage_ends: Dict[int, List[tf.Operation]] = {}
        for slots, table, copy, copier in loops:
            with after_nearby(prepared, self._placement.name(slots[0].stage, copy)):
                own = self._loops.run(slots, table, copy, copier)
            ends += own
            end = tf.group(own)
            for stage in {key.stage for key in slots}:
                stage_ends.setdefault(stage, []).append(end)
        return ends, stage_ends

    def _stages_that_may_fail(self) -> List[int]:
        """Those with checks or Python, which can raise an error even after their results have been used."""

        def may_fail(op: tf.Operation) -> bool:
            return self._flow.effects(op).acts or any(
                one.op in PYTHON_OPS for one in nodes_within(op.graph, op.node_def)
            )

        segments = self.partition.segments if self._placement.copies > 1 else {}
        return sorted({key.stage for key, segment in segments.items() if any(map(may_fail, segment.ops))})


def _deal(reader: Reader, feeds: Sequence[Fifo], turns: Integer, cleared: Sequence[Dependency]) -> tf.Tensor:
    """Deal one step's elements to `feeds` in turn. The end of the data fails here, and cancels the step."""

    def deal(turn: tf.Tensor) -> List[tf.Tensor]:
        dealt: Dependency = turn
        for feed in feeds:
            with tf.control_dependencies([dealt]):
                dealt = feed.put(reader.next_element())
        with tf.control_dependencies([dealt]):
            return [turn + 1]

    with tf.device(reader.device), after_nearby(cleared, *(feed.device for feed in feeds)):
        return repeat(turns, deal, [], "feed")[0]
