"""Replicas outside loops and pipelines, such as a cross-replica sum of what the loop returned.

The program holds replica 0's tensors, which are also what an IPU hands back. Where the other replicas have values of
their own, the ops that use them are repeated for each.
"""

from typing import Dict, List, Optional

from ipu_compat.symbols import NotSupported
from pipestages import tfcompat
from pipestages.graph.copying import copy_op
from pipestages.graph.effects import EffectFinder
from pipestages.tfcompat import tf


class ReplicaValues:
    """For each tensor that differs between replicas, the tensors of the replicas after the first."""

    def __init__(self) -> None:
        self._others: Dict[tf.Tensor, List[tf.Tensor]] = {}
        self._seen = 0  # how many of the graph's ops have been looked at

    def split(self, stacked: tf.Tensor, replicas: int) -> tf.Tensor:
        """Replica 0's row of `stacked`, which has one for each."""
        self.catch_up()
        first, *others = tf.unstack(stacked, replicas)
        self._others[first] = others
        self._skip()
        return first

    def stack(self, tensor: tf.Tensor) -> Optional[tf.Tensor]:
        """The value of `tensor` in each replica, or None if they all have the same."""
        self.catch_up()
        stacked = tf.stack([tensor, *self._others[tensor]]) if tensor in self._others else None
        self._skip()
        return stacked

    def catch_up(self) -> None:
        """Repeat the new ops that use a replica's own values."""
        for op in tf.get_default_graph().get_operations()[self._seen :] if self._others else ():
            if any(tensor in self._others for tensor in op.inputs):
                self._repeat(op)
        self._skip()

    def _skip(self) -> None:
        self._seen = len(tf.get_default_graph().get_operations()) if self._others else 0

    def _repeat(self, op: tf.Operation) -> None:
        if tfcompat.in_v1_control_flow(op) or EffectFinder(op.graph).of(op).writes:
            raise NotSupported(
                f"{op.name} takes a value that differs between replicas into a variable, a conditional or another "
                "loop, which is not supported outside loops and pipelines. Pass it through cross_replica_sum first."
            )
        count = len(next(iter(self._others.values())))
        rows = zip(*[self._others.get(tensor, [tensor] * count) for tensor in op.inputs])
        copies = [copy_op(op, inputs) for inputs in rows]
        self._others.update((output, [copy.outputs[output.value_index] for copy in copies]) for output in op.outputs)
