"""The loop that runs one device's share of a step.

Each device has a loop of its own, and meets the others only where it waits for a channel. So there is no barrier
between devices, while within one the slots and iterations are chained, which is what bounds the stash.

With spare cores, several iterations are in flight at once. A segment's turns then keep their order only where it shows:

    turn 0   receive ──> compute ──> send, accumulate, write variables
                v                      v
    turn 1   receive ──> compute ──> send, accumulate, write variables

All that steers a loop is int32, which TensorFlow keeps in the host's memory even for a GPU.
"""

from typing import Any, Dict, List, Sequence, Tuple

from pipestages.engine.analyse.dataflow import Dataflow
from pipestages.engine.buffers.collectors import SumCollector
from pipestages.engine.buffers.micro_batch import MicroBatch
from pipestages.engine.kernels.compiler import Compiler
from pipestages.engine.lower.copier import Copier
from pipestages.engine.lower.resources import Resources
from pipestages.engine.partition.segments import Partition, Segment, SegmentKey
from pipestages.engine.trace.gradients import Term
from pipestages.engine.trace.recorder import Phase
from pipestages.graph.device_names import host_of, on_any_worker, worker_of
from pipestages.graph.effects import called_functions
from pipestages.graph.types import Dependency
from pipestages.schedule import Kind
from pipestages.tfcompat import nest, tf

Waits = List[Dependency]


class DeviceLoops:
    def __init__(self, flow: Dataflow, partition: Partition, resources: Resources, compiler: Compiler) -> None:
        self._flow, self._partition, self._resources, self._compiler = flow, partition, resources, compiler
        self._placement, self._in_flight = resources.placement, resources.in_flight

    def run(self, slots: Sequence[SegmentKey], table: tf.Tensor, copy: int, shared: Copier) -> List[tf.Tensor]:
        """Walk through `table`. `shared` has what was computed once for this step. The results mark the end."""

        def iteration(offset: tf.Tensor, marks: List[Waits]) -> List[Any]:
            following, idle, *turns = tf.unstack(tf.slice(table, tf.stack([offset]), width), len(slots) + 2)
            passed: List[Waits] = []
            for key, turn, own in zip(slots, turns, marks):
                with tf.name_scope(str(key)):
                    # It follows its own last receive, or with one iteration in flight the slot before it.
                    with tf.control_dependencies(own[:1] if own or not passed else passed[-1]):
                        switch = tf.raw_ops.Switch(data=following, pred=turn > idle)
                    passed.append(self._slot(self._partition.segments[key], switch, turn, own[1:], copy, shared))
            return [following, passed] if self._in_flight > 1 else [passed[-1][0], marks]

        device = self._placement.name(slots[0].stage, copy)
        with tf.device(host_of(device)):  # TensorFlow would move constants into the loop, where each costs an op
            length, width = tf.raw_ops.DeepCopy(x=tf.size(table)), tf.raw_ops.DeepCopy(x=[len(slots) + 2])
        with tf.device(device):
            start = tf.constant(0)
            ends = tf.while_loop(
                lambda offset, _: offset < length,
                iteration,
                [start, [[start, start] if self._in_flight > 1 else [] for _ in slots]],
                parallel_iterations=self._in_flight,
                back_prop=False,
                name="device",
            )
        return nest.flatten(ends)

    def _slot(
        self, segment: Segment, switch: Sequence[tf.Tensor], turn: tf.Tensor, earlier: Waits, copy: int, shared: Copier
    ) -> Waits:
        """Run `segment` if `switch` is on. Return the switch's value once it has received, if turns overlap, and ended.

        A `tf.cond` would pass each weight and accumulator through a Switch of its own, in every iteration. Here there
        is one, and every op of the segment waits for it.
        """
        gate = tf.identity(switch[1], "on").op
        with self._compiler.region(segment.ops, gate) as region:
            with tf.control_dependencies([gate]):
                at = MicroBatch.of(self._placement, copy, turn)
                received, done = self._segment(segment, at, shared.child(at, region), earlier)
            marks = []
            for waits in ([received] if earlier else []) + [received + done + earlier]:
                with tf.control_dependencies(waits):
                    marks.append(tf.raw_ops.Merge(inputs=list(switch))[0])
            region.finish([mark.op for mark in marks])
        return marks

    def _segment(self, segment: Segment, at: MicroBatch, copier: Copier, earlier: Waits) -> Tuple[Waits, Waits]:
        """Return the ops that receive, and the others that have to end. `earlier` marks the end of the last turn."""
        received = self._receive(segment, at, copier)
        handles = dict.fromkeys(handle for op in segment.ops for handle in self._flow.variables(op))
        state = [self._resources.state[handle] for handle in handles if handle in self._resources.state]
        copier.bind([one.handle for one in state], [one.working_copies[at.copy].handle for one in state])
        with tf.control_dependencies(earlier):
            swaps = {one.handle: one.swap_in(at) for one in state}
        done = self._compute(segment, copier, swaps, earlier)
        with tf.control_dependencies(done):
            done += [op for one in state for op in one.swap_out(at)]
        done += self._check_indices(segment, at, copier, earlier)
        with tf.control_dependencies(earlier):
            return received, done + self._send(segment, at, copier) + self._hand_in(segment, at, copier)

    def _receive(self, segment: Segment, at: MicroBatch, copier: Copier) -> List[tf.Operation]:
        resources, key = self._resources, segment.key
        arrivals = [
            (self._partition.links[link], ends[at.copy].queue.get())
            for link, ends in resources.links.items()
            if link[1] == key
        ]
        if key == SegmentKey(0, Kind.F) and resources.feeds:
            arrivals.append((self._flow.trace.elements, resources.feeds[at.copy].get()))
        all_reduce = resources.all_reduces.get(key._replace(part=key.part - 1))
        if all_reduce is not None:
            arrivals.append(([op.outputs[0] for op in all_reduce.ops], all_reduce.get(at)))
        for tensors, values in arrivals:
            copier.bind(tensors, values)
        return [values[0].op for _, values in arrivals]

    def _compute(self, segment: Segment, copier: Copier, swaps: Dict[tf.Tensor, Waits], earlier: Waits) -> Waits:
        flow, effects = self._flow, []
        for op in segment.ops:
            if op.outputs and copier.has(op.outputs[0]):
                continue  # it arrived: an infeed element, or the result of an all-reduce
            state = [handle for handle in flow.variables(op) if handle in swaps]
            after = [swap for handle in state for swap in swaps[handle]]
            if segment.gates.get(op) in copier.copies:
                after.append(copier.copies[segment.gates[op]])
            calls = any(called_functions(op.node_def))
            own = flow.effects(op)
            is_ordered = bool(state) or own.must_run or bool(earlier and (own.varies or (own.draws and calls)))
            with tf.device(self._own_device(op)):
                copier.copy(op, after + (earlier if is_ordered else []))
            if is_ordered:
                effects.append(copier.copies[op])
        return effects

    def _check_indices(self, segment: Segment, at: MicroBatch, copier: Copier, earlier: Waits) -> Waits:
        noted = []
        for check in self._resources.checks[segment.key]:
            with copier.region.compiling():
                found = check.examine(copier.values(check.op.inputs))
            with tf.control_dependencies(earlier), copier.region.compiling(not earlier):
                noted.append(check.note(found, at.copy))
        return noted

    def _own_device(self, op: tf.Operation) -> str:
        """The device that the user's code asked for inside the stage, if any."""
        origin = self._flow.trace.origins.get(op)
        if origin is None or origin.phase is not Phase.FORWARD or "_class" in op.node_def.attr:
            return ""
        traced_on = self._flow.trace.devices[origin.stage]
        if op.device == traced_on:
            return ""
        if worker_of(op.device) != worker_of(traced_on):
            return op.device
        return on_any_worker(op.device)  # each copy has such a device on its own worker

    def _send(self, segment: Segment, at: MicroBatch, copier: Copier) -> List[tf.Operation]:
        return [
            ends[at.copy].sender.put(copier.values(self._partition.links[link]))
            for link, ends in self._resources.links.items()
            if link[0] == segment.key
        ]

    def _hand_in(self, segment: Segment, at: MicroBatch, copier: Copier) -> List[tf.Operation]:
        resources, key = self._resources, segment.key
        weight = copier.value(segment.extras[0]) if segment.extras else None
        done = []
        for partial in segment.partials:
            at_once = [term for term in partial.terms if term.values.op not in segment.merged]
            terms = [Term(*copier.values(t for t in term if t is not None)) for term in at_once]
            # A function that accumulated would have to wait for the turn before it.
            is_fused = self._in_flight == 1 and all(term.rows is None for term in terms)
            with copier.region.compiling(is_fused and all(t.values.op in copier.region.compiled for t in at_once)):
                done += [resources.accumulators[partial].add(terms, at, weight)] if terms else []
        if segment.merged:
            done.append(resources.mergers[key].add(copier, at, done))
        if resources.weight and weight is not None and key.kind is Kind.F:
            done.append(resources.weight.add([Term(tf.reshape(weight, []))], at))
        for enqueue in segment.enqueues:
            outfeed, values = resources.outfeeds[enqueue], copier.values(enqueue.tensors)
            with copier.region.compiling(self._in_flight == 1 and isinstance(outfeed, SumCollector)):
                done.append(outfeed.put(values, at))
        if segment.latest:
            done.append(resources.latest[key].put(copier.values(segment.latest), at))
        if segment.joins:
            done += resources.all_reduces[key].put(copier.values(op.inputs[0] for op in segment.joins), at)
        return done
