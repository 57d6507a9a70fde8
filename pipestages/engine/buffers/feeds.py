"""The engine's infeed and outfeed."""

from typing import Any, List, Mapping, Optional, Sequence

from pipestages import tfcompat
from pipestages.base.notices import report_once
from pipestages.cluster import current, host_device, is_one_machine
from pipestages.cluster.recipes import prepare_workers, recipes_among
from pipestages.core.options import OutfeedMode
from pipestages.engine.buffers.packing import Packing
from pipestages.engine.devices import remote_datasets
from pipestages.engine.trace import marks
from pipestages.errors import UserError
from pipestages.graph.device_names import host_of, worker_of
from pipestages.graph.storage import BatchQueue, Lock, RawVariable
from pipestages.tfcompat import nest, tf

RUN_LOCKS = ("pipestages", "locks")  # the collection of the locks that pipelines hold while they run


def _report_hints(queue: str, hints: Mapping[str, object]) -> None:
    for name in sorted(name for name, value in hints.items() if value):
        report_once(f"{queue}'s {name} is for IPUs, and has no effect on this back end.")


class Reader:
    """An iterator, on one device."""

    def __init__(self, dataset: tf.data.Dataset, device: str) -> None:
        self.device, self._dataset = device, dataset
        with tf.device(device), tf.name_scope("infeed"):
            self._iterator = tf.data.make_initializable_iterator(tfcompat.without_autotuner(dataset))
        self.initializer = self._iterator.initializer

    def deleter(self) -> tf.Operation:
        with tf.device(self.device):
            return self._iterator.make_initializer(self._dataset.take(0))

    def next_element(self) -> List[tf.Tensor]:
        return nest.flatten(self._iterator.get_next())


class Infeed:
    """The chief reads the dataset, unless the first pipeline has copies on several workers that can read their own."""

    def __init__(
        self,
        dataset: tf.data.Dataset,
        prefetch_depth: Optional[int],
        read_on_workers: Optional[bool] = None,
        **hints: Any,
    ) -> None:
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
        self.is_batched = any("Batch" in op.type for op in remote_datasets.dataset_ops(dataset))
        self._dataset, self._readers = dataset, [Reader(dataset, host_device())]
        self._initializer = self._readers[0].initializer
        self._read_on_workers, self._is_settled = read_on_workers, False

    @property
    def initializer(self) -> tf.Operation:
        self._is_settled = True  # the caller's op would not start readers that are made later
        return self._initializer

    @property
    def deleter(self) -> tf.Operation:
        self._is_settled = True
        return tf.group([reader.deleter() for reader in self._readers])

    def readers(self, devices: Sequence[str]) -> List[Reader]:
        """One reader for each of the copies whose first stages are on `devices`, or else one for all."""
        hosts = [host_of(device) for device in devices]
        if len(self._readers) == 1 and len(set(map(worker_of, hosts))) > 1 and self._should_rebuild(hosts):
            self._rebuild_on(hosts)
        self._is_settled = True
        if len(self._readers) > 1 and hosts != [reader.device for reader in self._readers]:
            raise ValueError(
                "An earlier pipeline's replicas read this infeed on their own workers, so one with other replicas or "
                "devices cannot share its position. Make the InfeedQueue with read_on_workers=False, or make another."
            )
        return self._readers

    def _should_rebuild(self, hosts: Sequence[str]) -> bool:
        if self._read_on_workers is False:
            return False
        obstacle = self._obstacle(hosts)
        if obstacle and self._read_on_workers:
            raise UserError(f"With read_on_workers=True replicas must read the infeed themselves, but {obstacle}.")
        if obstacle:
            report_once(f"The chief reads the data of all replicas and sends it to them, since {obstacle}.")
        return not obstacle

    def _obstacle(self, hosts: Sequence[str]) -> Optional[str]:
        if self._is_settled:
            return "the infeed's initializer or another pipeline came first"
        if not remote_datasets.can_rebuild(self._dataset):
            return remote_datasets.CONDITIONS
        if not self._read_on_workers and not is_one_machine() and remote_datasets.reads_files(self._dataset):
            return "the other hosts may lack its files. If they have them, set read_on_workers"
        recipes = recipes_among(remote_datasets.dataset_ops(self._dataset))
        return prepare_workers(current(), recipes, hosts) if recipes else None

    def _rebuild_on(self, devices: Sequence[str]) -> None:
        self._readers = []
        with tf.init_scope():
            for index, device in enumerate(devices):
                with tf.device(device):
                    self._readers.append(Reader(remote_datasets.shard_of(self._dataset, len(devices), index), device))
            self._initializer = tf.group([reader.initializer for reader in self._readers])


class Store:
    """An outfeed's entries in one graph. It is locked, or one thread might wait for entries that another has taken."""

    def __init__(self, structure: Any, tensors: Sequence[tf.Tensor], replicas: int, mode: OutfeedMode) -> None:
        self.structure, self.mode, self.packing = structure, mode, Packing(tensors)
        self._queue, self._lock = (
            BatchQueue(self.packing.specs([replicas] if replicas > 1 else []), host_device()),
            Lock(host_device()),
        )

    def publish(self, entries: Sequence[tf.Tensor]) -> tf.Operation:
        """Append packed entries, stacked on a first axis."""
        if self.mode is OutfeedMode.ALL:
            return self._queue.put_many(entries)

        def replace() -> List[tf.Operation]:
            with tf.control_dependencies([self._queue.clear()]):
                return [self._queue.put_many(entries)]

        with tf.control_dependencies(entries):
            return tf.group(self._lock.holding(replace))

    def take(self) -> Any:
        def take_all() -> List[tf.Tensor]:
            size = self._queue.size()
            return self._queue.get_many(size if self.mode is OutfeedMode.ALL else _require_entry(size))

        tensors = self.packing.unpack(self._lock.holding(take_all))
        return nest.pack_sequence_as(
            self.structure, tensors if self.mode is OutfeedMode.ALL else [t[-1] for t in tensors]
        )

    def clear(self) -> tf.Operation:
        return tf.group(self._lock.holding(lambda: [self._queue.clear()]))


def _require_entry(size: tf.Tensor) -> tf.Tensor:
    # Callers expect a FailedPreconditionError. Reading a variable that was never set gives one, and quotes its name.
    with tf.name_scope(None):
        unset = RawVariable("Trying to get the last value from an empty outfeed queue", tf.int32, [], host_device())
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

    def enqueue(self, structure: Any, accumulate: bool = False, expects_padding: bool = False) -> tf.Operation:
        if self.enqueued:
            raise ValueError("An outfeed can only be enqueued once in a graph. Make another OutfeedQueue.")
        if any(value is None for value in nest.flatten(structure)):
            raise ValueError(f"An outfeed takes tensors, but there is a None in {structure}.")
        tensors = [tf.identity(value) for value in nest.flatten(structure)]  # rewrites then reach these too
        if accumulate and any(tensor.dtype in (tf.bool, tf.string) for tensor in tensors):
            raise TypeError(f"accumulate_outfeed can only sum numbers. Cast or hide the others in {structure}.")
        if not tensors:
            raise ValueError("There is nothing to enqueue: the outfeed was given no tensors.")
        is_padded = any(t.shape.rank and not t.shape.is_fully_defined() for t in tensors)
        if self.mode is OutfeedMode.ALL and is_padded and not expects_padding:
            report_once("An outfeed tensor has no fixed shape. Entries that differ in size are padded with zeros.")
        context = marks.current_trace()
        if context is not None and tf.get_default_graph() is not context.graph:
            raise ValueError(
                "A stage cannot enqueue inside a conditional, a loop or a tf.function. Enqueue its result."
            )
        store = Store(
            nest.map_structure(lambda _: None, structure), tensors, context.replicas if context else 1, self.mode
        )
        with tf.init_scope():
            tf.add_to_collection(self, store)
        if context is None:
            return store.publish([tensor[None] for tensor in store.packing.pack(tensors)])
        context.enqueues.append(marks.Enqueue(store, tf.no_op("enqueue"), tuple(tensors), accumulate))
        return context.enqueues[-1].op

    def dequeue(self, wait_for_completion: bool) -> Any:
        store = self._required_store()
        locks = tf.get_collection(RUN_LOCKS) if wait_for_completion else []
        with tf.name_scope("dequeue"), tf.device(host_device()):
            finished = [op for lock in locks for op in lock.holding(lambda: [tf.no_op()])]
            with tf.control_dependencies(finished):
                return store.take()

    @property
    def deleter(self) -> tf.Operation:
        return self._required_store().clear()

    def _required_store(self) -> Store:
        store = self._store()
        if store is None:
            raise ValueError("This outfeed has not been enqueued in this graph. Build the pipeline, then dequeue.")
        return store
