"""Sums and gathers among the devices that do the same work in each copy of the pipeline.

Each device sends 2(r - 1)/r of a tensor to all-reduce it, and half of that for a reduce-scatter or an all-gather. The
order of every sum is fixed. All methods take one tensor for each device, and return one for each.
"""

import itertools
from typing import Any, Dict, List, Optional, Sequence, Tuple

from pipestages import cluster, tfcompat
from pipestages.graph.device_names import worker_of
from pipestages.graph.slices import Slices
from pipestages.tfcompat import tf

Tensors = Sequence[tf.Tensor]

_DTYPES = (tf.float16, tf.float32, tf.float64)
# A server remembers keys beyond its sessions, so no graph may reuse another's. Low ones are left to the user.
_keys = itertools.count(1 << 30)
_group_keys: Dict[Tuple[str, ...], int] = {}


class Direct:
    """Each device sends straight to each other one, along the graph's own edges."""

    def __init__(self, devices: Sequence[str]) -> None:
        self.devices = tuple(devices)

    def all_reduce(self, vectors: Tensors) -> List[tf.Tensor]:
        shape = vectors[0].shape
        slices = Slices(0, shape.num_elements(), len(vectors))
        gathered = self.all_gather(self.reduce_scatter(self._on_each(slices.to_rows, vectors)))
        return self._on_each(lambda rows: slices.from_rows(rows, shape), gathered)

    def reduce_scatter(self, matrices: Tensors) -> List[tf.Tensor]:
        """Device i gets the sum of the rows i."""
        return self._on_each(lambda rows: tf.reduce_sum(rows, 0), self._all_to_all(matrices))

    def all_gather(self, rows: Tensors) -> List[tf.Tensor]:
        """Each device gets the matrix of all rows."""
        return self._on_each(tf.stack, [rows] * len(rows))

    def _all_to_all(self, matrices: Tensors) -> List[tf.Tensor]:
        return self._on_each(tf.stack, list(zip(*self._on_each(tf.unstack, matrices))))

    def _on_each(self, function: Any, *arguments: Sequence[Any]) -> List[Any]:
        results = []
        for device, *own in zip(self.devices, *arguments):
            with tf.device(device):
                results.append(function(*own))
        return results


class Collective(Direct):
    """TensorFlow's collective ops, wherever it has one for the job and the dtype.

    A run that fails while one of them is under way ends all collectives of those servers for good. So the caller
    starts them only once the rest of the step cannot fail.
    """

    def __init__(self, devices: Sequence[str], library: str) -> None:
        super().__init__(devices)
        self._library, self._group = library, _group_keys.setdefault(self.devices, next(_keys))
        self._order: Optional[List[tf.Tensor]] = None

    def all_reduce(self, vectors: Tensors) -> List[tf.Tensor]:
        if vectors[0].dtype not in _DTYPES:
            return super().all_reduce(vectors)
        return self._run("Reduce", vectors, vectors[0].shape, merge_op="Add", final_op="Id")

    def all_gather(self, rows: Tensors) -> List[tf.Tensor]:
        if rows[0].dtype not in _DTYPES:
            return super().all_gather(rows)
        orders = self._ranked()
        gathered = self._gather(self._on_each(_after, rows, orders))
        return self._on_each(lambda all_, order: tf.gather(all_, tf.invert_permutation(order)), gathered, orders)

    def _all_to_all(self, matrices: Tensors) -> List[tf.Tensor]:
        if matrices[0].dtype not in _DTYPES or not tfcompat.HAS_ALL_TO_ALL:
            return super()._all_to_all(matrices)
        return self._run("AllToAll", self._on_each(tf.gather, matrices, self._ranked()), matrices[0].shape)

    def _ranked(self) -> List[tf.Tensor]:
        """The places in `devices`, in the order of the ranks that TensorFlow chooses when the group first meets."""
        if self._order is None:
            places = self._gather(self._on_each(lambda place: tf.constant([float(place)]), range(len(self.devices))))
            self._order = self._on_each(lambda all_: tf.cast(all_[:, 0], tf.int32), places)
        return self._order

    def _gather(self, rows: Tensors) -> List[tf.Tensor]:
        count, size = len(rows), rows[0].shape.num_elements()
        gathered = self._run("Gather", rows, tf.TensorShape([count * size]))
        return self._on_each(lambda flat: tf.reshape(flat, [count, size]), gathered)

    def _run(self, kind: str, tensors: Tensors, shape: tf.TensorShape, **options: str) -> List[tf.Tensor]:
        keys = {"group_size": len(self.devices), "group_key": self._group, "instance_key": next(_keys)}
        options["communication_hint"] = self._library
        return self._on_each(lambda tensor: tfcompat.collective(kind, tensor, shape, **keys, **options), tensors)


def connect(devices: Sequence[str]) -> Direct:
    """The means by which `devices` exchange tensors in one step."""
    workers, joined = set(map(worker_of, devices)), cluster.current()
    ours = {worker_of(worker.name) for worker in joined.workers} if joined else set()
    kinds = {tf.DeviceSpec.from_string(device).device_type for device in devices}
    is_local = workers == {""}
    if not (is_local or workers <= ours):
        return Direct(devices)  # other people's servers may have no leader for collectives, and would hang
    if kinds == {"GPU"}:
        return Collective(devices, "ring" if tfcompat.has_virtual_gpus() else "nccl")  # NCCL wants a GPU for each
    return Collective(devices, "ring") if kinds == {"CPU"} and not is_local else Direct(devices)


def _after(tensor: tf.Tensor, earlier: tf.Tensor) -> tf.Tensor:
    """NCCL needs every device to start its collectives in the same order."""
    with tf.control_dependencies([earlier]):
        return tf.identity(tensor)
