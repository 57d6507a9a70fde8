"""Variables, queues and locks that a graph keeps for itself. No collection or checkpoint holds them.

Everything here is made outside all loops, and used inside them.
"""

from typing import Any, Callable, List, Sequence, Union

from pipestages.graph.device_names import host_of
from pipestages.graph.loops import after
from pipestages.graph.types import Dependency, Integer, Shaped
from pipestages.tfcompat import tf


def unique_name(name: str) -> str:
    return tf.get_default_graph().unique_name(name)


def with_shapes(tensors: Sequence[tf.Tensor], like: Sequence[Shaped]) -> List[tf.Tensor]:
    for tensor, model in zip(tensors, like):
        tensor.set_shape(model.shape)
    return list(tensors)


def held_by(variable: tf.Operation) -> tf.TensorSpec:
    """The shape and the dtype of a variable's value."""
    return tf.TensorSpec(variable.get_attr("shape"), variable.get_attr("dtype"))


class RawVariable:
    """A bare resource variable."""

    def __init__(self, name: str, dtype: tf.DType, shape: Any, device: str) -> None:
        self.dtype, self.device, self.shared_name = dtype, device, unique_name(name)
        with tf.init_scope(), tf.device(device):
            self.handle = tf.raw_ops.VarHandleOp(dtype=dtype, shape=shape, shared_name=self.shared_name, name="scratch")

    def read(self) -> tf.Tensor:
        with tf.device(self.device):
            return tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.dtype)

    def assign(self, value: tf.Tensor) -> tf.Operation:
        with tf.device(self.device):
            return tf.raw_ops.AssignVariableOp(resource=self.handle, value=value)


class Stash:
    """Tensors that a device keeps for itself, first in, first out, without copying them or leaving the device.

    `get` must come after its `put`, as the device's order ensures: it would hold up a thread.
    """

    def __init__(self, like: Sequence[Shaped], device: str) -> None:
        self._like, self.device, self._name = like, device, unique_name("stash")
        self._dtypes = [model.dtype.base_dtype for model in like]

    def put(self, tensors: Sequence[tf.Tensor]) -> tf.Operation:
        with tf.device(self.device):
            return tf.raw_ops.Stage(values=list(tensors), shared_name=self._name, name="stash")

    def get(self) -> List[tf.Tensor]:
        with tf.device(self.device):
            return with_shapes(
                tf.raw_ops.Unstage(dtypes=self._dtypes, shared_name=self._name, name="unstash"), self._like
            )

    def clear(self) -> tf.Operation:
        with tf.device(self.device):
            return tf.raw_ops.StageClear(dtypes=self._dtypes, shared_name=self._name)


class Channel:
    """Tensors on their way to another loop, first in, first out. Waiting on it holds no thread, and can be cancelled.

    With no tensors it carries only the news that the sender has got this far. A `capacity` of -1 is no limit.
    """

    def __init__(self, like: Sequence[Shaped], device: str, capacity: int = -1) -> None:
        self._like, self.device = like, host_of(device)
        self._dtypes = [model.dtype.base_dtype for model in like] or [tf.bool]
        with tf.init_scope(), tf.device(self.device):
            self._handle = self._make_queue(capacity)

    def _make_queue(self, capacity: int) -> tf.Tensor:
        return tf.raw_ops.FIFOQueueV2(component_types=self._dtypes, capacity=capacity, name="channel")

    def put(self, tensors: Sequence[tf.Tensor]) -> tf.Operation:
        with tf.device(self.device):
            return tf.raw_ops.QueueEnqueueV2(handle=self._handle, components=list(tensors) or [True], name="send")

    def get(self) -> List[tf.Tensor]:
        with tf.device(self.device):
            tensors = tf.raw_ops.QueueDequeueV2(handle=self._handle, component_types=self._dtypes, name="receive")
        return with_shapes(tensors, self._like)

    def size(self) -> tf.Tensor:
        with tf.device(self.device):
            return tf.raw_ops.QueueSizeV2(handle=self._handle)

    def clear(self) -> tf.Operation:
        def drop_one(left: tf.Tensor) -> tf.Tensor:
            with tf.control_dependencies(self.get()):
                return left - 1

        with tf.device(self.device):
            return tf.while_loop(lambda left: left > 0, drop_one, [self.size()], back_prop=False, name="clear").op


class DeviceChannel:
    """A channel on a device that has no queues. The tensors stay on it, and only tickets for them pass its host."""

    def __init__(self, like: Sequence[Shaped], device: str, capacity: int) -> None:
        self.device, self._stash, self._tickets = device, Stash(like, device), Channel([], device, capacity)

    def put(self, tensors: Sequence[tf.Tensor]) -> tf.Operation:
        with tf.control_dependencies([self._stash.put(tensors)]):
            return self._tickets.put([])

    def get(self) -> List[tf.Tensor]:
        with tf.control_dependencies(self._tickets.get()):
            return self._stash.get()

    def clear(self) -> tf.Operation:
        with tf.control_dependencies([self._stash.clear()]):
            return self._tickets.clear()


Fifo = Union[Stash, Channel, DeviceChannel]


def channel(like: Sequence[Shaped], device: str, capacity: int = -1) -> Fifo:
    kind = DeviceChannel if like and host_of(device) != device else Channel
    return kind(like, device, capacity)


class BatchQueue(Channel):
    """A channel that is filled and emptied many entries at a time. Entries of unequal size come out zero-padded."""

    def _make_queue(self, capacity: int) -> tf.Tensor:
        shapes = [model.shape for model in self._like]
        is_static = all(shape.is_fully_defined() for shape in shapes)
        make = tf.raw_ops.FIFOQueueV2 if is_static else tf.raw_ops.PaddingFIFOQueueV2
        return make(component_types=self._dtypes, shapes=shapes, capacity=capacity, name="queue")

    def put_many(self, tensors: Sequence[tf.Tensor]) -> tf.Operation:
        with tf.device(self.device):
            return tf.raw_ops.QueueEnqueueManyV2(handle=self._handle, components=list(tensors))

    def get_many(self, count: Integer) -> List[tf.Tensor]:
        with tf.device(self.device):
            tensors = tf.raw_ops.QueueDequeueManyV2(handle=self._handle, n=count, component_types=self._dtypes)
        for tensor, model in zip(tensors, self._like):
            tensor.set_shape(tf.TensorShape([None]).concatenate(model.shape))
        return list(tensors)

    def clear(self) -> tf.Operation:
        return self.get_many(self.size())[0].op


class Lock:
    def __init__(self, device: str) -> None:
        with tf.init_scope(), tf.device(host_of(device)):
            self._mutex = tf.raw_ops.MutexV2(shared_name=unique_name("lock"))

    def holding(self, build: Callable[[], List[Dependency]]) -> List[Dependency]:
        """Make the ops or tensors of `build` run under the lock. A run that fails lets go of it too."""
        with self._mutex.graph.colocate_with(self._mutex):  # a key cannot leave its process
            key = tf.raw_ops.MutexLock(mutex=self._mutex)
        with after([key]):
            results = build()
        with tf.control_dependencies(results), self._mutex.graph.colocate_with(self._mutex):
            released = tf.raw_ops.ConsumeMutexLock(mutex_lock=key)
        with tf.control_dependencies([released]):
            return [released if isinstance(one, tf.Operation) else tf.identity(one) for one in results]
