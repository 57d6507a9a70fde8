"""Keeps the writes to a variable in the order of the micro-batches, where the stages cannot.

That is so on replicas, which run at once, and for a variable that several stages use. Its ops are then taken out of
the stages, and run in a loop of their own, once for each micro-batch:

    early   ahead of the pipeline, if no data goes into the variable: a seed. The stages get each micro-batch's value.
    late    after the pipeline, if nothing else needs the variable: a metric, or batch norm's averages.

So no rule for merging is needed, whatever the dtype and the arithmetic. A variable that is neither is refused.
"""

from typing import Callable, Collection, Dict, Iterable, List, NoReturn, Sequence, Set

from pipestages import engine, tfcompat
from pipestages.errors import UserError
from pipestages.graph.effects import EffectFinder, variable_of
from pipestages.graph.patterns import Pattern
from pipestages.graph.types import Integer
from pipestages.graph.walking import ancestors
from pipestages.tfcompat import tf

Ops = Set[tf.Operation]


class OrderedState:
    """
    Args:
        results: the tensors that the step is for.
        varying: the ops that depend on the micro-batch.
        trained: the handles of the variables that get gradients.

    Attributes:
        wanted: the tensors of each micro-batch that `finish` has to be given.
    """

    def __init__(
        self, trace: engine.Trace, results: Sequence[tf.Tensor], varying: Ops, trained: Collection[tf.Tensor]
    ) -> None:
        self._trace, self._effects = trace, EffectFinder(trace.context.graph).of
        needed = set(self._behind(tensor.op for tensor in results))
        self._live = needed | set(self._behind(op for op in trace.origins if self._effects(op).must_run))
        self._accesses = self._accesses_to_written_variables()
        self._early: Ops = set()
        late: Ops = set()
        for handle, ops in self._accesses.items():
            if trace.context.replicas == 1 and len({trace.origins[op].stage for op in ops}) == 1:
                continue
            downstream = self._closure(ops, self._users)
            if downstream.isdisjoint(needed):
                late |= downstream
                continue
            upstream = self._closure(ops, self._sources)
            if handle in trained or any(op in varying or self._effects(op).draws for op in upstream):
                self._refuse(handle, "depends on the data, and the model's result depends on it")
            self._early |= upstream
        self._late = late

    def take_out(self, count: Integer) -> None:
        """Remove the ops from the stages, and make the early loop."""
        accesses = [op for ops in self._accesses.values() for op in ops if op in self._early]
        moved = self._closure(accesses, lambda op: [user for user in self._users(op) if user in self._early])
        handed = [t for op in sorted(moved, key=tfcompat.op_id) for t in op.outputs if set(t.consumers()) - moved]
        if moved:
            for tensor, stack in zip(handed, Pattern(self._early).repeated(count, lambda _: {}, handed)[1:]):
                self._hand_over(tensor, stack, [user for user in tensor.consumers() if user not in moved])
        constants = {t.op for op in self._late for t in op.inputs if t.op.type == "Const"}
        self._pattern = Pattern(self._late | constants)
        self.wanted = [tensor for tensor in self._pattern.arguments if tensor.op in self._trace.origins]
        self._forget(moved | self._late)

    def finish(self, count: Integer, value_at: Callable[[tf.Tensor], Sequence[tf.Tensor]]) -> List[tf.Tensor]:
        """Make the late loop, from a function that gives `wanted` for a position. Returns what marks its end."""
        if not self._late:
            return []
        return self._pattern.repeated(count, lambda turn: dict(zip(self.wanted, value_at(turn))))

    def _hand_over(self, tensor: tf.Tensor, stack: tf.Tensor, users: Sequence[tf.Operation]) -> None:
        for user in (user for user in users if user in self._trace.origins):
            with self._trace.in_stage(self._trace.origins[user].stage):
                value = tf.gather(stack, engine.position_in_step())
            tfcompat.redirect(tensor, value, [user])

    def _forget(self, ops: Ops) -> None:
        origins = self._trace.origins
        gone = self._closure(ops, lambda op: [user for t in op.outputs for user in t.consumers() if user in origins])
        for op in ops:
            del origins[op]
        for op in origins:
            if not gone.isdisjoint(op.control_inputs):
                tfcompat.set_control_inputs(op, [source for source in op.control_inputs if source not in gone])

    def _accesses_to_written_variables(self) -> Dict[tf.Tensor, List[tf.Operation]]:
        accesses: Dict[tf.Tensor, List[tf.Operation]] = {}
        written: Set[tf.Tensor] = set()
        for op in sorted(self._live, key=tfcompat.op_id):
            written.update(variable_of(op.inputs[index]) for index in self._effects(op).writes)
            for handle in self._handles(op):
                accesses.setdefault(handle, []).append(op)
        return {handle: ops for handle, ops in accesses.items() if handle in written}

    def _handles(self, op: tf.Operation) -> List[tf.Tensor]:
        return [variable_of(op.inputs[index]) for index in self._effects(op).reads | self._effects(op).writes]

    def _behind(self, ops: Iterable[tf.Operation]) -> List[tf.Operation]:
        return ancestors(ops, lambda op: op in self._trace.origins)

    def _users(self, op: tf.Operation) -> List[tf.Operation]:
        return [user for tensor in op.outputs for user in tensor.consumers() if user in self._live]

    def _sources(self, op: tf.Operation) -> List[tf.Operation]:
        return [tensor.op for tensor in op.inputs if tensor.op in self._live]

    def _closure(self, ops: Iterable[tf.Operation], next_to: Callable[[tf.Operation], List[tf.Operation]]) -> Ops:
        """All that is reached along edges, and from one access to a written variable to its others."""
        found, pending = set(), list(ops)
        while pending:
            op = pending.pop()
            if op not in found:
                found.add(op)
                pending += next_to(op) + [one for h in self._handles(op) for one in self._accesses.get(h, ())]
        return found

    def _refuse(self, handle: tf.Tensor, why: str) -> NoReturn:
        shared = self._trace.context.replicas > 1
        advice = "Use one replica, and a loss that is a sum or a mean" if shared else "Keep its uses in one stage"
        raise UserError(
            f"The variable {handle.op.name} {why}, so each micro-batch needs what the one before has left in it. "
            f"{'Replicas' if shared else 'Stages'} work on several micro-batches at once. {advice}."
        )
