"""Version 1 loops that send between devices no more than their bodies do."""

from typing import Callable, ContextManager, List, Sequence

from pipestages import tfcompat
from pipestages.graph.device_names import host_of, names_a_worker, worker_of
from pipestages.graph.types import Dependency, Integer
from pipestages.tfcompat import tf


def after(needs: Sequence[Dependency]) -> ContextManager[None]:
    """Control dependencies for code that makes loops.

    TensorFlow feeds the output of an op that a loop waits for into every iteration, on every device. A group has none.
    """
    return tf.control_dependencies([tf.group(list(needs))])


def after_nearby(needs: Sequence[Dependency], *devices: str) -> ContextManager[None]:
    """Like `after`, but leaves out what runs on other workers than those of `devices`: that costs a round trip."""
    if not all(map(names_a_worker, devices)):  # an enclosing scope may choose one
        return after(needs)
    workers = {"", *map(worker_of, devices)}
    with tf.device(host_of(devices[0])):
        return after([need for need in needs if worker_of(need.device) in workers])


def repeat(
    count: Integer, body: Callable[..., Sequence[tf.Tensor]], start: Sequence[tf.Tensor], name: str, window: int = 1
) -> List[tf.Tensor]:
    """Call `body(turn, *values)`, which returns `turn + 1` and the new values, until `turn` is `count`.

    Each value stays on the device that computes it, and may change its shape. Up to `window` turns run at once.
    """
    ends = tf.while_loop(
        lambda turn, *_: turn < count,
        lambda *values: list(body(*values)),
        [tf.constant(0), *start],
        [tf.TensorShape([])] + [tf.TensorShape(None)] * len(start),
        parallel_iterations=window,
        back_prop=False,
        name=name,
        return_same_structure=True,
    )
    for end in ends[1:]:
        _keep_with_its_maker(end)
    return ends


def _keep_with_its_maker(end: tf.Tensor) -> None:
    switch = end.op.inputs[0].op
    merge = switch.inputs[0].op
    enter, next_iteration = (tensor.op for tensor in merge.inputs)
    for op in (enter, merge, switch, *switch.outputs[1].consumers(), next_iteration, end.op):
        tfcompat.set_device(op, next_iteration.inputs[0].device)
