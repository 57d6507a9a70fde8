"""Sums of gradients over the iterations of a loop, in rounds of a fixed count."""

import functools
import importlib
from typing import Any, Callable, List, Optional, Sequence

from ipu_compat.emulation.state import State
from ipu_compat.patches import Patches
from pipestages import tfcompat
from pipestages.core.options import ReductionMethod
from pipestages.tfcompat import tf

_DUE = "_ipu_compat_due"  # marks the op that chooses between a round's sum and zeros
# For each op that gives zeros for zeros, the inputs of which that is true.
_KEEP_ZEROS = {**dict.fromkeys(("Identity", "Cast", "Neg", "Reshape", "RealDiv", "Switch"), 1), "Mul": 2}


class Round:
    """One iteration's part in a round: add the terms, use the totals, then `end`.

    Args:
        outlives_run: whether a round may span runs. If not, each run starts afresh, also after one that failed.
    """

    def __init__(self, count: Any, method: ReductionMethod, outlives_run: bool) -> None:
        self._count, self._method, self._outlives_run = count, method, outlives_run
        self._counter = State(tf.int32, [], outlives_run)
        self._sums: List[State] = []
        self._totals: List[tf.Tensor] = []
        self._seen = self._counter.read()
        self.is_last = tf.equal(self._seen, count - 1)

    def add(self, term: tf.Tensor) -> tf.Tensor:
        """Start a sum of `term`, and return its value so far."""
        total = State(term.dtype, term.shape, self._outlives_run)
        if self._method is ReductionMethod.RUNNING_MEAN:
            seen = tf.cast(self._seen, tf.float64 if term.dtype == tf.float64 else tf.float32)
            old, new = tf.cast(seen / (seen + 1), term.dtype), tf.cast(1 / (seen + 1), term.dtype)
            added = total.assign(total.read() * old + term * new)
        else:
            added = total.add(term if self._method is ReductionMethod.SUM else term * _share(self._count, term.dtype))
        with tf.control_dependencies([added]):
            self._totals.append(total.read())
        self._sums.append(total)
        return self._totals[-1]

    def end(self, finish: Callable[[], Any], after: Sequence[Any] = ()) -> tf.Operation:
        """Move on, once `after` has run. In a round's last iteration, run what `finish` builds and clear the sums."""

        def last() -> tf.Tensor:
            # Without the root scope, Adam's counters would be saved as cond/beta1_power.
            with tf.get_default_graph().name_scope(None):
                finished = tf.group(finish())
            with tf.control_dependencies([finished]):
                cleared = [total.assign(total.zeros()) for total in self._sums]
            with tf.control_dependencies([finished, *cleared]):
                return tf.identity(0)

        with tf.control_dependencies([*self._totals, *after]):
            is_last, following = tf.identity(self.is_last), self._seen + 1
        return self._counter.assign(tf.cond(is_last, last, lambda: following))


def _share(count: Any, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(1 / tf.cast(count, tf.float64 if dtype == tf.float64 else tf.float32), dtype)


def sum_or_zeros(term: tf.Tensor, count: int) -> tf.Tensor:
    """In every `count`-th call the sum of the terms since the last such call, and zeros in the others."""
    calls, kept = State(tf.int32, [], outlives_run=True), State(term.dtype, term.shape, outlives_run=True)
    seen, total, zero = calls.read() + 1, kept.read() + term, tf.zeros([], term.dtype)
    is_due = tf.equal(seen, count)
    written = [calls.assign(seen % count), kept.assign(tf.where_v2(is_due, zero, total))]
    with tf.control_dependencies(written), tfcompat.attribute_scope(total.graph, {_DUE: tf.AttrValue(b=True)}):
        return tf.raw_ops.SelectV2(condition=is_due, t=total, e=zero)


def fuse_momentum(patches: Patches) -> None:
    """Let momentum rest on the zeros of `sum_or_zeros`, as it does where an IPU's compiler has fused the two."""
    module = importlib.import_module("tensorflow.python.training.momentum")
    ops = getattr(module, "gen_training_ops", None) or module.training_ops
    patches.set(ops, "resource_apply_momentum", _resting(ops.resource_apply_momentum))


def _resting(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def apply_momentum(var: Any, accum: Any, lr: Any, grad: Any, momentum: Any, *args: Any, **kwargs: Any) -> Any:
        is_due = _due(grad) if tfcompat.is_tensor(grad) and not tf.executing_eagerly() else None
        if is_due is not None:
            lr, momentum = (
                tf.where_v2(is_due, tf.cast(value, grad.dtype), tf.cast(resting, grad.dtype))
                for value, resting in [(lr, 0), (momentum, 1)]
            )
        return stock(var, accum, lr, grad, momentum, *args, **kwargs)

    return apply_momentum


def _due(gradient: tf.Tensor) -> Optional[tf.Tensor]:
    """Whether `gradient` is a round's sum in this call, if it comes from `sum_or_zeros` and is zero when that is."""
    pending, seen = [gradient.op], set()
    while pending:
        op = pending.pop()
        if op.type == "SelectV2" and _DUE in op.node_def.attr:
            return op.inputs[0]
        pending += [] if op in seen else [tensor.op for tensor in list(op.inputs)[: _KEEP_ZEROS.get(op.type, 0)]]
        seen.add(op)
    return None
