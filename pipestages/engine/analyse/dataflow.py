"""`Dataflow`: the traced ops that have to run, how often each does, and their order."""

import enum
from typing import Dict, List, Set

from pipestages import tfcompat
from pipestages.engine.trace import marks
from pipestages.engine.trace.recorder import Origin, Phase
from pipestages.engine.trace.tracer import Trace
from pipestages.graph.effects import VARIABLE_OPS, EffectFinder, variable_of
from pipestages.graph.walking import in_order, sources
from pipestages.tfcompat import op_id, tf

_SMALL = 1024  # elements; a larger constant is shared, not repeated in each segment


class Rate(enum.IntEnum):
    """How often an op runs."""

    CONSTANT = 0  # wherever it is needed
    RUN = 1  # once per Session.run, where it stands
    STEP = 2  # once per step, before the first micro-batch: it depends on weights and inputs alone
    MICRO_BATCH = 3
    UPDATE = 4  # once per step, after the last micro-batch


class Dataflow:
    """
    Attributes:
        ops: the live ops, each after those that it needs.
        after: for each op, the ops that must precede it although it uses none of their outputs.
        state: the handle of each variable that a stage writes, with the ops that read or write it there.
        preconditions: outer ops, such as assertions, that a traced op waits for.
    """

    def __init__(self, trace: Trace, finder: EffectFinder) -> None:
        self.trace, self.effects = trace, finder.of
        self.after: Dict[tf.Operation, List[tf.Operation]] = {}
        self.preconditions: Set[tf.Operation] = set()
        self._snapshots = {tensor.op for tensor in trace.inputs}
        self._guards: Dict[tf.Operation, List[tf.Operation]] = {}
        live = in_order(self._roots(), self.needs)
        self.state = self._order_variable_accesses(live)
        self._check_before_writing(in_order(live, self.needs))
        self.ops = in_order(live, self.needs)
        self.rates: Dict[tf.Operation, Rate] = {}
        for op in self.ops:
            self.rates[op] = self._rate(op)

    def at(self, rate: Rate) -> List[tf.Operation]:
        return [op for op in self.ops if self.rates[op] is rate]

    def needs(self, op: tf.Operation) -> List[tf.Operation]:
        if self._stays_outside(op):
            return []
        if op not in self.after:
            self.after[op] = self._ordering_edges(op)
        return [tensor.op for tensor in op.inputs] + self.after[op]

    def adopt(self, ops: List[tf.Operation]) -> None:
        """Let `ops`, which spell out a branch in the update, be copied as its own are. They do not become live."""
        own = set(ops)
        for op in ops:
            self.trace.origins[op], self.rates[op] = Origin(Phase.UPDATE), Rate.UPDATE
            self.after[op] = [source for source in op.control_inputs if source in own]

    def variables(self, op: tf.Operation) -> List[tf.Tensor]:
        """The handles of the variables that `op` reads or writes."""
        effects = self.effects(op)
        return [variable_of(op.inputs[index]) for index in sorted(effects.reads | effects.writes)]

    def is_update(self, op: tf.Operation) -> bool:
        return op in self.trace.origins and self.trace.origins[op].phase is Phase.UPDATE

    def place_of(self, op: tf.Operation) -> str:
        """Where the user made `op`, for messages."""
        origin = self.trace.origins.get(op)
        if origin is None:
            return "the graph outside the pipeline"
        return self.trace.titles[origin.stage] if origin.phase is Phase.FORWARD else f"the {origin.phase.value} pass"

    def _roots(self) -> List[tf.Operation]:
        trace = self.trace
        tensors = [tensor for gradient in trace.gradients for term in gradient.terms for tensor in term]
        tensors += [tensor for enqueue in trace.context.enqueues for tensor in enqueue.tensors]
        tensors += trace.context.skips + [trace.loss_weight]
        roots = [tensor.op for tensor in tensors if tensor is not None] + trace.results
        set_up = self._set_up_ops(set(in_order(roots, self.needs)))
        return roots + [op for op in trace.origins if op not in set_up and self._must_run(op)]

    def _set_up_ops(self, live: Set[tf.Operation]) -> Set[tf.Operation]:
        """Traced ops that are no part of a step: initializers, and what hangs on a placeholder that nobody feeds.

        Keras leaves the latter behind when it builds a model or sets its weights.
        """
        origins = self.trace.origins
        initializers = [variable.initializer for variable in tf.global_variables() + tf.local_variables()]
        initializers += tf.get_collection(tf.GraphKeys.TABLE_INITIALIZERS)
        found = set(
            in_order([op for op in initializers if op in origins], lambda op: sources(op) if op in origins else [])
        )
        given = {t.op for t in self.trace.elements} | {gradient.total.op for gradient in self.trace.gradients}
        unfed = {op for op in origins if op.type == "Placeholder"} - live - given
        for op in sorted(origins, key=op_id) if unfed else ():
            if not unfed.isdisjoint(sources(op)):
                unfed.add(op)
        return found | unfed

    def _must_run(self, op: tf.Operation) -> bool:
        return self.effects(op).must_run and not _makes_handle(op)

    def _stays_outside(self, op: tf.Operation) -> bool:
        """Whether `op` runs once, where it stands, whatever it depends on."""
        if op in self._snapshots or _makes_handle(op):
            return True
        if op in self.trace.origins:
            return False
        effects = self.effects(op)
        is_plain = effects.only_reads and not (effects.reads and self._guards_of(op))
        return not is_plain or op.type == "PlaceholderWithDefault" or tfcompat.in_v1_control_flow(op)

    def _ordering_edges(self, op: tf.Operation) -> List[tf.Operation]:
        """In stages, keep only the control edges that lead to an effect. The rest would tie B to W."""
        guards = self._guards_of(op)
        for guard in guards:
            if guard not in self.trace.origins and self.effects(guard).writes:
                raise ValueError(
                    f"In {self.place_of(op)}: {op.name} waits for {guard.name}, which writes a variable but was made "
                    "outside the pipeline, so it cannot be repeated. Make it inside the stage or the optimizer."
                )
        self.preconditions.update(guard for guard in guards if guard not in self.trace.origins)
        if self.is_update(op):
            return [source for source in op.control_inputs if self.is_update(source)]
        return [guard for guard in guards if guard in self.trace.origins]

    def _guards_of(self, op: tf.Operation) -> List[tf.Operation]:
        return list(dict.fromkeys(guard for source in op.control_inputs for guard in self._effects_behind(source)))

    def _effects_behind(self, op: tf.Operation) -> List[tf.Operation]:
        if op not in self._guards:
            if self._must_run(op) or (op in self.trace.origins and self.effects(op).varies):  # a lookup, for one
                self._guards[op] = [op]
            elif op.type in ("NoOp", "Identity", "ReadVariableOp") and not tfcompat.in_v1_control_flow(op):
                self._guards[op] = list(
                    dict.fromkeys(g for source in sources(op) for g in self._effects_behind(source))
                )
            else:
                self._guards[op] = []
        return self._guards[op]

    def _order_variable_accesses(self, live: List[tf.Operation]) -> Dict[tf.Tensor, List[tf.Operation]]:
        """Make the reads and writes of each variable happen in the order in which the program made them."""
        state: Dict[tf.Tensor, List[tf.Operation]] = {}
        for in_update in (False, True):
            accesses: Dict[tf.Tensor, List[tf.Operation]] = {}
            for op in sorted(live, key=op_id):
                if self.is_update(op) == in_update and not self._stays_outside(op):
                    for handle in dict.fromkeys(self.variables(op)):
                        accesses.setdefault(handle, []).append(op)
            for handle, ops in accesses.items():
                if self._chain(handle, ops) and not in_update:
                    state[handle] = ops
        return state

    def _chain(self, handle: tf.Tensor, ops: List[tf.Operation]) -> bool:
        last_write: List[tf.Operation] = []
        reads: List[tf.Operation] = []
        for op in ops:
            if any(variable_of(op.inputs[index]) is handle for index in self.effects(op).writes):
                self.after[op] += last_write + reads
                last_write, reads = [op], []
            else:
                self.after[op] += last_write
                reads.append(op)
        return bool(last_write)

    def _check_before_writing(self, ops: List[tf.Operation]) -> None:
        """An optimizer's check that fails must find nothing updated yet."""
        late: Set[tf.Operation] = set()
        update = [op for op in ops if self.is_update(op) and not self._stays_outside(op)]
        for op in update:
            if self.effects(op).writes or not late.isdisjoint(self.needs(op)):
                late.add(op)
        checks = [op for op in update if self.effects(op).acts and op not in late]
        if checks:
            with tf.control_dependencies(None), tf.control_dependencies(checks):
                passed = tf.no_op("checks")
            self.trace.origins[passed] = Origin(Phase.UPDATE)
            for op in update:
                self.after[op] += [passed] if self.effects(op).writes else []

    def _rate(self, op: tf.Operation) -> Rate:
        if self._stays_outside(op):
            return Rate.RUN
        effects, traced = self.effects(op), op in self.trace.origins
        rate = max((self.rates[tensor.op] for tensor in op.inputs), default=Rate.CONSTANT)
        if tfcompat.in_v1_control_flow(op):
            raise ValueError(
                f"In {self.place_of(op)}: {op.name} is part of a version 1 conditional or loop, which cannot be "
                "pipelined. Make it with tf.cond or tf.while_loop inside the stage."
            )
        if op.type == "Placeholder":
            is_element = any(op is tensor.op for tensor in self.trace.elements)
            return Rate.MICRO_BATCH if is_element else Rate.UPDATE if self._is_total(op) else Rate.RUN
        if (op.type == "PlaceholderWithDefault" and rate <= Rate.RUN) or (op.type == "Const" and not _is_small(op)):
            return Rate.RUN
        if self.is_update(op):
            return Rate.UPDATE
        has_state = any(handle in self.state for handle in self.variables(op))
        if not effects.only_reads or has_state or marks.mark_of(op).meaning in marks.NUMBERS:
            return Rate.MICRO_BATCH
        if rate >= Rate.STEP or effects.reads:
            return max(rate, Rate.STEP)
        return Rate.RUN if not traced else Rate.CONSTANT if rate is Rate.CONSTANT and _is_small(op) else Rate.STEP

    def _is_total(self, op: tf.Operation) -> bool:
        return any(op is gradient.total.op for gradient in self.trace.gradients)


def _makes_handle(op: tf.Operation) -> bool:
    return op.type in VARIABLE_OPS or (not len(op.inputs) and any(t.dtype == tf.resource for t in op.outputs))


def _is_small(op: tf.Operation) -> bool:
    return all(t.shape.is_fully_defined() and t.shape.num_elements() <= _SMALL for t in op.outputs)


def joins_replicas(flow: Dataflow, op: tf.Operation) -> bool:
    return marks.is_cross_replica(op) and flow.rates[op] is Rate.MICRO_BATCH
