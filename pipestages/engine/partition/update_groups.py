"""Finds the parts of the update that every copy of the pipeline can do for itself, whole or on a slice.

The update's tensors of more than one element fall into *groups*, as a rule one for each weight: its gradient, its
optimizer state, and all that is computed from them. Groups meet only in single numbers, such as a norm or a learning
rate, and those are computed once.

    gradient ──> square ──> sum ┄┄> sqrt ┄┄> factor ┄┄┐        ── in a group, on every copy
        └───────────────────────────────────────> multiply ──> apply        ┄┄ once

A group that copies cannot repeat stays on its variable's device, which gets all gradients and sends out the weight.
"""

from dataclasses import dataclass, field
from typing import Dict, List, Optional, Tuple

from pipestages import tfcompat
from pipestages.engine.analyse.dataflow import Dataflow, Rate
from pipestages.engine.analyse.replicas import Divergence
from pipestages.engine.devices.placement import Placement
from pipestages.engine.devices.variables import counterparts
from pipestages.engine.partition import slicing
from pipestages.engine.partition.slicing import is_single, shape_of
from pipestages.engine.trace.gradients import Gradient
from pipestages.graph.branches import Branch, branches_of
from pipestages.graph.effects import PYTHON_OPS, called_functions
from pipestages.graph.slices import Slices
from pipestages.tfcompat import redirected, tf

LARGE = 1 << 14  # elements; the state of a smaller variable is not worth slicing


@dataclass(eq=False)
class Group:
    """
    Attributes:
        variables: the handles that `ops` take.
        devices: where each copy runs `ops`.
        slices: the part that each copy works on. With None, each works on the whole.
        state: those of `variables` that exist only as slices, since nothing but the optimizer uses them.
    """

    ops: List[tf.Operation] = field(default_factory=list)
    tensors: List[tf.Tensor] = field(default_factory=list)
    gradients: List[Gradient] = field(default_factory=list)
    variables: List[tf.Tensor] = field(default_factory=list)
    devices: Tuple[str, ...] = ()
    slices: Optional[Slices] = None
    state: Dict[tf.Tensor, tf.Variable] = field(default_factory=dict)

    @property
    def weight(self) -> tf.Tensor:
        return self.gradients[0].variable.op.outputs[0]

    @property
    def home(self) -> int:
        """The copy that has the variables themselves."""
        return self.devices.index(self.weight.device)

    @property
    def is_large(self) -> bool:
        return (self.gradients[0].variable.shape.num_elements() or 0) >= LARGE


class UpdateGroups:
    """
    Attributes:
        groups: those that every copy works on.
        conditionals: the branches of each conditional that has ops of these groups inside.
        left: for each large weight that is in none of them, its name and the reason.
    """

    def __init__(self, flow: Dataflow, divergence: Divergence, placement: Placement, sliced: bool) -> None:
        self._flow, self._divergence, self._counterparts = flow, divergence, counterparts(placement)
        self._variables = {variable.op.outputs[0]: variable for variable in tf.global_variables()}
        self.groups: List[Group] = []
        self.conditionals: Dict[tf.Operation, List[Branch]] = {}
        self.left: Dict[str, str] = {}
        self._leaving = {tensor for enqueue in flow.trace.context.enqueues for tensor in enqueue.tensors}
        for group in self._connect(self._open_conditionals()) if self._counterparts else ():
            reason = self._why_not_repeated(group) or (self._slice(group) if sliced else None)
            if reason is None:
                self.groups.append(group)
            elif group.is_large:
                self.left[group.weight.op.name] = reason
        self.group_of = {op: group for group in self.groups for op in group.ops}
        self.conditionals = {
            conditional: branches
            for conditional, branches in self.conditionals.items()
            if any(op in self.group_of for branch in branches for op in branch.ops)
        }

    def _open_conditionals(self) -> List[tf.Operation]:
        """The update's ops, with those inside its conditionals: a dynamic loss scale puts the whole optimizer there."""
        flow, ops = self._flow, []
        for op in flow.at(Rate.UPDATE):
            effects = flow.effects(op)
            if op.type != "If" or effects.draws or effects.unseedable or op in self._divergence.ops:
                ops.append(op)
                continue
            self.conditionals[op] = branches_of(op)
            for branch in self.conditionals[op]:
                flow.adopt(branch.ops)
                ops += branch.ops
                self._leaving.update(inner for inner, outer in zip(branch.results, op.outputs) if outer.consumers())
        return ops

    def _connect(self, ops: List[tf.Operation]) -> List[Group]:
        gradients = self._flow.trace.gradients
        ties = [[one.total, one.variable.op.outputs[0]] for one in gradients if not is_single(one.total)]
        wide = {tensor for tie in ties for tensor in tie}
        members: Dict[tf.Operation, tf.Tensor] = {}
        for op in ops:
            inputs = [t for t in op.inputs if t in wide or (t.op.type == "VarHandleOp" and not is_single(t))]
            if inputs:
                members[op] = inputs[0]
                ties.append(inputs + [tensor for tensor in op.outputs if not is_single(tensor)])
                wide.update(ties[-1])
        groups = _joined(ties)
        for op, tensor in members.items():
            groups[tensor].ops.append(op)
        for gradient in (one for one in gradients if one.total in groups):
            groups[gradient.total].gradients.append(gradient)
        found = [group for group in dict.fromkeys(groups.values()) if group.gradients]
        for group in found:
            group.variables = list(dict.fromkeys(handle for op in group.ops for handle in self._flow.variables(op)))
            group.devices = self._counterparts.get(group.weight.device, ())
        return found

    def _why_not_repeated(self, group: Group) -> Optional[str]:
        flow = self._flow
        if any(gradient.field for gradient in group.gradients):
            return "the gradient stays sparse"
        if any(gradient.total.op in self._divergence.ops for gradient in group.gradients):
            return "each replica's gradient is changed before the mean"
        if not group.devices or any(handle.device != group.weight.device for handle in group.variables):
            return "the variables are not all on one device of a stage"
        if group.weight not in group.variables or not self._leaving.isdisjoint(group.tensors):
            return "the gradient or its result is wanted outside the update"
        if any(handle in flow.state for handle in group.variables):
            return "a stage writes the variable too"
        if not all(map(can_mirror, group.variables)):
            return "only resource variables of floats, with a fixed shape, can be copied"
        for op in group.ops:
            effects = flow.effects(op)
            is_call = any(called_functions(op.node_def)) or tfcompat.function_definition(op.graph, op.type)
            is_seen = effects.acts and op.type != "CheckNumerics"
            is_random = effects.draws or (effects.varies and not effects.writes)
            hands_on = any(tensor.dtype == tf.resource for tensor in op.outputs)
            if is_call or is_seen or is_random or hands_on or op.type in PYTHON_OPS or op in self._divergence.ops:
                return f"the update has the op {op.type}, which must run only once"
        return None

    def _slice(self, group: Group) -> Optional[str]:
        """Choose the group's slices and its state, or say why there are none."""
        shape = shape_of(group.weight)
        ways = slicing.ways_to_slice(shape, len(group.devices))
        if not group.is_large or not ways:
            return "no axis is long enough"
        weights = {gradient.variable.op.outputs[0] for gradient in group.gradients}
        state = [handle for handle in group.variables if handle not in weights]
        if not all(map(self._is_optimizers_own, state)):
            return "the optimizer's state was made, or is used, outside the pipeline's update"
        group.slices = next((way for way in ways if not slicing.obstacle(group.ops, way, shape.rank)), None)
        if group.slices is None:
            in_the_way = slicing.obstacle(group.ops, ways[0], shape.rank)
            return f"the update has the op {in_the_way and in_the_way.type}, which needs the whole tensor"
        group.state = {handle: self._variables[handle] for handle in state}
        return None

    def _is_optimizers_own(self, handle: tf.Tensor) -> bool:
        """Whether no op that can run has the handle, which is to hold nothing from now on."""
        variable = self._variables.get(handle)
        if isinstance(variable, redirected.Redirected):
            return True
        if variable is None or not redirected.can_redirect(variable):
            return False
        is_new = tfcompat.op_id(handle.op) > tfcompat.op_id(self._flow.trace.gradients[0].total.op)
        others = [op for op in handle.consumers() if not op.name.startswith(handle.op.name + "/")]
        return is_new and all(map(self._flow.is_update, others))


def can_mirror(handle: tf.Tensor) -> bool:
    op = handle.op
    is_sized = op.type == "VarHandleOp" and (shape_of(handle).num_elements() or 0) > 1
    return is_sized and op.get_attr("dtype").is_floating


def _joined(ties: List[List[tf.Tensor]]) -> Dict[tf.Tensor, Group]:
    """For each tensor, the group of all that a chain of ties leads to."""
    groups: Dict[tf.Tensor, Group] = {}
    for tie in ties:
        known = [groups[tensor] for tensor in tie if tensor in groups]
        group = max(known, key=lambda one: len(one.tensors), default=Group())
        for tensor in tie:
            if groups.get(tensor) is not group:
                moved = groups[tensor].tensors if tensor in groups else [tensor]
                group.tensors += moved
                groups.update(dict.fromkeys(moved, group))
    return groups
