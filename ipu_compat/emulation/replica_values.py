"""Replicas outside the engine, such as a cross-replica sum of what a loop returned.

The program holds replica 0's tensors, which are also what an IPU hands back. Where the other replicas have values of
their own, the ops that use them are repeated for each.
"""

from typing import Dict, List

from pipestages import tfcompat
from pipestages.graph.copying import copy_op
from pipestages.graph.effects import EffectFinder
from pipestages.tfcompat import tf


class ReplicaValues:
    """For each tensor that may differ between replicas, its value in each.

    A loop has to lay out its rows before its body has shown how many IPUs a replica spans, and so there may be more
    rows than replicas. The further ones repeat the first.
    """

    def __init__(self) -> None:
        self._rows: Dict[tf.Tensor, List[tf.Tensor]] = {}
        self._seen = 0  # how many of the graph's ops have been looked at

    def differs(self, tensor: tf.Tensor) -> bool:
        self.catch_up()
        return bool(self._rows) and tensor in self._rows

    def split(self, stacked: tf.Tensor, count: int) -> tf.Tensor:
        """Replica 0's row of `stacked`, which has `count`."""
        self.catch_up()
        rows = tf.unstack(stacked, count)
        if count > 1:
            self._rows[rows[0]] = rows
        self.skip()
        return rows[0]

    def stack(self, tensor: tf.Tensor, count: int) -> tf.Tensor:
        """The value of `tensor` in each of `count` replicas."""
        self.catch_up()
        stacked = tf.stack(self._rows_of(tensor, count))
        self.skip()
        return stacked

    def agreed(self, tensor: tf.Tensor, role: str) -> tf.Tensor:
        """`tensor`, where one value has to serve all replicas. A run in which they differ fails, and names `role`."""
        checked = self._checked(tensor, role) if self.differs(tensor) else tensor
        self.skip()
        return checked

    def catch_up(self) -> None:
        """Repeat the new ops that use a replica's own values."""
        for op in tf.get_default_graph().get_operations()[self._seen :] if self._rows else ():
            if any(tensor in self._rows for tensor in op.inputs):
                self._follow(op)
        self.skip()

    def skip(self) -> None:
        """Leave the ops that are there now as they are."""
        self._seen = len(tf.get_default_graph().get_operations()) if self._rows else 0

    def _rows_of(self, tensor: tf.Tensor, count: int) -> List[tf.Tensor]:
        rows = self._rows.get(tensor, [tensor]) if self._rows else [tensor]
        return [rows[index % len(rows)] for index in range(count)]

    def _follow(self, op: tf.Operation) -> None:
        is_here = tfcompat.control_flow_context(op) is tfcompat.control_flow_context(op.graph)
        if is_here and op.type == "Enter":  # the loop that is being built takes a tensor from outside
            self._rows[op.outputs[0]] = self._rows[op.inputs[0]]
        elif is_here and op.type != "Switch" and not EffectFinder(op.graph).of_node(op.node_def).writes:
            self._repeat(op)
        else:
            role = f"The input of {op.name}, which is a write, a tf.cond or a tf.while_loop outside the vendor's loops,"
            for index, tensor in list(enumerate(op.inputs)):
                if tensor in self._rows:
                    tfcompat.replace_input(op, index, self._checked(tensor, role))

    def _repeat(self, op: tf.Operation) -> None:
        count = min(len(self._rows[tensor]) for tensor in op.inputs if tensor in self._rows)
        _, *others = zip(*[self._rows_of(tensor, count) for tensor in op.inputs])
        with tf.control_dependencies(op.control_inputs):
            copies = [op, *(copy_op(op, inputs) for inputs in others)]
        self._rows.update((output, [copy.outputs[output.value_index] for copy in copies]) for output in op.outputs)

    def _checked(self, tensor: tf.Tensor, role: str) -> tf.Tensor:
        rows = tf.stack(self._rows[tensor])
        same = tf.equal(rows, tensor) | (tf.not_equal(rows, rows) & tf.not_equal(tensor, tensor))  # NaN agrees with NaN
        message = f"{role} differs between replicas. Pass it through cross_replica_sum first. The values:"
        with tf.control_dependencies([tf.raw_ops.Assert(condition=tf.reduce_all(same), data=[message, rows])]):
            return tf.identity(tensor)
