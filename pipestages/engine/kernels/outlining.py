"""Replaces ops of the lowered graph with calls of functions that XLA must compile.

An op that stays outside divides those before it from those after it. Each op gets a level, which rises wherever a path
leaves a function, and the ops of one level and one device become one function:

    receive ──> matmul ──> tanh ──> py_func ──> matmul ──> send
                └─ level 0 ──┘                  level 1

The replaced ops stay in the graph, but nothing needs them any more, so they never run.
"""

from collections import defaultdict
from typing import Callable, Dict, Iterable, List, Optional, Set, Tuple

from pipestages import tfcompat
from pipestages.engine.kernels.functions import compiled_call
from pipestages.engine.kernels.operations import VIEWS
from pipestages.graph.walking import in_order, sources
from pipestages.tfcompat import op_id, tf

Ops = List[tf.Operation]


class Outliner:
    """Outlines part of what `ends` need.

    Args:
        first: ops with a lower number are left alone.
        candidates: the ops that may be compiled, each with its device.
        shares_views: a reshape runs outside for its users there. That saves a copy, and costs an op.
    """

    def __init__(self, ends: Ops, first: int, candidates: Dict[tf.Operation, str], shares_views: bool = False) -> None:
        self._ops = in_order(ends, lambda op: [source for source in sources(op) if op_id(source) >= first])
        self._users: Dict[tf.Operation, Ops] = defaultdict(list)
        for op in self._ops:
            for tensor in op.inputs:
                self._users[tensor.op].append(op)
        # Each function gets its own copy of these, and the original serves the ops outside.
        self._repeated: Set[tf.Operation] = set()
        constants: Set[tf.Operation] = set()
        for op in (op for op in self._ops if op in candidates and op.outputs):
            if all(tensor.op in constants for tensor in op.inputs):
                constants.add(op)
            if op in constants or (shares_views and op.type in VIEWS):
                self._repeated.add(op)
        self._devices = {op: candidates[op] for op in self._ops if op in candidates and op not in self._repeated}
        for op in [op for op in self._devices if op.type == "ReadVariableOp"]:
            if not all(user in self._devices for user in self._users[op]):
                del self._devices[op]  # a function would return a copy of the value

    def run(self, is_worth: Callable[[Ops], bool], gate: Optional[tf.Operation] = None) -> None:
        """Make the calls, for the groups of ops that are worth it. Each call waits for `gate`."""
        values: Dict[tf.Tensor, tf.Tensor] = {}
        calls: Dict[tf.Operation, tf.Operation] = {}
        groups = [(device, ops) for device, ops in self._groups() if is_worth(ops)]
        bodies = [self._with_repeated(ops) for _, ops in groups]
        replaced = {op for _, ops in groups for op in ops}
        outside = self._still_needed(replaced)
        wanted = {t for op in outside for t in op.inputs} | {t for body in bodies for t in _arguments(body)}
        for (device, ops), body in zip(groups, bodies):
            results = [tensor for op in ops for tensor in op.outputs if tensor in wanted]
            arguments = {tensor: values.get(tensor, tensor) for tensor in _arguments(body)}
            waits = [calls.get(op, op) for op in _waits(body)] + ([gate] if gate else [])
            with tf.device(device):
                call = compiled_call(body, arguments, results, list(dict.fromkeys(waits)))
            values.update(zip(results, call.outputs))
            calls.update(dict.fromkeys(ops, call))
        for op in outside:
            _redirect(op, values, calls)

    def _groups(self) -> List[Tuple[str, Ops]]:
        levels, groups = self._levels(), defaultdict(list)
        for op, device in self._devices.items():
            groups[levels[op], device].append(op)
        return [(device, groups[level, device]) for level, device in sorted(groups)]

    def _levels(self) -> Dict[tf.Operation, int]:
        devices = self._devices
        needs = {op: self._through_repeated(op) if op in devices else sources(op) for op in self._ops}
        levels, is_settled = dict.fromkeys(self._ops, 0), False
        while not is_settled:  # more than twice only around the back edges of loops
            is_settled = True
            for op in self._ops:
                steps = [levels.get(n, 0) + (n in devices and devices[n] != devices.get(op)) for n in needs[op]]
                if max(steps, default=0) > levels[op]:
                    levels[op], is_settled = max(steps), False
        # What could be computed at once waits for its users, with which it can be fused.
        later: Dict[tf.Operation, Ops] = defaultdict(list)
        for op in self._ops:
            for need in needs[op] if op not in self._repeated or self._serves_outside(op) else ():
                later[need].append(op)
        for op in reversed(list(devices)):
            if not levels[op] and later[op] and all(devices.get(user) == devices[op] for user in later[op]):
                levels[op] = min(levels[user] for user in later[op])
        return levels

    def _serves_outside(self, op: tf.Operation) -> bool:
        return not self._users[op] or any(
            self._serves_outside(user) if user in self._repeated else user not in self._devices
            for user in self._users[op]
        )

    def _through_repeated(self, op: tf.Operation) -> Ops:
        body = self._with_repeated([op])
        return [tensor.op for tensor in _arguments(body)] + _waits(body)

    def _with_repeated(self, ops: Ops) -> Ops:
        return in_order(ops, lambda op: [source for source in sources(op) if source in self._repeated])

    def _still_needed(self, replaced: Set[tf.Operation]) -> Ops:
        """The ops outside the functions, but for the repeated ones that only functions use."""
        roots = [op for op in self._ops if op not in replaced and op not in self._repeated]
        return in_order(roots, lambda op: [one for one in sources(op) if one in self._repeated])


def _arguments(body: Ops) -> List[tf.Tensor]:
    inside = set(body)
    return list(dict.fromkeys(tensor for op in body for tensor in op.inputs if tensor.op not in inside))


def _waits(body: Ops) -> Ops:
    inside = set(body)
    return list(dict.fromkeys(source for op in body for source in op.control_inputs if source not in inside))


def _redirect(op: tf.Operation, values: Dict[tf.Tensor, tf.Tensor], calls: Dict[tf.Operation, tf.Operation]) -> None:
    for index, tensor in enumerate(list(op.inputs)):
        if tensor in values:
            tfcompat.replace_input(op, index, values[tensor])
    waits: Iterable[tf.Operation] = op.control_inputs
    if any(source in calls for source in waits):
        tfcompat.set_control_inputs(op, list(dict.fromkeys(calls.get(source, source) for source in waits)))
