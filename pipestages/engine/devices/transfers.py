"""Sends and receives between the loops of two devices.

If a device's loop put them there itself, TensorFlow would run a shadow of that loop on the receiver, at the price of
several messages for each iteration, and the sender would wait for each delivery. So it only leaves them in an outbox:

    sender's loop ──> outbox ──> [ transfer's loop: get ──network──> put ] ──> inbox ──> receiver's loop

The transfer counts on the receiver, several entries ahead. The requests for the next tensors are then already waiting
at the sender, so an entry takes one delay of the link and not a round trip. A full inbox holds the transfer back.

The transfer's loop has a shadow too, which asks before each iteration whether there is one, and does take a round trip
for that. So between workers an iteration carries several entries.
"""

from typing import List, Sequence, Tuple, Union

from pipestages.engine.devices.parcels import Parcel
from pipestages.graph.device_names import host_of, worker_of
from pipestages.graph.loops import after_nearby, repeat
from pipestages.graph.storage import Fifo, channel
from pipestages.graph.types import Dependency, Integer, Shaped
from pipestages.tfcompat import tf

_AHEAD = 4  # entries that have been asked for beyond the present iteration's
_AT_ONCE = 4  # entries in an iteration between workers


class Transfer:
    """Makes `inbox`, on the device `target`, a queue that `source` can put to."""

    def __init__(self, like: Sequence[Shaped], source: str, target: str, inbox: Fifo, capacity: int) -> None:
        self._source, self._target, self._inbox = host_of(source), host_of(target), inbox
        self._outbox, self._is_remote = channel(like, source, capacity), worker_of(source) != worker_of(target)

    def put(self, tensors: Sequence[tf.Tensor]) -> tf.Operation:
        return self._outbox.put(tensors)

    def clear(self) -> tf.Operation:
        return self._outbox.clear()

    def run(self, turns: Integer, cleared: Sequence[Dependency]) -> tf.Tensor:
        """Deliver `turns` entries in order, once both boxes are `cleared`. The result marks the end."""
        marks, at_once = [], _AT_ONCE if self._is_remote else 1
        for device in (self._source, self._target):
            with tf.device(device), after_nearby(cleared, device):
                marks.append(tf.constant(0))
        with tf.device(self._target):
            if at_once > 1:
                marks, turns = self._loop(turns // at_once, at_once, marks), turns % at_once
            return self._loop(turns, 1, marks)[-1]

    def _loop(self, iterations: Integer, at_once: int, marks: List[tf.Tensor]) -> List[tf.Tensor]:
        """`marks` keep the order: one stands for the last entry taken from the outbox, one for the last delivered."""

        def iteration(number: tf.Tensor, *marks: tf.Tensor) -> List[tf.Tensor]:
            for _ in range(at_once):
                marks = self._deliver(*marks)
            return [number + 1, *marks]

        if isinstance(iterations, int) and not iterations:
            return marks
        return repeat(iterations, iteration, marks, "transfer", 1 + _AHEAD // at_once)[1:]

    def _deliver(self, taken: tf.Tensor, delivered: tf.Tensor) -> Tuple[tf.Tensor, ...]:
        with tf.device(self._source):
            with tf.control_dependencies([taken]):
                tensors = self._outbox.get()
            with tf.control_dependencies(tensors):
                taken = tf.identity(taken)
            parcel = Parcel(tensors if self._is_remote else [])
            sent = parcel.wrap(tensors)
        arrived = parcel.unwrap(sent)
        with tf.control_dependencies([delivered]):
            put = self._inbox.put(arrived)
        with tf.control_dependencies([put]):
            return taken, tf.identity(delivered)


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

    def run(self, turns: Integer, cleared: Sequence[Dependency]) -> List[tf.Tensor]:
        return [transfer.run(turns, cleared) for transfer in self._all]
