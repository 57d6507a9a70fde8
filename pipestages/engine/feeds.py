"""The engine's infeed and outfeed."""

from typing import Any, List, Optional, Sequence

from pipestages.engine import marks
from pipestages.engine.registry import built_pipelines
from pipestages.engine.storage import Pile, Scratch
from pipestages.notices import report_once
from pipestages.options import OutfeedMode
from pipestages.tfcompat import nest, tf

HOST = "/device:CPU:0"


def _report_hints(queue: str, hints: Any) -> None:
    for name in sorted(name for name, value in hints.items() if value):
        report_once(f"{queue}'s {name} is for IPUs, and has no effect on this back end.")


class Infeed:
    def __init__(self, dataset: Any, prefetch_depth: Optional[int], **hints: Any) -> None:
        if tf.executing_eagerly():
            raise ValueError(
                "pipestages builds graphs. Make the dataset, the queues and the pipeline inside "
                "`with tf.Graph().as_default():`, or call tf.compat.v1.disable_eager_execution() first."
            )
        _report_hints("InfeedQueue", hints)
        self.prefetch_depth = prefetch_depth or 3
        self.element_spec = dataset.element_spec
        for spec in nest.flatten(self.element_spec):
            if not isinstance(spec, tf.TensorSpec):
                raise TypeError(
                    f"An infeed carries dense tensors, but the dataset gives {spec}. Convert it in a map()."
                )
        with tf.device(HOST), tf.name_scope("infeed"):
            self._dataset = dataset
            self._iterator = tf.data.make_initializable_iterator(dataset)
        self.initializer = self._iterator.initializer

    @property
    def deleter(self) -> tf.Operation:
        with tf.device(HOST):
            return self._iterator.make_initializer(self._dataset.take(0))

    def next_element(self) -> List[tf.Tensor]:
        return nest.flatten(self._iterator.get_next())


class Packing:
    """Turns entries into tensors of known rank, as a `Pile` needs: one of unknown rank goes flat, beside its shape."""

    def __init__(self, like: Sequence[Any]) -> None:
        self.size = len(like)
        self._is_ranked = [model.shape.rank is not None for model in like]
        self._dtypes = [model.dtype.base_dtype for model in like]
        self._shapes = [
            model.shape if ranked else tf.TensorShape([None]) for model, ranked in zip(like, self._is_ranked)
        ]

    def specs(self, leading: Sequence[int] = ()) -> List[tf.TensorSpec]:
        pairs = list(zip(self._shapes, self._dtypes)) + [([None], tf.int32)] * self._is_ranked.count(False)
        return [tf.TensorSpec(tf.TensorShape(leading).concatenate(shape), dtype) for shape, dtype in pairs]

    def pack(self, tensors: Sequence[tf.Tensor]) -> List[tf.Tensor]:
        pairs = list(zip(tensors, self._is_ranked))
        values = [tensor if ranked else tf.reshape(tensor, [-1]) for tensor, ranked in pairs]
        return values + [tf.shape(tensor) for tensor, ranked in pairs if not ranked]

    def unpack(self, packed: Sequence[tf.Tensor]) -> List[tf.Tensor]:
        """The inverse of `pack`, under any leading axes."""
        shapes = iter(packed[self.size :])
        return [value if ranked else _unflatten(value, next(shapes)) for value, ranked in zip(packed, self._is_ranked)]


def _unflatten(values: tf.Tensor, shapes: tf.Tensor) -> tf.Tensor:
    shape = tf.reduce_max(shapes, axis=list(range(shapes.shape.rank - 1)))
    message = (
        "Entries of unknown rank differ in shape, so they cannot be stacked. Give the tensor a rank with set_shape."
    )
    with tf.control_dependencies([tf.Assert(tf.reduce_all(tf.equal(shapes, shape)), [message])]):
        return tf.reshape(values, tf.concat([tf.shape(values)[:-1], shape], 0))


class Store:
    """An outfeed's entries in one graph."""

    def __init__(self, structure: Any, tensors: Sequence[tf.Tensor], replicas: int, mode: OutfeedMode) -> None:
        self.structure, self.mode, self.packing = structure, mode, Packing(tensors)
        self.pile = Pile(self.packing.specs([replicas] if replicas > 1 else []), HOST)

    def publish(self, entries: Sequence[tf.Tensor]) -> tf.Operation:
        """Append packed entries, stacked on a first axis."""
        with tf.control_dependencies([self.pile.clear()] if self.mode is OutfeedMode.LAST else []):
            return self.pile.put_many(entries)

    def take(self) -> Any:
        size = self.pile.size()
        if self.mode is OutfeedMode.LAST:
            size = _require_entry(size)
        tensors = self.packing.unpack(self.pile.get_many(size))
        return nest.pack_sequence_as(
            self.structure, tensors if self.mode is OutfeedMode.ALL else [t[-1] for t in tensors]
        )


def _require_entry(size: tf.Tensor) -> tf.Tensor:
    # Callers expect a FailedPreconditionError. Reading a variable that was never set gives one, and quotes its name.
    with tf.name_scope(None):
        unset = Scratch("Trying to get the last value from an empty outfeed queue", tf.int32, [], HOST)
    return tf.cond(size > 0, lambda: size, unset.read)


class Outfeed:
    def __init__(self, mode: OutfeedMode, **hints: Any) -> None:
        _report_hints("OutfeedQueue", hints)
        self.mode = mode

    def _store(self) -> Optional[Store]:
        # Kept in the graph, so that a queue which outlives its graphs does not keep them alive.
        with tf.init_scope():
            return next(iter(tf.get_collection(self)), None)

    @property
    def enqueued(self) -> bool:
        return self._store() is not None

    def enqueue(self, structure: Any, accumulate: bool = False) -> tf.Operation:
        if self.enqueued:
            raise ValueError("An outfeed can only be enqueued once in a graph. Make another OutfeedQueue.")
        tensors = [tf.convert_to_tensor(value) for value in nest.flatten(structure)]
        if not tensors:
            raise ValueError("There is nothing to enqueue: the outfeed was given no tensors.")
        if self.mode is OutfeedMode.ALL and any(t.shape.rank and not t.shape.is_fully_defined() for t in tensors):
            report_once("An outfeed tensor has no fixed shape. Entries that differ in size are padded with zeros.")
        notes = marks.current_notes()
        if notes is not None and tf.get_default_graph() is not notes.graph:
            raise ValueError(
                "A stage cannot enqueue inside a conditional, a loop or a tf.function. Enqueue its result."
            )
        store = Store(nest.map_structure(lambda _: None, structure), tensors, notes.replicas if notes else 1, self.mode)
        with tf.init_scope():
            tf.add_to_collection(self, store)
        if notes is None:
            return store.publish([tensor[None] for tensor in store.packing.pack(tensors)])
        notes.enqueues.append(marks.Enqueue(store, tf.no_op("enqueue"), tuple(tensors), accumulate))
        return notes.enqueues[-1].op

    def dequeue(self, wait_for_completion: bool) -> Any:
        store = self._required_store()
        locks = [built.lock for built in built_pipelines(tf.get_default_graph())] if wait_for_completion else []
        with tf.name_scope("dequeue"), tf.device(HOST):
            finished = [lock.release(lock.acquire()) for lock in locks]
            with tf.control_dependencies(finished):
                return store.take()

    @property
    def deleter(self) -> tf.Operation:
        return self._required_store().pile.clear()

    def _required_store(self) -> Store:
        store = self._store()
        if store is None:
            raise ValueError("This outfeed has not been enqueued in this graph. Build the pipeline, then dequeue.")
        return store
