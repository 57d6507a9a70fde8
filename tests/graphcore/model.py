"""A two-stage model, y = x * a * b, and its training as a plain NumPy loop."""

import numpy as np

import pipestages as ps
from pipestages.tfcompat import tf

X = np.linspace(0.1, 1.0, 64, dtype=np.float32).reshape(32, 2)
RATE = 0.02


def first(rate, x):
    return rate, x * tf.get_variable("a", initializer=1.0), x


def last(rate, hidden, x):
    return rate, tf.reduce_mean(tf.square(hidden * tf.get_variable("b", initializer=2.0) - 3 * x))


def sgd(rate, loss, **members):
    return ps.OptimizerFunctionOutput(
        ps.CrossReplicaOptimizer(tf.train.GradientDescentOptimizer(rate)), loss, **members
    )


class Program:
    """A training pipeline of that model in the default graph. Keywords replace those of `pipeline()`."""

    def __init__(self, stages=(first, last), count=4, data=X, **keywords):
        self.infeed, self.outfeed = ps.InfeedQueue(tf.data.Dataset.from_tensor_slices(data)), ps.OutfeedQueue()
        usual = {
            "inputs": [RATE],
            "infeed_queue": self.infeed,
            "outfeed_queue": self.outfeed,
            "optimizer_function": sgd,
        }
        self.op = ps.pipeline(stages, count, **{**usual, **keywords})

    def run(self, feed=None, session_class=None):
        """Every variable after one run, and what was outfed."""
        with self.op.graph.as_default(), (session_class or ps.Session)() as session:
            session.run([tf.global_variables_initializer(), self.infeed.initializer])
            session.run(self.op, feed)
            outfed = session.run(self.outfeed.dequeue()) if self.outfeed.enqueued else None
            return session.run({variable.op.name: variable for variable in tf.global_variables()}), outfed


def plain_loop(steps=1, count=4, replicas=1, mean=False):
    """The weights, and the losses as [steps, count, replicas]."""
    a, b, losses = 1.0, 2.0, []
    for x in X[: steps * count * replicas].astype(float).reshape(steps, count, replicas, 2):
        error = x * a * b - 3 * x
        slope = np.mean(2 * error * x) * (1 if mean else count)
        a, b = a - RATE * slope * b, b - RATE * slope * a
        losses.append(np.mean(error**2, axis=-1))
    return {"a": a, "b": b}, np.array(losses)


def assert_close(found, wanted):
    tf.nest.map_structure(lambda one, other: np.testing.assert_allclose(one, other, rtol=1e-4), found, wanted)
