"""Runs a pipeline, call after call. The run loop and the estimators do so through this.

What happens between two calls, such as hooks, callbacks, progress and checkpoints, is the caller's.
"""

import contextlib
from typing import Any, Callable, Mapping, Optional

from pipestages.core.queues import InfeedQueue, OutfeedQueue
from pipestages.session import Session
from pipestages.tfcompat import tf

Feed = Optional[Mapping[tf.Tensor, Any]]


class EndOfData(tf.errors.OutOfRangeError):
    """The dataset ended during a call.

    Attributes:
        outputs: what the call's complete steps had outfed.
    """

    def __init__(self, error: tf.errors.OutOfRangeError, outputs: Any) -> None:
        super().__init__(error.node_def, error.op, error.message)
        self.outputs = outputs


class Driver:
    """A pipeline in the default graph, between an infeed and an outfeed of its own.

    Args:
        build: `pipeline()` with every argument bound but `infeed_queue` and `outfeed_queue`.
        infeed: the data. Several drivers may share it.
        device_ordinal: as for `OutfeedQueue`.

    Attributes:
        op: what `build` returned.
        initializer: starts the dataset from the top.
        outputs: what one call outfeeds. Fetching them runs the pipeline, so a call is one trip into TensorFlow.
    """

    def __init__(self, build: Callable[..., tf.Operation], infeed: InfeedQueue, device_ordinal: int = 0) -> None:
        outfeed = OutfeedQueue(device_ordinal=device_ordinal, backend=infeed.backend)
        self.op = build(infeed_queue=infeed, outfeed_queue=outfeed)
        self.initializer = infeed.initializer
        with tf.control_dependencies([self.op]):
            self.outputs = outfeed.dequeue()
        self._leftovers = outfeed.dequeue()

    def open(
        self, restore: Callable[[Session], int], target: str = "", config: Optional[tf.ConfigProto] = None
    ) -> Session:
        """A new session, ready for `call`. `restore` sets its variables, and returns how many steps they have had."""
        with contextlib.ExitStack() as unless_ready:
            session = Session(target, config=config)
            unless_ready.callback(session.close)
            self.start(session, restore(session))
            unless_ready.pop_all()
        return session

    def start(self, session: Session, step: int, feed: Feed = None) -> None:
        """Starts the dataset, which may need `feed`, and has random ops draw as they would after `step` steps."""
        session.run(self.initializer, feed)
        session.set_step(step)

    def call(
        self, session: tf.Session, feed: Feed = None, fetches: Any = None, run: Optional[Callable[..., Any]] = None
    ) -> Any:
        """Runs the pipeline once, and returns `outputs`, or else `fetches`, which are computed from them.

        `run` takes the place of `session.run`, for a monitored session around `session`. Raises `EndOfData`.
        """
        try:
            return (run or session.run)(self.outputs if fetches is None else fetches, feed)
        except tf.errors.OutOfRangeError as error:
            raise EndOfData(error, self.drain(session)) from None

    def drain(self, session: tf.Session) -> Any:
        """Empties the outfeed without running the pipeline, and returns what a failed call had left in it."""
        return session.run(self._leftovers)
