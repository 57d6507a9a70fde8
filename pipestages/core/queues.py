"""The infeed and outfeed queues, through which data enters a pipeline and results leave it."""

from typing import Any, Optional, Union

from pipestages.base.values import whole_number
from pipestages.core.backends import ENGINE, choose_backend, load_backend
from pipestages.core.options import OutfeedMode
from pipestages.core.spec import checked_switch
from pipestages.tfcompat import tf


class InfeedQueue:
    """A pipeline's input: one element of a dataset for each micro-batch. Pipelines that share it share its position.

    Args:
        dataset: a `tf.data.Dataset`. A tuple element is spread over the first stage's arguments, a dict by keyword.
        device_ordinal: on IPUs, the number of the TensorFlow device that it feeds.
        prefetch_depth: how many elements to have ready, at most 255. None is 3.
        read_on_workers: whether a cluster's replicas read their own share. With None they do where that is known to
            give the same elements; True says that every host has the dataset's files.
        optimise_latency: on IPUs, favour the latency of small transfers.
        backend: "engine" or "graphcore". None chooses as `pipeline()` does.

    Example:
        >>> import pipestages as ps
        >>> import tensorflow.compat.v1 as tf
        >>> dataset = tf.data.Dataset.from_tensor_slices({"x": [1, 2], "y": [10, 20]})
        >>> infeed, outfeed = ps.InfeedQueue(dataset), ps.OutfeedQueue()
        >>> op = ps.pipeline([lambda y, x: y - x], 2, infeed_queue=infeed, outfeed_queue=outfeed)
        >>> with ps.Session() as session:
        ...     session.run(infeed.initializer)
        ...     session.run(op)
        ...     session.run(outfeed.dequeue())[0].tolist()
        [9, 18]
    """

    def __init__(
        self,
        dataset: tf.data.Dataset,
        *,
        device_ordinal: int = 0,
        prefetch_depth: Optional[int] = None,
        read_on_workers: Optional[bool] = None,
        optimise_latency: bool = False,
        backend: Optional[str] = None,
    ) -> None:
        if not hasattr(dataset, "element_spec"):
            raise TypeError(f"InfeedQueue takes a tf.data.Dataset, not {type(dataset).__name__}.")
        if prefetch_depth and not 0 < prefetch_depth <= 255:
            raise ValueError(f"prefetch_depth must be greater than zero and at most 255, not {prefetch_depth}.")
        read_on_workers = checked_switch("read_on_workers", read_on_workers)
        self.backend = choose_backend(backend)
        self.native = load_backend(self.backend).Infeed(
            dataset,
            device_ordinal=whole_number("device_ordinal", device_ordinal, 0),
            prefetch_depth=prefetch_depth or None,
            optimise_latency=optimise_latency,
            **({"read_on_workers": read_on_workers} if self.backend == ENGINE else {}),
        )

    @property
    def initializer(self) -> tf.Operation:
        """The op that starts the dataset from its first element. Run it before the pipeline."""
        return self.native.initializer

    @property
    def deleter(self) -> tf.Operation:
        """The op that frees the dataset's iterator, until the initializer runs again."""
        return self.native.deleter


class OutfeedQueue:
    """A pipeline's output: it collects results on the host until they are dequeued.

    Args:
        outfeed_mode: an `OutfeedMode` or its name. None is `ALL`.
        device_ordinal: on IPUs, the number of the TensorFlow device that writes to it.
        buffer_depth: on IPUs, how many entries the device may buffer. None is the SDK's default.
        optimise_latency: on IPUs, favour the latency of small transfers.
        backend: "engine" or "graphcore". None chooses as `pipeline()` does.

    Example:
        >>> import pipestages as ps
        >>> import tensorflow.compat.v1 as tf
        >>> infeed, newest = ps.InfeedQueue(tf.data.Dataset.range(4)), ps.OutfeedQueue(ps.OutfeedMode.LAST)
        >>> op = ps.pipeline([tf.square], 4, infeed_queue=infeed, outfeed_queue=newest)
        >>> with ps.Session() as session:
        ...     session.run(infeed.initializer)
        ...     session.run(op)
        ...     print(*session.run(newest.dequeue()))
        9
    """

    def __init__(
        self,
        outfeed_mode: Union[OutfeedMode, str, None] = None,
        *,
        device_ordinal: int = 0,
        buffer_depth: Optional[int] = None,
        optimise_latency: bool = False,
        backend: Optional[str] = None,
    ) -> None:
        self.outfeed_mode = OutfeedMode.ALL if outfeed_mode is None else OutfeedMode.parse(outfeed_mode)
        self.backend = choose_backend(backend)
        self.native = load_backend(self.backend).Outfeed(
            self.outfeed_mode,
            device_ordinal=whole_number("device_ordinal", device_ordinal, 0),
            buffer_depth=None if buffer_depth is None else whole_number("buffer_depth", buffer_depth, 1),
            optimise_latency=optimise_latency,
        )

    def enqueue(self, tensors: Any) -> tf.Operation:
        """Add an entry: once per micro-batch if a stage calls this, and once per step if `apply_gradients` does.

        Args:
            tensors: any nest of tensors.
        """
        return self.native.enqueue(tensors)

    def dequeue(self, wait_for_completion: bool = False) -> Any:
        """The queue's entries, as tensors that empty it when they are run. They are nested as they were enqueued.

        Each is `[entries, replicas, ...]`, without the first axis in mode LAST and without the second for one replica.

        Args:
            wait_for_completion: first let a run that another thread has started come to its end.
        """
        return self.native.dequeue(wait_for_completion)

    @property
    def enqueued(self) -> bool:
        """Whether anything in the default graph writes to this queue."""
        return self.native.enqueued

    @property
    def deleter(self) -> tf.Operation:
        """The op that discards the entries."""
        return self.native.deleter
