"""Programs in the style of Graphcore's tests, and the plain loops that they have to equal."""

import importlib.util
import textwrap

import numpy as np
import pytest

from pipestages.tfcompat import IS_TF1, tf

X = np.linspace(0.1, 1.0, 128, dtype=np.float32).reshape(64, 2)
Y = 3 * X
RATE = 0.05

needs_keras = pytest.mark.skipif(not (IS_TF1 or importlib.util.find_spec("tf_keras")), reason="needs tf-keras")


def execute(source, file="/home/user/train.py", name="train"):
    namespace = {"__file__": file, "__name__": name}
    exec(textwrap.dedent(source), namespace)
    return namespace


def pairs():
    return tf.data.Dataset.from_tensor_slices((X, Y))


def counting(count=64):
    return tf.data.Dataset.from_tensor_slices(np.arange(count, dtype=np.float32))


def identity(*values):
    return values


def first(x, y):
    return x * tf.get_variable("a", initializer=1.0), y


def last(x, y):
    return tf.reduce_mean(tf.square(x * tf.get_variable("b", initializer=2.0) - y))


def plain_training(steps, count, replicas=1, adam=False):
    """The weights (a, b) and every micro-batch's loss: gradients summed over `count`, and averaged over replicas."""
    weights, losses, mean, square = np.array([1.0, 2.0]), [], 0, 0
    for step, x in enumerate(X[: steps * count * replicas].reshape(steps, -1, 2), 1):
        error = x * weights.prod() - 3 * x
        gradient = np.mean(2 * error * x, 1).sum() / replicas * weights[::-1]
        losses += list(np.mean(error**2, 1))
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        direction = mean / (1 - 0.9**step) / np.sqrt(square / (1 - 0.999**step)) if adam else gradient
        weights = weights - RATE * direction
    return weights, np.array(losses)


def configure(ipu, ipus, **settings):
    config = ipu.config.IPUConfig()
    config.auto_select_ipus = ipus
    config.from_dict(settings)
    config.configure_ipu_system()
    return config


def compiled(ipu, function, *inputs):
    with tf.device("/device:IPU:0"):
        return ipu.ipu_compiler.compile(function, inputs=list(inputs))


def descent(ipu, rate=RATE, wrap=lambda opt: opt, kind=tf.train.GradientDescentOptimizer, **members):
    """An `optimizer_function` whose loss is the last stage's last output."""
    return lambda *outputs: ipu.pipelining_ops.OptimizerFunctionOutput(wrap(kind(rate)), outputs[-1], **members)


class Program:
    """A compiled pipeline with its queues, in a plain session that opens when it is first needed."""

    def __init__(self, ipu, stages, count, dataset=None, mode=None, inputs=(), **keywords):
        self.infeed = None if dataset is None else ipu.ipu_infeed_queue.IPUInfeedQueue(dataset)
        self.outfeed = ipu.ipu_outfeed_queue.IPUOutfeedQueue(mode)
        keywords = {"infeed_queue": self.infeed, "outfeed_queue": self.outfeed, **keywords}
        self.op = compiled(
            ipu, lambda *values: ipu.pipelining_ops.pipeline(stages, count, inputs=values, **keywords), *inputs
        )
        self._session = None

    @property
    def session(self):
        self._session = self._session or started(self.infeed)
        return self._session

    def run(self, feed=None):
        self.session.run(self.op, feed)
        return self

    def results(self):
        return self.session.run(self.outfeed.dequeue())

    def weights(self):
        return self.session.run(tf.trainable_variables())


def started(*infeeds):
    session = tf.Session()
    session.run([tf.global_variables_initializer(), *[infeed.initializer for infeed in infeeds if infeed]])
    return session
