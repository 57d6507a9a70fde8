"""Walks along the edges of a graph."""

from typing import Callable, Iterable, List, Sequence, Set

from pipestages.tfcompat import op_id, tf


def in_order(roots: Iterable[tf.Operation], needs: Callable[[tf.Operation], List[tf.Operation]]) -> List[tf.Operation]:
    """`roots` and all that they need, each op after its needs and otherwise as the program made them."""
    order: List[tf.Operation] = []
    seen: Set[tf.Operation] = set()
    pending = [(op, False) for op in sorted(roots, key=op_id, reverse=True)]
    while pending:
        op, is_ready = pending.pop()
        if is_ready:
            order.append(op)
        elif op not in seen:
            seen.add(op)
            pending += [(op, True)] + [(need, False) for need in sorted(needs(op), key=op_id, reverse=True)]
    return order


def ancestors(
    ops: Iterable[tf.Operation], includes: Callable[[tf.Operation], bool] = lambda op: True
) -> List[tf.Operation]:
    """`ops` and those whose outputs they need, in order. The walk stops short of an op that it does not include."""
    return in_order(filter(includes, ops), lambda op: [tensor.op for tensor in op.inputs if includes(tensor.op)])


def descendants(ops: Iterable[tf.Operation]) -> Set[tf.Operation]:
    """`ops` and all that need their outputs."""
    return set(in_order(ops, lambda op: [user for tensor in op.outputs for user in tensor.consumers()]))


def sources(op: tf.Operation) -> List[tf.Operation]:
    """The ops that `op` has data or control edges from."""
    return [tensor.op for tensor in op.inputs] + list(op.control_inputs)


def differentiable_ancestors(tensors: Sequence[tf.Tensor]) -> Set[tf.Tensor]:
    """`tensors`, and all that a gradient of theirs can reach."""
    pending, seen = list(tensors), set(tensors)
    while pending:
        tensor = pending.pop()
        passes = not (tensor.op.type == "StopGradient" or tensor.dtype.is_integer or tensor.dtype.is_bool)
        unseen = set(tensor.op.inputs) - seen if passes else set()
        seen |= unseen
        pending += unseen
    return seen
