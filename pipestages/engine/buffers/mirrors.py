"""`Mirrors`: each copy's own instance of a variable, which it keeps from run to run.

Copies update their mirrors alike, so no weight travels in a step. Between runs anything may write to the variable: an
initializer, a restore, another pipeline. So a run begins by comparing fingerprints, and fetches what differs.
"""

from typing import Dict, List, Mapping, Sequence, Tuple

from pipestages.engine.partition.slicing import shape_of
from pipestages.graph.buckets import buckets, bytes_of, pack, unpack
from pipestages.graph.fingerprints import fingerprints
from pipestages.graph.storage import RawVariable, held_by
from pipestages.tfcompat import tf

BUCKET_BYTES = 32 << 20


class Mirrors:
    """`counterparts` has, for the device of each of `handles`, the same device in each copy."""

    def __init__(self, handles: Sequence[tf.Tensor], counterparts: Mapping[str, Tuple[str, ...]]) -> None:
        self._counterparts = counterparts
        self._handles = {
            handle: [
                handle if device == handle.device else _mirror(handle, device) for device in counterparts[handle.device]
            ]
            for handle in handles
        }

    def __contains__(self, handle: tf.Tensor) -> bool:
        return handle in self._handles

    def of(self, handle: tf.Tensor) -> List[tf.Tensor]:
        """The handle in each copy. One of them is `handle` itself."""
        return self._handles[handle]

    def in_copy(self, copy: int) -> Dict[tf.Tensor, tf.Tensor]:
        return {handle: mirrors[copy] for handle, mirrors in self._handles.items()}

    def refresh(self) -> List[tf.Tensor]:
        """Make every mirror equal its variable. The results mark the end."""
        kinds: Dict[Tuple[str, tf.DType], List[tf.Tensor]] = {}
        for handle in self._handles:
            kinds.setdefault((handle.device, held_by(handle.op).dtype), []).append(handle)
        ends: List[tf.Tensor] = []
        for handles in kinds.values():
            last: List[tf.Tensor] = []
            for bucket in buckets(handles, lambda one: bytes_of(held_by(one.op)), BUCKET_BYTES):
                last = self._refresh_bucket(bucket, last)
                ends += last
        return ends

    def _refresh_bucket(self, bucket: Sequence[tf.Tensor], earlier: Sequence[tf.Tensor]) -> List[tf.Tensor]:
        """Values go from each copy to the next, so that none sends them more than once, and one bucket at a time."""
        devices = self._counterparts[bucket[0].device]
        home = devices.index(bucket[0].device)
        wanted, source = fingerprints([read(handle) for handle in bucket], devices[home]), bucket
        ends: List[tf.Tensor] = []
        for hop in range(len(devices) - 1):
            copy = (home + hop + 1) % len(devices)
            mirrors = [self._handles[handle][copy] for handle in bucket]
            with tf.device(devices[copy]):
                ends.append(_fetch_if_stale(mirrors, source, wanted, [*ends[-1:], *earlier[hop : hop + 1]]))
            source = mirrors
        return ends


def read(handle: tf.Tensor) -> tf.Tensor:
    like = held_by(handle.op)
    with tf.device(handle.device):
        value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=like.dtype)
    value.set_shape(like.shape)
    return value


def _fetch_if_stale(
    mirrors: Sequence[tf.Tensor], source: Sequence[tf.Tensor], wanted: tf.Tensor, earlier: Sequence[tf.Tensor]
) -> tf.Tensor:
    def fetch() -> tf.Tensor:
        # Waiting in here keeps the usual run, which fetches nothing, from waiting for one copy after the other.
        with tf.device(source[0].device), tf.control_dependencies([tf.identity(one) for one in earlier]):
            packed = pack([read(handle) for handle in source])
        written: List[tf.Operation] = []
        for mirror, value in zip(mirrors, unpack(packed, [shape_of(handle) for handle in mirrors])):
            with tf.control_dependencies(written):  # so that all exist if the last does
                written = [tf.raw_ops.AssignVariableOp(resource=mirror, value=value)]
        with tf.control_dependencies(written):
            return tf.constant(True)

    exist = tf.raw_ops.VarIsInitializedOp(resource=mirrors[-1])
    held = tf.cond(
        exist,
        lambda: fingerprints([read(mirror) for mirror in mirrors], mirrors[0].device),
        lambda: tf.zeros([len(mirrors)], tf.int64),
    )
    is_fresh = tf.logical_and(exist, tf.reduce_all(tf.equal(held, wanted)))
    return tf.cond(is_fresh, lambda: tf.constant(False), fetch)


def _mirror(handle: tf.Tensor, device: str) -> tf.Tensor:
    like = held_by(handle.op)
    return RawVariable("mirror", like.dtype, like.shape, device).handle
