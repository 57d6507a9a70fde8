"""The vendor's infeed and outfeed queues."""

import itertools
from typing import Any, Callable, Optional

from pipestages.core.options import OutfeedMode
from pipestages.errors import UserError
from pipestages.graphcore import sdk
from pipestages.graphcore.ops import current_tracing
from pipestages.graphcore.system import settings
from pipestages.portability.finding import refuse
from pipestages.portability.values import feed_findings
from pipestages.tfcompat import nest, tf

_HOST = "/device:CPU:0"
_numbers = itertools.count()


class _Queue:
    """Holds the vendor's queue. Where that must know the replicas, it is made again once a pipeline has said."""

    def __init__(self, symbol: str, device_ordinal: int, **keywords: Any) -> None:
        self.device_ordinal = device_ordinal
        self._symbol, self._keywords = symbol, dict(keywords, device_ordinal=device_ordinal)
        self._replicas, self._is_used = 1, False
        self._queue = self._make()

    def for_replicas(self, replicas: int) -> Any:
        """The vendor's queue, for a pipeline with so many replicas."""
        if replicas != self._replicas and sdk.queues_need_replicas():
            if self._is_used:
                raise UserError(
                    f"Before Graphcore's SDK 2.1 a queue serves one number of replicas. This {self._symbol} is already "
                    f"in use for {self._replicas}, and the pipeline has {replicas}. Give the pipeline a queue of its "
                    "own, and take the queue's initializer after pipeline()."
                )
            self._replicas = replicas
            self._queue = self._make()
        return self._used()

    @property
    def deleter(self) -> tf.Operation:
        return self._used().deleter

    def _used(self) -> Any:
        self._is_used = True
        return self._queue

    def _make(self) -> Any:
        keywords = dict(self._keywords)
        name = sdk.parameters(sdk.get(self._symbol)).get("feed_name")
        if name is not None and name.default is name.empty:
            keywords["feed_name"] = f"pipestages_{next(_numbers)}"  # unique in the process, which the state belongs to
        if sdk.queues_need_replicas():
            keywords["replication_factor"] = self._replicas
        with tf.init_scope(), tf.device(_HOST):
            return sdk.call(self._symbol, **keywords)


class Infeed(_Queue):
    def __init__(
        self, dataset: tf.data.Dataset, device_ordinal: int, prefetch_depth: Optional[int], optimise_latency: bool
    ) -> None:
        refuse(feed_findings("the infeed", nest.flatten(dataset.element_spec)))
        super().__init__(
            "IPUInfeedQueue",
            device_ordinal,
            dataset=dataset,
            prefetch_depth=prefetch_depth or settings().get("prefetch_depth") or None,
            optimise_latency=optimise_latency or None,
        )
        self._initializer: Optional[tf.Operation] = None

    @property
    def initializer(self) -> tf.Operation:
        if self._initializer is None:  # the vendor's property can be read only once
            self._initializer = self._used().initializer
        return self._initializer


class Outfeed(_Queue):
    def __init__(
        self, mode: OutfeedMode, device_ordinal: int, buffer_depth: Optional[int] = None, optimise_latency: bool = False
    ) -> None:
        super().__init__(
            "IPUOutfeedQueue",
            device_ordinal,
            outfeed_mode=sdk.get("IPUOutfeedMode")[mode.name],
            buffer_depth=buffer_depth,
            optimise_latency=optimise_latency or None,
        )

    def finish_with(self, finish: Callable[[Any], Any]) -> None:
        """Pass what is dequeued through `finish`, which does on the host what this release cannot on the device."""
        tf.add_to_collection(self, finish)  # the same queue may serve another pipeline in another graph

    @property
    def enqueued(self) -> bool:
        return self._queue.enqueued

    def enqueue(self, tensors: Any) -> tf.Operation:
        pipeline = current_tracing()
        return self.for_replicas(pipeline.replicas if pipeline else self._replicas).enqueue(tensors)

    def dequeue(self, wait_for_completion: bool) -> Any:
        dequeue = self._queue.dequeue
        # The keyword came when the launch of a computation became asynchronous. Since then, a control dependency on
        # the pipeline no longer waits for its outfeed.
        if "wait_for_completion" in sdk.parameters(dequeue) and tf.no_op().control_inputs:
            wait_for_completion = True
        keywords = sdk.accepted(dequeue, {"wait_for_completion": wait_for_completion or None})
        with tf.device(_HOST):
            entries = dequeue(**keywords)
            for finish in tf.get_collection(self):
                entries = finish(entries)
        return entries
