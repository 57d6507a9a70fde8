"""Random models, as plain data, and the stages that any cut of one gives.

A model is a list of layers. Each adds one value to those that exist, and may read any earlier one, so skips and unused
values arise by themselves. Weights and state come from small pools, so layers share them.
"""

from typing import NamedTuple

from pipestages.tfcompat import tf
from tests.engine.harness import dense, squared_error, weight

WIDTH = 4  # of every float value, which is [3, WIDTH]; an integer value is [3], below IDS
IDS = 6


class Layer(NamedTuple):
    """`first` and `second` count back among the values that exist."""

    kind: str
    first: int
    second: int
    pool: int


def _moving_average(x, other, ids, name):
    average = weight(name, [WIDTH], trainable=False)
    write = average.assign(0.5 * average + 0.5 * tf.reduce_mean(x, 0))
    tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, write)  # or the plain loop would skip it if the result is unused
    with tf.control_dependencies([write]):
        return x - average.read_value()


def _noted_for_later(x, other, ids, name):
    total = weight(name, [], trainable=False)
    tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, total.assign_add(tf.reduce_mean(x)))
    return x


# Each takes two float values, an integer one, and a name for its variables.
KINDS = {
    "dense": lambda x, other, ids, name: dense(name, x),
    "add": lambda x, other, ids, name: 0.5 * (x + other),
    "gate": lambda x, other, ids, name: x * tf.sigmoid(other),
    "embed": lambda x, other, ids, name: x + tf.gather(weight(name, [IDS, WIDTH]), ids),
    "unembed": lambda x, other, ids, name: tf.tanh(
        tf.matmul(x, weight(name, [IDS, WIDTH]), transpose_b=True)[:, :WIDTH]
    ),
    "weight_alone": lambda x, other, ids, name: tf.tile(weight(name, [1, WIDTH]), [3, 1]),
    "frozen": lambda x, other, ids, name: x + tf.stop_gradient(dense(name, other)),
    "mask": lambda x, other, ids, name: x * tf.cast(ids % 2, tf.float32)[:, None],
    "choose": lambda x, other, ids, name: tf.cond(ids[0] < 3, lambda: tf.sin(x), lambda: 0.5 * other),
    "shift_ids": lambda x, other, ids, name: (ids + 1) % IDS,
    "signs": lambda x, other, ids, name: tf.reduce_sum(tf.cast(x > 0.123, tf.int32), 1),
    "moving_average": _moving_average,
    "noted_for_later": _noted_for_later,
}
_INTEGER_KINDS = ("shift_ids", "signs")
_SHARED_NAMES = {"unembed": "embed", "frozen": "dense"}
_STATE_KINDS = ("moving_average", "noted_for_later")


class Model(NamedTuple):
    """`cuts` are the layers that begin a stage, in order. Equal ones give a stage that only passes values on."""

    layers: list
    cuts: list
    passes_unused: bool

    def stages(self):
        reads = self._reads()
        bounds = [0, *self.cuts, len(self.layers) + 1]
        return [self._stage(start, stop, reads) for start, stop in zip(bounds, bounds[1:])]

    def _reads(self):
        """The names of the values that each layer reads, and then those of the loss."""
        floats, integers, reads = ["x"], ["ids"], []
        for number, layer in enumerate(self.layers):
            back = [(floats, layer.first), (floats, layer.second), (integers, layer.second)]
            reads.append([names[-1 - distance % len(names)] for names, distance in back])
            (integers if layer.kind in _INTEGER_KINDS else floats).append(number)
        return [*reads, [floats[-1], floats[len(floats) // 2], "y"]]

    def _crossing(self, cut, reads):
        later = {name for names in reads[cut:] for name in names}
        return [name for name in ["x", "ids", "y", *range(cut)] if self.passes_unused or name in later]

    def _stage(self, start, stop, reads):
        def stage(*incoming, **element):
            values = element or dict(zip(self._crossing(start, reads), incoming))
            for number, layer in list(enumerate(self.layers))[start:stop]:
                # Two stages may not write one variable, so each layer has its own state.
                owner = number if layer.kind in _STATE_KINDS else layer.pool
                name = f"{_SHARED_NAMES.get(layer.kind, layer.kind)}_{owner}"
                values[number] = KINDS[layer.kind](*(values[read] for read in reads[number]), name)
            if stop <= len(self.layers):
                return tuple(values[name] for name in self._crossing(stop, reads))
            last, middle, y = (values[name] for name in reads[-1])
            return squared_error(dense("dense_0", last) + 0.5 * middle, y)

        return stage


def random_model(random):
    layers = [
        Layer(random.choice(list(KINDS)), random.choice([0, 0, 1]), random.randrange(10), random.randrange(2))
        for _ in range(random.randint(4, 12))
    ]
    cuts = sorted(random.randint(0, len(layers)) for _ in range(random.randint(1, 4)))
    return Model(layers, cuts, passes_unused=random.random() < 0.5)
