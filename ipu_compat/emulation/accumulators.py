"""Sums of gradients over the iterations of a loop, in rounds of a fixed count."""

from typing import Any, Callable, List, Sequence

from pipestages.core.options import ReductionMethod
from pipestages.graph.storage import unique_name
from pipestages.tfcompat import tf


class _State:
    """A variable that starts at zero by itself and is in no collection, as an accumulator on an IPU.

    A replicated loop reads it before its first iteration, so the handle itself waits for the zeros.
    """

    def __init__(self, dtype: tf.DType, shape: Any, outlives_run: bool) -> None:
        self._dtype, self._shape, self._name = dtype, shape, unique_name("accumulator")
        start = self._kept_or_zeros if outlives_run else self.zeros
        variable = tf.Variable(start, trainable=False, collections=[], name=self._name + "/", use_resource=True)
        with tf.init_scope(), tf.control_dependencies([variable.initializer]):
            self._handle = self._new_handle()

    def zeros(self) -> tf.Tensor:
        return tf.zeros(self._shape, self._dtype)

    def read(self) -> tf.Tensor:
        return tf.raw_ops.ReadVariableOp(resource=self._handle, dtype=self._dtype)

    def assign(self, value: tf.Tensor) -> tf.Operation:
        return tf.raw_ops.AssignVariableOp(resource=self._handle, value=value)

    def add(self, value: tf.Tensor) -> tf.Operation:
        return tf.raw_ops.AssignAddVariableOp(resource=self._handle, value=value)

    def _new_handle(self) -> tf.Tensor:
        return tf.raw_ops.VarHandleOp(dtype=self._dtype, shape=self._shape, shared_name=self._name)

    def _kept_or_zeros(self) -> tf.Tensor:
        handle = self._new_handle()
        is_set = tf.raw_ops.VarIsInitializedOp(resource=handle)
        return tf.cond(is_set, lambda: tf.raw_ops.ReadVariableOp(resource=handle, dtype=self._dtype), self.zeros)


class Round:
    """One iteration's part in a round: add the terms, use the totals, then `end`.

    Args:
        outlives_run: whether a round may span runs. If not, each run starts afresh, also after one that failed.
    """

    def __init__(self, count: int, method: ReductionMethod, outlives_run: bool) -> None:
        self._count, self._method, self._outlives_run = count, method, outlives_run
        self._counter = _State(tf.int32, [], outlives_run)
        self._sums: List[_State] = []
        self._totals: List[tf.Tensor] = []
        self._seen = self._counter.read()
        self.is_last = tf.equal(self._seen, count - 1)

    def add(self, term: tf.Tensor) -> tf.Tensor:
        """Start a sum of `term`, and return its value so far."""
        total = _State(term.dtype, term.shape, self._outlives_run)
        if self._method is ReductionMethod.RUNNING_MEAN:
            seen = tf.cast(self._seen, tf.float64 if term.dtype == tf.float64 else tf.float32)
            old, new = tf.cast(seen / (seen + 1), term.dtype), tf.cast(1 / (seen + 1), term.dtype)
            added = total.assign(total.read() * old + term * new)
        else:
            added = total.add(term if self._method is ReductionMethod.SUM else term * (1 / self._count))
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
