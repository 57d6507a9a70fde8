"""The loop that runs one device's share of a step.

Each device has a loop of its own, and meets the others only where it waits for a channel. So there is no barrier
between devices, while within one the slots and iterations are chained, which is what bounds the stash.
"""

from typing import Any, Dict, List, Sequence

from pipestages.engine.copier import Copier
from pipestages.engine.dataflow import Dataflow
from pipestages.engine.gradients import Term
from pipestages.engine.kernels import Kernels
from pipestages.engine.placement import on_any_worker, worker_of
from pipestages.engine.position import Position
from pipestages.engine.recorder import Phase
from pipestages.engine.resources import Resources
from pipestages.engine.segments import Key, Program, Segment
from pipestages.schedule import Kind
from pipestages.tfcompat import tf


class DeviceLoops:
    def __init__(self, flow: Dataflow, program: Program, resources: Resources, kernels: Kernels) -> None:
        self._flow, self._program, self._resources, self._kernels = flow, program, resources, kernels
        self._placement = resources.placement

    def run(self, slots: Sequence[Key], rows: tf.Tensor, copy: int, shared: Copier) -> tf.Tensor:
        """Walk through `rows`. `shared` has what was computed once for this step. The result marks the end."""

        def iteration(row: tf.Tensor, *turns: tf.Tensor) -> List[tf.Tensor]:
            switches = tf.unstack(tf.gather(rows, row), len(slots))
            counted: List[tf.Tensor] = []
            for key, switch, turn in zip(slots, switches, turns):
                with tf.control_dependencies(counted[-1:]):
                    switch = tf.identity(switch) if counted else switch
                counted.append(self._slot(key, switch, turn, copy, shared))
            with tf.control_dependencies(counted[-1:]):
                return [row + 1] + counted

        with tf.device(self._placement.name(slots[0].stage, copy)):
            length, start = tf.shape(rows)[0], tf.constant(0)
            return tf.while_loop(
                lambda row, *_: row < length,
                iteration,
                [start] * (len(slots) + 1),
                parallel_iterations=1,
                back_prop=False,
                name="device",
            )[0]

    def _slot(self, key: Key, switch: tf.Tensor, turn: tf.Tensor, copy: int, shared: Copier) -> tf.Tensor:
        def run_segment() -> tf.Tensor:
            segment = self._program.segments[key]
            with self._kernels.scope(segment) as attributes:
                at = Position.of(self._placement, copy, turn)
                with tf.control_dependencies(self._segment(segment, at, shared.child(at, attributes))):
                    return turn + 1

        return tf.cond(switch, run_segment, lambda: turn, name=str(key))

    def _segment(self, segment: Segment, at: Position, copier: Copier) -> List[Any]:
        """Return the ops that have to end before the device goes on."""
        received = self._receive(segment, at, copier)
        handles = dict.fromkeys(handle for op in segment.ops for handle in self._flow.variables(op))
        state = [self._resources.state[handle] for handle in handles if handle in self._resources.state]
        copier.bind([one.handle for one in state], [one.stand_ins[at.copy].handle for one in state])
        swaps = {one.handle: one.swap_in(at) for one in state}
        effects = self._compute(segment, copier, swaps)
        with tf.control_dependencies(effects):
            swapped = [op for one in state for op in one.swap_out(at)]
        return received + effects + swapped + self._send(segment, at, copier) + self._hand_in(segment, at, copier)

    def _receive(self, segment: Segment, at: Position, copier: Copier) -> List[tf.Operation]:
        resources, key = self._resources, segment.key
        arrivals = [
            (self._program.links[link], ends[at.copy].queue.get())
            for link, ends in resources.links.items()
            if link[1] == key
        ]
        if key == Key(0, Kind.F) and resources.feeds:
            arrivals.append((self._flow.trace.elements, resources.feeds[at.copy].get()))
        exchange = resources.exchanges.get(key._replace(part=key.part - 1))
        if exchange is not None:
            arrivals.append(([op.outputs[0] for op in exchange.ops], exchange.get(at)))
        for tensors, values in arrivals:
            copier.bind(tensors, values)
        return [values[0].op for _, values in arrivals]

    def _compute(
        self, segment: Segment, copier: Copier, swaps: Dict[tf.Tensor, List[tf.Operation]]
    ) -> List[tf.Operation]:
        flow, effects = self._flow, []
        for op in segment.ops:
            if op.outputs and copier.has(op.outputs[0]):
                continue  # it arrived: an infeed element, or the result of an exchange
            state = [handle for handle in flow.variables(op) if handle in swaps]
            after = [swap for handle in state for swap in swaps[handle]]
            if segment.gates.get(op) in copier.copies:
                after.append(copier.copies[segment.gates[op]])
            with tf.device(self._own_device(op)):
                copier.copy(op, after)
            if state or flow.effects(op).must_run:
                effects.append(copier.copies[op])
        return effects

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

    def _send(self, segment: Segment, at: Position, copier: Copier) -> List[tf.Operation]:
        return [
            ends[at.copy].entrance.put(copier.values(self._program.links[link]))
            for link, ends in self._resources.links.items()
            if link[0] == segment.key
        ]

    def _hand_in(self, segment: Segment, at: Position, copier: Copier) -> List[tf.Operation]:
        resources, key = self._resources, segment.key
        weight = copier.value(segment.extras[0]) if segment.extras else None
        done = []
        for share in segment.shares:
            at_once = [term for term in share.terms if term.values.op not in segment.merged]
            terms = [Term(*copier.values(t for t in term if t is not None)) for term in at_once]
            done += [resources.accumulators[share].add(terms, at, weight)] if terms else []
        if segment.merged:
            done.append(resources.mergers[key].add(copier, at, done))
        if resources.weight and weight is not None and key.kind is Kind.F:
            done.append(resources.weight.add([Term(tf.reshape(weight, []))], at))
        done += [resources.outfeeds[enqueue].put(copier.values(enqueue.tensors), at) for enqueue in segment.enqueues]
        if segment.latest:
            done.append(resources.latest[key].put(copier.values(segment.latest), at))
        if segment.joins:
            done += resources.exchanges[key].put(copier.values(op.inputs[0] for op in segment.joins), at)
        return done
