"""How data enters a pipeline and how results leave it."""

from typing import Any, Optional

from pipestages.base.values import whole_number
from pipestages.core.backends import ENGINE, choose_backend, load_backend
from pipestages.core.options import OutfeedMode
from pipestages.core.spec import checked_switch
from pipestages.tfcompat import tf


class InfeedQueue:
    """Gives a pipeline one element of `dataset` for each micro-batch. Pipelines that share it share its position.

    Args:
        dataset: a `tf.data.Dataset`. A tuple element is spread over the first stage's arguments, a dict by keyword.
        device_ordinal, optimise_latency: for IPUs.
        prefetch_depth: how many elements to have ready, 3 by default.
        read_on_workers: whether a cluster's replicas read their own share. By default they do where that is known to
            give the same elements; True says that every host has the dataset's files.
        backend: "engine" or "graphcore"; by default the one that is installed.
    """

    def __init__(
        self,
        dataset: Any,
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
        """Starts the dataset from the top."""
        return self.native.initializer

    @property
    def deleter(self) -> tf.Operation:
        """Frees the iterator, until the initializer runs again."""
        return self.native.deleter


class OutfeedQueue:
    """Collects results on the host until they are dequeued.

    Args:
        outfeed_mode: `OutfeedMode.ALL` (the default) keeps every entry, `LAST` only the newest.
        device_ordinal, buffer_depth, optimise_latency: for IPUs.
        backend: "engine" or "graphcore"; by default the one that is installed.
    """

    def __init__(
        self,
        outfeed_mode: Any = None,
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
        """Add any nest of tensors: once per micro-batch from a stage, once per step from `apply_gradients`."""
        return self.native.enqueue(tensors)

    def dequeue(self, wait_for_completion: bool = False) -> Any:
        """Tensors, nested as they were enqueued, that empty the queue when they are run.

        Each is `[entries, replicas, ...]`, without the first axis in mode LAST and without the second for one replica.
        `wait_for_completion` first lets a run that another thread has started come to its end.
        """
        return self.native.dequeue(wait_for_completion)

    @property
    def enqueued(self) -> bool:
        """Whether anything in the default graph writes to this queue."""
        return self.native.enqueued

    @property
    def deleter(self) -> tf.Operation:
        """Discards the entries."""
        return self.native.deleter
