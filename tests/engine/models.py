"""Three-stage models, one for each thing that stages may hold. Each joins the matrix by being in FEATURES."""

import pytest

import pipestages as ps
from pipestages.tfcompat import IS_TF1, tf
from tests.engine.harness import dense, squared_error, weight


def around(middle):
    """A plain first and last stage, with `middle` between them."""
    return [
        lambda x, ids, y: (dense("first", x), y),
        lambda h, y: (middle(h), y),
        lambda h, y: squared_error(dense("last", h), y),
    ]


def plain():
    return around(lambda h: dense("middle", h))


def skips_and_passengers():
    """Skips to two consumers, an ignored input, a value returned twice, and values that have no gradient."""

    def first(x, ids, y):
        h = dense("first", x)
        return h, h, dense("ignored", x), ids, x > 0, tf.constant(0.5), 2, y

    def middle(h, skip, ignored, ids, mask, half, two, y):
        return dense("middle", h) + skip, skip, ids, mask, half * tf.cast(two, tf.float32), y

    def last(h, skip, ids, mask, one, y):
        return squared_error(tf.where(mask, h * skip, one * h), y + tf.cast(ids, tf.float32)[:, None])

    return [first, middle, last]


def tied_embedding():
    """One table: looked up twice in the first stage, once in the second, and used densely in the last."""

    def first(x, ids, y):
        table = weight("table", [6, 4])
        return tf.gather(table, ids) + tf.nn.embedding_lookup(table, 5 - ids) * x, ids

    def last(h, ids):
        logits = tf.matmul(h, weight("table", [6, 4]), transpose_b=True)
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=ids, logits=logits))

    return [first, lambda h, ids: (dense("middle", h) + tf.gather(weight("table", [6, 4]), ids // 2), ids), last]


def sparse_only():
    first = lambda x, ids, y: (tf.gather(weight("table", [6, 4]), ids) * x, ids, y)  # noqa: E731
    middle = lambda h, ids, y: (h + tf.gather(weight("table", [6, 4]), ids // 2), y)  # noqa: E731
    return [first, middle, lambda h, y: squared_error(h * weight("sliced", [6, 4])[1:4], y)]


def normalize(name, h):
    average = weight(name + "_average", [4], trainable=False)
    mean, variance = tf.nn.moments(h, [0])
    tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, tf.assign_sub(average, 0.3 * (average - mean)))
    return (h - mean) * tf.rsqrt(variance + 0.1)


def batch_norm():
    return around(lambda h: ps.recomputation_checkpoint(dense("middle", normalize("norm", h))) ** 2)


def state_that_feeds_the_loss():
    """Each micro-batch sees what the one before it wrote, and the backward pass sees its own micro-batch's value."""

    def middle(h):
        level = weight("level", [4], trainable=False)
        with tf.control_dependencies([tf.assign_add(level, tf.reduce_mean(h, 0))]):
            return dense("middle", h * level.read_value())

    return around(middle)


def state_in_a_conditional():
    def middle(h):
        peak = weight("peak", [4], trainable=False)
        update = tf.cond(h[0, 0] > 0, lambda: tf.identity(peak.assign_add(h[0])), peak.read_value)
        tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, update)
        return dense("middle", h)

    return around(middle)


def conditional():
    def middle(h):
        up, down = weight("up", [4, 4]), weight("down", [4])
        return tf.cond(h[0, 0] > 0, lambda: tf.tanh(tf.matmul(h, up)), lambda: h * down)

    return around(middle)


def loop():
    def middle(h):
        kernel = weight("kernel", [4, 4])

        def body(index, h, array):
            return [index + 1, tf.tanh(tf.matmul(h, kernel)), array.write(index, h)]

        length = 2 + tf.cast(h[0, 0] > 0, tf.int32)
        array = tf.TensorArray(tf.float32, size=length, element_shape=h.shape)
        _, h, array = tf.while_loop(lambda index, *_: index < length, body, [0, h, array], maximum_iterations=5)
        return h + tf.reduce_mean(array.stack(), 0)

    return around(middle)


def custom_gradient():
    @tf.custom_gradient
    def square_with_odd_gradient(h):
        return h * h, lambda gradient: gradient * tf.cos(h)

    return around(lambda h: square_with_odd_gradient(dense("middle", h)))


def function_call():
    def middle(h):
        kernel = weight("kernel", [4, 4])
        return tf.function(lambda h: tf.sin(tf.matmul(h, kernel)), autograph=False)(h)

    return around(middle)


def compiled_function():
    def middle(h):
        kernel, options = weight("kernel", [4, 4]), {} if IS_TF1 else {"jit_compile": True}
        return tf.function(lambda h: tf.sin(tf.matmul(h, kernel)), autograph=False, **options)(h)

    return around(middle)


def collections():
    def first(x, ids, y):
        h = tf.matmul(x, weight("decayed", [4, 4], regularizer=lambda w: 0.1 * tf.nn.l2_loss(w)))
        tf.losses.add_loss(0.2 * tf.reduce_mean(tf.abs(h)))
        return h, y

    def last(h, y):
        tf.losses.mean_squared_error(y, h)
        return tf.losses.get_total_loss()

    return [first, lambda h, y: (dense("middle", h), y), last]


def outer_tensors():
    """A tensor made from a variable before the pipeline follows that variable, and carries its gradient."""
    doubled, table = 2 * weight("outer", [4]), tf.lookup.KeyValueTensorInitializer([0, 1], [0.5, 2.0])
    table = tf.lookup.StaticHashTable(table, 1.0)
    first = lambda x, ids, y: (dense("first", x) * table.lookup(ids)[:, None], y)  # noqa: E731
    return [first, *around(lambda h: h * doubled)[1:]]


def dynamic_shapes():
    def first(x, ids, y):
        keep = tf.range(1 + ids[0] % 3)
        return dense("first", tf.gather(x, keep)), tf.gather(y, keep)

    return [first, *plain()[1:]]


def weighted_loss():
    first, middle, last = dynamic_shapes()
    return [first, middle, lambda h, y: (last(h, y), tf.cast(tf.shape(h)[0], tf.float32))]


def frozen_weights():
    """Each way in which a weight that a stage reads can fail to reach the loss, within a stage and across a cut."""

    def first(x, ids, y):
        scale = tf.cast(tf.argmax(weight("through_integers", [4])), tf.float32) + tf.floor(weight("floored", [4]))
        return dense("cut_off_later", x), tf.stop_gradient(dense("cut_off", x)) + scale, dense("metric", x), y

    def middle(later, x, metric, y):
        inner = weight("in_a_branch", [4])
        h = tf.cond(x[0, 0] > 0, lambda: x * tf.stop_gradient(inner), lambda: x)
        frozen, idle, trained = (weight(name, [4]) for name in ("frozen_in_a_loop", "idle_in_a_loop", "in_a_loop"))

        def body(turn, h, carried, beside):
            return turn + 1, h * tf.stop_gradient(frozen) + carried, carried * trained, beside + idle

        h = tf.while_loop(lambda turn, *_: turn < 2, body, [0, h, h, h])[1]
        return dense("middle", 0.1 * h + tf.stop_gradient(later)), metric, y

    return [first, middle, lambda h, metric, y: squared_error(dense("last", h), y)]


def no_variables_in_front():
    return [lambda x, ids, y: (x * 2, y), lambda h, y: (h + 1, y), plain()[2]]


def keras_layers():
    """Whichever Keras `tf.keras` is. Its batch norm writes its averages without saying so in a collection."""
    layers = tf.keras.layers if IS_TF1 else pytest.importorskip("keras").layers

    def middle(h):
        graph = tf.get_default_graph()
        made = len(graph.get_operations())
        h = layers.Dense(4, kernel_initializer="ones", name="middle")(h)
        h = layers.BatchNormalization(momentum=0.7, epsilon=0.1, name="norm")(h, training=True)
        for op in graph.get_operations()[made:]:  # for the plain loop
            if op.type.startswith("Assign") and all(op is not v.initializer for v in tf.global_variables()):
                tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, op)
        return h

    return around(middle)


def tf_layers():
    layers = tf.layers if IS_TF1 else pytest.importorskip("tf_keras.src.legacy_tf_layers.normalization")

    def middle(h):
        with tf.variable_scope("", use_resource=True):
            images = tf.nn.conv2d(tf.reshape(h, [3, 2, 2, 1]), weight("filter", [2, 2, 1, 1]), 1, "SAME")
            return tf.reshape(layers.batch_normalization(images, momentum=0.7, training=True, name="norm"), [3, 4])

    return around(middle)


FEATURES = [
    plain,
    skips_and_passengers,
    tied_embedding,
    sparse_only,
    batch_norm,
    state_that_feeds_the_loss,
    state_in_a_conditional,
    conditional,
    loop,
    custom_gradient,
    function_call,
    compiled_function,
    collections,
    outer_tensors,
    dynamic_shapes,
    weighted_loss,
    no_variables_in_front,
    keras_layers,
    tf_layers,
    frozen_weights,
]
