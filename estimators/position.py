"""Where training stands in its dataset, so that the next call, or a restarted job, carries on from there."""

from dataclasses import dataclass
from typing import Any, Optional

from pipestages.cluster import host_device
from pipestages.tfcompat import tf


@dataclass(frozen=True)
class Position:
    """A place in the data, in micro-batches. Each checkpoint has one.

    Attributes:
        began: where in the dataset the call of `train` began. A call reads from there to the end, and then from the
            top up to there, so it gets all of a finite dataset once.
        read: how many the call had trained on when it was cut short. A job that is restarted takes that call up.
    """

    began: int = 0
    read: int = 0


class Bookmark:
    """Follows one call of `train` through its data.

    Attributes:
        data_ended: set it when the call has run out of data. The next one then starts from the top.
    """

    def __init__(self, start: Position) -> None:
        self.data_ended = False
        self._start = start
        self._seen: Optional[tf.Variable] = None

    @property
    def first(self) -> int:
        """The number of the first micro-batch to train on."""
        return self._start.began + self._start.read

    def skipped(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        """`dataset`, which starts from the top, as the call is to read it."""
        began, read = self._start.began, self._start.read
        # Built even if unused: random ops take their seeds from their place in the graph, which a resume must keep.
        turned = self._counted(dataset).skip(began).concatenate(dataset.take(began))
        rest = (turned if began else dataset).skip(read)
        return rest if self.first else dataset

    def position(self, session: tf.Session, trained: int, is_done: bool) -> Position:
        """The position after `trained` more micro-batches. `is_done` says whether the call has had all its steps."""
        began, read = self._start.began, self._start.read + trained
        if self.data_ended:
            return Position()
        if not is_done:
            return Position(began, read)
        seen = 0 if self._seen is None else int(session.run(self._seen))
        # A call can have gone further than the elements seen only by passing the end, so they are the dataset's length.
        return Position((min(began, seen) + read) % seen if 0 < seen < began + read else began + read)

    def _counted(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        with tf.device(host_device()):
            seen = tf.Variable(
                0, trainable=False, collections=[tf.GraphKeys.LOCAL_VARIABLES], dtype=tf.int64, name="elements_seen"
            )
        self._seen = seen

        def count(number: tf.Tensor, element: Any) -> Any:
            return seen.assign(number + 1), element

        return dataset.enumerate().map(count).map(lambda _, element: element)
