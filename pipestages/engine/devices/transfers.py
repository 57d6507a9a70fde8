"""Sends and receives between the loops of two devices.

If a device's loop put them there itself, TensorFlow would run a shadow of that loop on the receiver, at the price of
several messages for each iteration, and the sender would wait for each delivery. So it only leaves them in an outbox:

    sender's loop ──> outbox ──> [ transfer's loop: get ──network──> put ] ──> inbox ──> receiver's loop

The transfer counts on the receiver, a few turns ahead. The requests for the next tensors are then already waiting at
the sender, and a full inbox holds the sender back.
"""

from typing import List, Sequence, Union

from pipestages.graph.device_names import host_of
from pipestages.graph.loops import repeat
from pipestages.graph.storage import Fifo, channel
from pipestages.graph.types import Integer, Shaped
from pipestages.tfcompat import tf

_WINDOW = 4


class Transfer:
    """Makes `inbox`, on the device `target`, a queue that `source` can put to."""

    def __init__(self, like: Sequence[Shaped], source: str, target: str, inbox: Fifo, capacity: int) -> None:
        self._source, self._target, self._inbox = host_of(source), host_of(target), inbox
        self._outbox = channel(like, source, capacity)

    def put(self, tensors: Sequence[tf.Tensor]) -> tf.Operation:
        return self._outbox.put(tensors)

    def clear(self) -> tf.Operation:
        return self._outbox.clear()

    def run(self, turns: Integer) -> tf.Tensor:
        """Deliver `turns` entries in order. The result marks the end."""

        def deliver(turn: tf.Tensor, taken: tf.Tensor, delivered: tf.Tensor) -> List[tf.Tensor]:
            with tf.device(self._source):
                with tf.control_dependencies([taken]):
                    tensors = self._outbox.get()
                with tf.control_dependencies(tensors):
                    taken += 1
            with tf.control_dependencies([delivered]):
                put = self._inbox.put(tensors)
            with tf.control_dependencies([put]):
                delivered += 1
            return [turn + 1, taken, delivered]

        with tf.device(self._source):
            none_taken = tf.constant(0)
        with tf.device(self._target):
            return repeat(turns, deliver, [none_taken, tf.constant(0)], "transfer", _WINDOW)[-1]


class Transfers:
    """All of one pipeline's. Each carries one entry for each turn."""

    def __init__(self) -> None:
        self._all: List[Transfer] = []

    def sender(
        self, like: Sequence[Shaped], source: str, target: str, inbox: Fifo, capacity: int = -1
    ) -> Union[Fifo, Transfer]:
        """What a loop on `source` puts to, to fill `inbox` on `target`."""
        if source == target:
            return inbox
        self._all.append(Transfer(like, source, target, inbox, capacity))
        return self._all[-1]

    def begin_run(self) -> List[tf.Operation]:
        return [transfer.clear() for transfer in self._all]

    def run(self, turns: Integer) -> List[tf.Tensor]:
        return [transfer.run(turns) for transfer in self._all]
