import numpy as np

from pipestages.tfcompat import tf

SHAPES = {"dense/kernel": (3, 6), "dense/bias": (6,), "norm/gamma": (2,)}


def draw(seed, scale=1.0):
    random = np.random.RandomState(seed)
    return {name: (scale * random.randn(*shape)).astype(np.float32) for name, shape in SHAPES.items()}


def train(make_optimizer, weights, gradients, dtype=np.float32, resource=True):
    """Every variable after one update for each dict in `gradients`."""
    with tf.Graph().as_default():
        variables = {n: tf.Variable(w.astype(dtype), name=n, use_resource=resource) for n, w in weights.items()}
        fed = {name: tf.placeholder(dtype, weight.shape) for name, weight in weights.items()}
        loss = tf.add_n([tf.reduce_sum(variables[name] * fed[name]) for name in weights])
        update = make_optimizer().minimize(loss)
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            for step in gradients:
                session.run(update, {fed[name]: step[name] for name in weights})
            return state(session)


def state(session):
    return session.run({variable.op.name: variable for variable in tf.global_variables()})


def assert_close(found, expected, tolerance=2e-6):
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=tolerance, atol=tolerance, err_msg=name)
