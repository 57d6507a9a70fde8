"""The queues of an eager program. They outlive each `tf.function`, so one is an iterator, and the other is Python's."""

import collections
import functools
import threading
from typing import Any, Deque, Iterator, List, Optional, Sequence

import numpy as np

from ipu_compat import limits
from ipu_compat.emulation.computation import fail
from ipu_compat.tf2 import replicas
from ipu_compat.vendor.pipelines import queues
from pipestages import engine
from pipestages.base.values import whole_number
from pipestages.core.options import OutfeedMode
from pipestages.core.plain import element_arguments
from pipestages.tfcompat import nest, tf


class IPUInfeedQueue:
    """An iterator over a dataset. The other arguments tune an IPU's transfers."""

    def __init__(
        self,
        dataset: Any,
        device_ordinal: int = 0,
        prefetch_depth: Optional[int] = None,
        optimise_latency: bool = False,
    ) -> None:
        if not hasattr(dataset, "element_spec"):
            raise TypeError(f"IPUInfeedQueue takes a tf.data.Dataset, not {type(dataset).__name__}.")
        whole_number("device_ordinal", device_ordinal, 0)
        if prefetch_depth and not 0 < prefetch_depth <= 255:
            raise ValueError(f"prefetch_depth must be greater than zero and at most 255, not {prefetch_depth}.")
        queues.require_static_shapes(dataset)
        self.dataset, self.element_spec = dataset, dataset.element_spec
        self._gave_initializer = self.dequeued = False
        self.iterator = iter(dataset)

    @property
    def initializer(self) -> None:
        """Reading this starts the dataset from its first element."""
        if self._gave_initializer:
            limits.refuse(ValueError, "The IPUInfeedQueue `initializer` function can only be accessed once.")
        if self._gave_initializer or self.dequeued:  # in place, since traced functions hold the iterator
            dataset = tf.data.experimental.to_variant(self.dataset)
            tf.raw_ops.MakeIterator(dataset=dataset, iterator=self.iterator._iterator_resource)
        self._gave_initializer = True

    @property
    def deleter(self) -> None:
        """The iterator is freed with the queue."""

    @property
    def number_of_tuple_elements(self) -> int:
        return sum(map(len, element_arguments(self.element_spec)))

    def __iter__(self) -> "IPUInfeedQueue":
        return self

    def __next__(self) -> Any:
        return next(iterator_of(self))

    _dequeue = __next__


def iterator_of(queue: Any) -> Any:
    """In a strategy's scope, the iterator of a dataset is an infeed too."""
    if isinstance(queue, IPUInfeedQueue):
        queue.dequeued = True
        return queue.iterator
    if not hasattr(queue, "get_next_as_optional"):
        raise TypeError(f"infeed_queue is not an instance of IPUInfeedQueue, but of {type(queue).__name__}.")
    return queue


class IPUOutfeedQueue:
    """Keeps what each replica enqueues, for any thread to take. The other arguments tune an IPU's transfers."""

    def __init__(
        self,
        outfeed_mode: Optional[OutfeedMode] = None,
        device_ordinal: int = 0,
        buffer_depth: int = 3,
        optimise_latency: bool = False,
    ) -> None:
        if not (outfeed_mode is None or isinstance(outfeed_mode, OutfeedMode)):
            raise ValueError(f"Expected `outfeed_mode` value to be of `IPUOutfeedMode` type, not {outfeed_mode!r}.")
        whole_number("device_ordinal", device_ordinal, 0)
        whole_number("buffer_depth", buffer_depth, 1)
        self.outfeed_mode = OutfeedMode.ALL if outfeed_mode is None else outfeed_mode
        self._store = _Store(self.outfeed_mode)
        self._specs: Any = None

    @property
    def enqueued(self) -> bool:
        return self._specs is not None

    @property
    def deleter(self) -> None:
        self._store.take(None)

    def enqueue(self, tensors: Any) -> Any:
        replicas.require_one("writes to an outfeed")
        context = engine.current_trace()
        count = context.replicas if context else 1
        values = nest.map_structure(lambda value: tf.convert_to_tensor(value)[None], tensors)
        return self.enqueue_many(values, count, engine.replica_index() if count > 1 else 0)

    def enqueue_many(self, stacks: Any, count: int, first: Any = 0) -> Any:
        """Entries along the first axis, which belong to `count` replicas in turn."""
        specs = nest.map_structure(lambda stack: tf.TensorSpec(stack.shape[1:], stack.dtype), stacks)
        if self._specs is not None and _kind(specs) != _kind(self._specs):
            raise ValueError(
                f"This queue has been enqueued with {self._specs}, so it cannot take {specs}. Use another."
            )
        self._specs = specs
        return tf.numpy_function(functools.partial(self._store.put, count), [first, *nest.flatten(stacks)], [])

    def dequeue(self, wait_for_completion: bool = False) -> Any:
        """Tensors of the shape [entries, replicas, ...], without the first in mode LAST or the second for one."""
        if self._specs is None:
            raise ValueError("Trying to dequeue an outfeed which has not been enqueued.")
        specs = nest.flatten(self._specs)
        if tf.executing_eagerly():
            arrays = self._stacked(specs)
            return nest.pack_sequence_as(self._specs, [tf.constant(a, s.dtype) for a, s in zip(arrays, specs)])
        stacks = tf.numpy_function(lambda: self._stacked(specs), [], [spec.dtype for spec in specs])
        return nest.pack_sequence_as(self._specs, nest.flatten(stacks))

    def __iter__(self) -> Iterator[Any]:
        """Takes the entries one by one, until there are none."""
        for (entry,) in iter(lambda: self._store.take(1) or None, None):
            yield nest.pack_sequence_as(self._specs, list(map(tf.constant, entry)))

    def _stacked(self, specs: Sequence[tf.TensorSpec]) -> List[np.ndarray]:
        entries = self._store.take(None)
        if self.outfeed_mode is OutfeedMode.LAST:
            if not entries:
                fail(tf.errors.FailedPreconditionError, "Trying to get the last value from an empty outfeed queue.")
            return entries[0]
        if entries:
            return [np.stack(column) for column in zip(*entries)]
        start = [0, *([self._store.replicas] if self._store.replicas > 1 else [])]
        return [np.zeros(start + [size or 0 for size in spec.shape], spec.dtype.as_numpy_dtype) for spec in specs]


class _Store:
    """An entry is whole once each replica has put its part."""

    def __init__(self, mode: OutfeedMode) -> None:
        self._whole: Deque[List[np.ndarray]] = collections.deque(maxlen=1 if mode is OutfeedMode.LAST else None)
        self._parts: Any = collections.defaultdict(collections.deque)
        self._lock, self.replicas = threading.Lock(), 1

    def put(self, count: int, first: int, *stacks: np.ndarray) -> None:
        with self._lock:
            self.replicas, waiting = count, [self._parts[count, replica] for replica in range(count)]
            for index in range(len(stacks[0]) if stacks else 0):
                waiting[(first + index) % count].append([stack[index, ...].copy() for stack in stacks])
            while all(waiting):
                parts = [own.popleft() for own in waiting]
                self._whole.append(parts[0] if count == 1 else [np.stack(column) for column in zip(*parts)])

    def take(self, most: Optional[int]) -> List[List[np.ndarray]]:
        with self._lock:
            return [self._whole.popleft() for _ in range(min(len(self._whole), most or len(self._whole)))]


def _kind(specs: Any) -> str:
    return repr(nest.map_structure(lambda spec: (spec.dtype, spec.shape.rank), specs))
