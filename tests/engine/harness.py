"""Runs the same stages through the engine and through a plain loop that shares no code with it."""

import zlib
from dataclasses import dataclass, field

import numpy as np

import pipestages as ps
from pipestages.tfcompat import tf

OPTIMIZERS = {"sgd": tf.train.GradientDescentOptimizer, "adam": lambda rate: tf.train.AdamOptimizer(rate, epsilon=1e-3)}
RATE = 0.05


def weight(name, shape, **options):
    value = np.random.RandomState(zlib.crc32(name.encode())).normal(0, 0.5, shape).astype(np.float32)
    with tf.variable_scope("", reuse=tf.AUTO_REUSE, use_resource=True):
        return tf.get_variable(name, shape, initializer=tf.constant_initializer(value), **options)


def dense(name, x, width=4):
    return tf.tanh(tf.matmul(x, weight(name, [int(x.shape[-1]), width])) + weight(name + "_bias", [width]))


def squared_error(x, y):
    return tf.reduce_mean(tf.square(x - y))


def examples(count):
    random = np.random.RandomState(0)
    return {
        "x": random.normal(size=(count, 3, 4)).astype(np.float32),
        "ids": random.randint(0, 6, size=(count, 3)).astype(np.int32),
        "y": random.normal(size=(count, 3, 4)).astype(np.float32),
    }


@dataclass
class Case:
    """`model()` gives the stages. The first takes x, ids and y; the last returns the loss, and perhaps its weight."""

    model: object
    count: int = 4
    steps: int = 2
    optimizer: str = "sgd"
    reduction: str = "sum"
    replicas: int = 1
    wrap: object = None
    options: dict = field(default_factory=dict)

    @property
    def data(self):
        return examples(self.steps * self.count * self.replicas)


def variable_values(session):
    return session.run({variable.op.name: variable for variable in tf.global_variables()})


def run_pipelined(case, session_class=ps.Session, seed=1):
    """Return each variable's value, and the losses as [micro-batches] or [micro-batches, replicas]."""

    def optimizer_function(loss, loss_weight=None):
        optimizer = OPTIMIZERS[case.optimizer](RATE)
        if case.wrap or case.replicas > 1:
            optimizer = (case.wrap or ps.CrossReplicaOptimizer)(optimizer)
        return ps.OptimizerFunctionOutput(optimizer, loss, loss_weight=loss_weight)

    with tf.Graph().as_default():
        tf.set_random_seed(seed)
        infeed, outfeed = ps.InfeedQueue(tf.data.Dataset.from_tensor_slices(case.data)), ps.OutfeedQueue()
        op = ps.pipeline(
            case.model(),
            case.count,
            repeat_count=case.steps,
            infeed_queue=infeed,
            outfeed_queue=outfeed,
            optimizer_function=optimizer_function,
            reduction_method=case.reduction,
            replicas=case.replicas,
            **case.options,
        )
        losses = outfeed.dequeue()[0]
        with session_class() as session:
            session.run([tf.global_variables_initializer(), tf.tables_initializer(), infeed.initializer])
            session.run(op)
            return variable_values(session), session.run(losses)


def run_plain(case, per_replica=lambda gradient: gradient):
    """One `Session.run` for each micro-batch of each replica, with the sums and means in NumPy."""
    with tf.Graph().as_default(), tf.Session() as session:
        feeds = {name: tf.placeholder(values.dtype, values.shape[1:]) for name, values in case.data.items()}
        first, *others = case.model()
        outputs = first(**feeds)
        for stage in others:
            outputs = stage(*outputs) if isinstance(outputs, (list, tuple)) else stage(outputs)
        loss, loss_weight = outputs if isinstance(outputs, tuple) else (outputs, tf.constant(1.0))
        weights = tf.trainable_variables()
        state = [variable for variable in tf.global_variables() if all(variable is not one for one in weights)]
        reached = [(g, v) for g, v in zip(tf.gradients(loss, weights), weights) if g is not None]
        gradients, weights = [tf.convert_to_tensor(g) for g, _ in reached], [v for _, v in reached]
        totals = [tf.placeholder(variable.dtype.base_dtype, variable.shape) for variable in weights]
        update = OPTIMIZERS[case.optimizer](RATE).apply_gradients(zip(totals, weights))
        fetches = [loss, loss_weight, gradients, tf.get_collection(tf.GraphKeys.UPDATE_OPS)]
        session.run([tf.global_variables_initializer(), tf.tables_initializer()])

        def load(values):
            for variable, value in zip(state, values):
                variable.load(value, session)

        losses = np.zeros((case.steps, case.count, case.replicas), np.float32)
        for step in range(case.steps):
            before, after, sums, total_weight = session.run(state), [], [], 0.0
            for replica in range(case.replicas):
                load(before)
                sums.append([0.0] * len(weights))
                for index in range(case.count):
                    element = (step * case.count + index) * case.replicas + replica
                    feed = {feeds[name]: values[element] for name, values in case.data.items()}
                    losses[step, index, replica], share, values, _ = session.run(fetches, feed)
                    sums[-1] = [total + share * value for total, value in zip(sums[-1], values)]
                    total_weight += share / case.replicas
                after.append(session.run(state))
            load([np.mean(values, axis=0) for values in zip(*after)])
            divisor = 1.0 if case.reduction == "sum" else total_weight
            means = [np.mean([per_replica(value / divisor) for value in values], axis=0) for values in zip(*sums)]
            session.run(update, dict(zip(totals, means)))
        return variable_values(session), losses.reshape([-1, case.replicas] if case.replicas > 1 else [-1])


def assert_same(result, expected, exactly=False):
    (variables, losses), (expected_variables, expected_losses) = result, expected
    tolerance = {"rtol": 0, "atol": 0} if exactly else {"rtol": 2e-5, "atol": 2e-6}
    assert sorted(variables) == sorted(expected_variables)
    for name, value in expected_variables.items():
        np.testing.assert_allclose(variables[name], value, err_msg=name, **tolerance)
    assert losses.shape == expected_losses.shape
    np.testing.assert_allclose(losses, expected_losses, **tolerance)


def counting(length=1000):
    """An infeed of 0.0, 1.0, 2.0, ..."""
    return ps.InfeedQueue(tf.data.Dataset.from_tensor_slices(np.arange(length, dtype=np.float32)))


def scalar(name="w", value=1.0, dtype=tf.float32, trainable=True):
    with tf.variable_scope("", reuse=tf.AUTO_REUSE, use_resource=True):
        return tf.get_variable(name, [], dtype, tf.constant_initializer(value), trainable=trainable)


def sgd(rate=1.0, wrap=lambda optimizer: optimizer, **members):
    """An optimizer_function whose loss is the last stage's last output."""
    return lambda *outputs: ps.OptimizerFunctionOutput(
        wrap(tf.train.GradientDescentOptimizer(rate)), outputs[-1], **members
    )


def started(*infeeds):
    session = ps.Session()
    session.run(
        [tf.global_variables_initializer(), tf.local_variables_initializer()] + [one.initializer for one in infeeds]
    )
    return session


def run_once(stages, count, infeed=None, outfeed=None, feed=None, **options):
    """Build a pipeline and run it. Return what its outfeed got, and the variables."""
    outfeed = outfeed or ps.OutfeedQueue()
    op = ps.pipeline(stages, count, infeed_queue=infeed, outfeed_queue=outfeed, **options)
    results = outfeed.dequeue() if outfeed.enqueued else []
    with started(*[infeed] if infeed else []) as session:
        session.run(op, feed)
        return session.run(results), variable_values(session)


def same(*values):
    return values
