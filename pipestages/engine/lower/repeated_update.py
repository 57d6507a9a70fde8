"""Lowers the ops of the update's groups once for each copy of the pipeline, on its mirrors or its slices."""

from typing import Callable, Dict, List, Sequence, Tuple

from pipestages.engine.analyse.dataflow import Dataflow
from pipestages.engine.lower.copier import Copier
from pipestages.engine.lower.replication import Replication
from pipestages.engine.lower.weights import SharedReads
from pipestages.engine.partition import slicing
from pipestages.engine.partition.update_groups import Group
from pipestages.engine.trace import marks
from pipestages.graph.branches import Branch
from pipestages.graph.types import Dependency
from pipestages.tfcompat import tf


class RepeatedUpdate:
    """Copies ops of the update, or of one branch in it. What is in no group goes to `copier`, and runs once."""

    def __init__(
        self, flow: Dataflow, replication: Replication, copier: Copier, values: Dict[tf.Tensor, List[tf.Tensor]]
    ) -> None:
        """`values` has each copy's value of the groups' gradients."""
        self._flow, self._replication, self._copier = flow, replication, copier
        self._group_of, self._conditionals = replication.update.group_of, replication.update.conditionals
        self._reads, self._values = SharedReads(flow, copier), {**replication.updated, **values}
        self._copies: Dict[tf.Operation, List[tf.Operation]] = {}
        self._constants: Dict[Tuple[tf.Tensor, str], tf.Tensor] = {}

    def copy(self, op: tf.Operation, after: Sequence[Dependency] = ()) -> None:
        if op in self._group_of:
            return self._repeat(op, self._group_of[op], after)
        repeated = [one for need in self._flow.after[op] for one in self._copies.get(need, ())]
        waits = [*after, tf.group(repeated)] if repeated else after  # a group sends one signal from each device
        if op in self._conditionals:
            return self._branch(op, waits)
        self._reads.copy(op, waits)

    def ends(self, op: tf.Operation) -> List[tf.Operation]:
        """What to wait for to know that `op` has run."""
        return self._copies[op] if op in self._copies else [self._copier.copies[op]]

    def _repeat(self, op: tf.Operation, group: Group, after: Sequence[Dependency]) -> None:
        copier, results = self._copier, []
        is_cut = slicing.sliced_inputs(op) if group.slices else [False] * len(op.inputs)
        # Mirrors have to stay equal to the last bit, and XLA rounds an op according to what it is fused with.
        may_compile = group.slices is not None and op in copier.region.compiled
        for copy, device in enumerate(group.devices):
            inputs = [self._input(tensor, cut, group, copy) for tensor, cut in zip(op.inputs, is_cut)]
            waits = [*after, *(one for need in self._flow.after[op] for one in self._ends_for(need, group, copy))]
            with tf.device(device), tf.control_dependencies(waits), copier.region.compiling(may_compile):
                results.append(self._make(op, inputs, group, copy))
        self._copies[op] = results
        for index, tensor in enumerate(op.outputs):
            values = [made.outputs[index] for made in results]
            if slicing.is_single(tensor):
                copier.bind([tensor], [_combined(op, values, group)])
            else:
                self._values[tensor] = values

    def _ends_for(self, need: tf.Operation, group: Group, copy: int) -> List[tf.Operation]:
        if self._group_of.get(need) is group:
            return [self._copies[need][copy]]
        return self.ends(need) if need in self._copies or need in self._copier.copies else []

    def _make(self, op: tf.Operation, inputs: List[tf.Tensor], group: Group, copy: int) -> tf.Operation:
        meaning, number = marks.mark_of(op)
        if meaning is marks.Meaning.SUM:  # the gradient is the replicas' mean already
            return (inputs[0] * number).op
        slices = group.slices
        shapes = [slices.shape(t.shape, copy) if slices and not slicing.is_single(t) else t.shape for t in op.outputs]
        return self._copier.remake(op, inputs, shapes)

    def _input(self, tensor: tf.Tensor, is_cut: bool, group: Group, copy: int) -> tf.Tensor:
        if tensor in self._values:
            return self._values[tensor][copy]
        value = self._constant(tensor, group.devices[copy]) if _is_constant(tensor) else self._copier.value(tensor)
        if not is_cut or group.slices is None:
            return value
        with tf.device(value.device):
            return group.slices.take(value, copy)

    def _constant(self, tensor: tf.Tensor, device: str) -> tf.Tensor:
        """Each device makes its own, which saves a message, and for a tensor of zeros a large one."""
        if (tensor, device) not in self._constants:
            inputs = [self._constant(one, device) for one in tensor.op.inputs]
            with tf.device(device):
                self._constants[tensor, device] = self._copier.remake(tensor.op, inputs).outputs[0]
        return self._constants[tensor, device]

    def _branch(self, op: tf.Operation, after: Sequence[Dependency]) -> None:
        copier, used = self._copier, [tensor for tensor in op.outputs if tensor.consumers()]

        def lowered(branch: Branch) -> Callable[[], List[tf.Tensor]]:
            def lower() -> List[tf.Tensor]:
                child = copier.child()
                inner = RepeatedUpdate(self._flow, self._replication, child, self._values)
                for one in branch.ops:
                    inner.copy(one)
                effects = [end for one in branch.ops if self._flow.effects(one).must_run for end in inner.ends(one)]
                with tf.control_dependencies([tf.group(effects)]):
                    results = child.values(branch.results[tensor.value_index] for tensor in used)
                    return [tf.constant(True), *map(tf.identity, results)]

            return lower

        # Ops inside a conditional cannot wait for any outside, but all of them wait for the condition.
        waits = [copier.copies[need] for need in self._flow.after[op] if need in copier.copies]
        with tf.control_dependencies([*after, *waits]):
            condition = tf.identity(copier.value(op.inputs[0]))
        done, *results = tf.cond(condition, *map(lowered, self._conditionals[op]), strict=True)
        copier.bind(used, results)
        copier.copies[op] = tf.identity(done).op


def _is_constant(tensor: tf.Tensor) -> bool:
    return tensor.op.type in ("Const", "Fill") and all(map(_is_constant, tensor.op.inputs))


def _combined(op: tf.Operation, values: List[tf.Tensor], group: Group) -> tf.Tensor:
    """The one number for all copies. Taking it from one of them keeps different processors from drifting apart."""
    if group.slices is None:
        return values[group.home]
    with tf.device(group.devices[group.home]):
        if op.type == "Mean":
            values = [value * (width / group.slices.length) for value, width in zip(values, group.slices.widths)]
        return slicing.REDUCTIONS[op.type](tf.stack(values), 0)
