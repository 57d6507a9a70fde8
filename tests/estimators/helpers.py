"""A two-stage linear model, y = x * a * b, and the same training in NumPy."""

import numpy as np

import pipestages as ps
from estimators import IPUPipelineEstimator, IPUPipelineEstimatorSpec, IPURunConfig, ModeKeys, RunConfig
from pipestages.tfcompat import tf

X = np.linspace(0.1, 1.0, 32, dtype=np.float32).reshape(16, 2)
Y = 3 * X
RATE = 0.05


def data(count=16):
    return lambda: tf.data.Dataset.from_tensor_slices((X[:count], Y[:count]))


def model_fn(mode, params):
    def first(x, y):
        return x * tf.get_variable("a", initializer=1.0), y

    def last(x, y):
        prediction = x * tf.get_variable("b", initializer=2.0)
        loss = tf.reduce_mean(tf.square(prediction - y))
        return {ModeKeys.TRAIN: loss, ModeKeys.EVAL: (loss, y), ModeKeys.PREDICT: {"p": prediction, "x": x}}[mode]

    def optimizer_function(loss):
        return ps.OptimizerFunctionOutput(ps.CrossReplicaOptimizer(tf.train.GradientDescentOptimizer(RATE)), loss)

    keywords = {
        "computational_stages": [first, last],
        "gradient_accumulation_count": 2,
        "optimizer_function": optimizer_function,
        "eval_metrics_fn": lambda loss, y: {"loss": loss, "y": tf.metrics.mean(y)},
    }
    return IPUPipelineEstimatorSpec(mode, **{**keywords, **params})


def make(folder, loop=4, replicas=1, shards=2, model=model_fn, config=(), warm_start_from=None, **spec):
    settings = RunConfig(IPURunConfig(loop, num_replicas=replicas, num_shards=shards), **dict(config))
    return IPUPipelineEstimator(model, folder, settings, spec, warm_start_from)


def weights(estimator):
    return [estimator.get_variable_value(name) for name in "ab"]


def plain_training(updates, start=(1.0, 2.0), replicas=1):
    """The weights, and each update's mean loss. Gradients are summed over two micro-batches for each replica."""
    (a, b), losses = start, []
    for x in X[: updates * 2 * replicas].reshape(updates, -1):
        error = x * a * b - 3 * x
        slope = 2 * np.mean(2 * error * x)
        a, b = a - RATE * slope * b, b - RATE * slope * a
        losses.append(np.mean(error**2))
    return [a, b], losses


def summaries(folder, tag):
    events = [event for path in sorted(folder.glob("events.*")) for event in tf.train.summary_iterator(str(path))]
    return {event.step: value.simple_value for event in events for value in event.summary.value if value.tag == tag}


class StepRecorder(tf.train.SessionRunHook):
    def __init__(self):
        self.steps = []

    def before_run(self, run_context):
        return tf.train.SessionRunArgs(tf.train.get_global_step(run_context.session.graph))

    def after_run(self, run_context, run_values):
        self.steps.append(run_values.results)
