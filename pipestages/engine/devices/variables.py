"""Moves variables and ops to the devices where they belong, where the scope that they were made in did not."""

from collections import Counter
from typing import Dict, List, Mapping, Sequence, Set, Tuple

from pipestages import tfcompat
from pipestages.cluster import host_device
from pipestages.cluster.recipes import needs_the_chief
from pipestages.engine.devices.placement import Placement
from pipestages.graph.buckets import bytes_of
from pipestages.graph.effects import PYTHON_OPS, VARIABLE_OPS
from pipestages.graph.storage import held_by
from pipestages.tfcompat import tf


def place_variables(
    stages: Mapping[tf.Operation, int], inputs: Sequence[tf.Tensor], placement: Placement, divide: bool
) -> None:
    """Give each variable of the stages to the first that uses it, unless the user chose its device.

    With `divide`, each trainable one goes to one copy of that stage, the largest first and to whichever holds least.
    State that is not sliced stays beside its variable, so this comes before the optimizer is traced.
    """
    if not placement.is_spread:
        return
    users = _first_users(stages, inputs)
    divided = {variable.op for variable in tf.trainable_variables()} if divide else set()
    held: Dict[str, int] = Counter()
    moves = {}
    for variable in sorted(users, key=lambda op: (-bytes_of(held_by(op)), op.name)):
        devices = _devices_of(placement, users[variable])
        if variable in divided and variable.device in ("", *devices):
            moves[variable] = min(devices, key=held.__getitem__)
            held[moves[variable]] += bytes_of(held_by(variable))
        elif not variable.device:
            moves[variable] = devices[0]
    _move({variable: device for variable, device in moves.items() if device != variable.device})


def counterparts(placement: Placement) -> Dict[str, Tuple[str, ...]]:
    """For each device of a stage, that stage's device in every copy. Empty unless copies have devices of their own."""
    stages = {tuple(_devices_of(placement, stage)) for stage in range(len(placement.stage_devices))}
    found = {device: devices for devices in stages for device in devices}
    return found if placement.copies > 1 and len(found) == placement.copies * len(stages) else {}


def place_ops(ops: Sequence[tf.Operation], placement: Placement) -> None:
    """Put constants beside their users, which saves a message each, and Python calls where the program runs."""
    for op in reversed(ops) if placement.is_spread else ():
        if op.type in ("Const", "Fill") and not op.device:
            devices = {user.device for user in op.outputs[0].consumers()}
            tfcompat.set_device(op, devices.pop() if len(devices) == 1 else "")
    for op in ops if placement.is_remote else ():
        if needs_the_chief(op):
            tfcompat.set_device(op, host_device())


def _first_users(stages: Mapping[tf.Operation, int], inputs: Sequence[tf.Tensor]) -> Dict[tf.Operation, int]:
    users, seen = {}, {tensor.op for tensor in inputs}
    for op, stage in sorted(stages.items(), key=lambda pair: pair[1]):
        pending = [op]
        while pending:
            for source in {tensor.op for tensor in pending.pop().inputs} - seen:
                seen.add(source)
                if source.type in VARIABLE_OPS:
                    users[source] = stage
                elif source not in stages:
                    pending.append(source)
    return users


def _devices_of(placement: Placement, stage: int) -> List[str]:
    devices = []
    for device in placement.of_stage(stage):
        with tf.device(device):
            devices.append(tfcompat.current_device())
    return devices


def _move(moves: Mapping[tf.Operation, str]) -> None:
    """Take along what is tied to each variable, the ops that access it, and those that compute its first value."""
    ties: Dict[bytes, List[tf.Operation]] = {}
    for op in tf.get_default_graph().get_operations() if moves else ():
        for group in op.colocation_groups():
            ties.setdefault(group, []).append(op)
    for variable, device in moves.items():
        found: Set[tf.Operation] = set()
        before, pending = variable.device, [variable]
        while pending:
            op = pending.pop()
            if op not in found and op.type not in PYTHON_OPS:
                found.add(op)
                pending += ties.get(b"loc:@" + op.name.encode(), [])
                near = op.outputs[0].consumers() if op.type in VARIABLE_OPS else [t.op for t in op.inputs]
                pending += [one for one in near if one.device == before and one.name.startswith(variable.name + "/")]
        for op in found:
            tfcompat.set_device(op, device)
