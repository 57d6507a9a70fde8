"""The vendor's ops against NumPy."""

import math

import numpy as np
import pytest

import pipestages as ps
from ipu_compat.symbols import NotSupported
from pipestages.tfcompat import tf

X = np.random.RandomState(0).randn(3, 6, 2, 12).astype("float32") * 3 + 1


def run(fetches, feeds=None):
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        return session.run(fetches, feeds)


def numpy_norm(x, axis, group_of_channel, gamma=1, beta=0, epsilon=1.53e-5):
    x = np.moveaxis(x.astype("float64"), axis, -1)
    groups = np.array([group_of_channel(channel) for channel in range(x.shape[-1])])
    y = np.empty_like(x)
    for example in range(len(x)):
        for group in set(groups):
            part = x[example][..., groups == group]
            y[example][..., groups == group] = (part - part.mean()) / np.sqrt(part.var() + epsilon)
    return np.moveaxis(y * gamma + beta, -1, axis)


def test_the_norms_group_their_channels_as_the_vendor_does(ipu):
    norms, x = ipu.normalization_ops, tf.placeholder(tf.float32, [None, 6, None, 12])
    gamma, beta = np.arange(6, dtype="float32"), np.arange(6, dtype="float32")[::-1]
    given = {"gamma": tf.constant_initializer(gamma), "beta": beta}
    cases = [
        (norms.group_norm(x), numpy_norm(X, -1, lambda c: c % 2)),
        (norms.group_norm(x, 4, strided_channel_grouping=False, training=False), numpy_norm(X, -1, lambda c: c // 3)),
        (norms.group_norm(x, 3, 1, param_initializers=given), numpy_norm(X, 1, lambda c: c % 3, gamma, beta)),
        (norms.group_norm(x, 3, -3, epsilon=2.0, reduction_axes=[-1, 2]), numpy_norm(X, 1, lambda c: c % 3, epsilon=2)),
        (norms.layer_norm(x), numpy_norm(X, -1, lambda c: 0)),
        (norms.layer_norm(x[:, 0, 0]), numpy_norm(X[:, 0, 0], -1, lambda c: 0)),
        (norms.instance_norm(x, 1), numpy_norm(X, 1, lambda c: c)),
    ]
    assert cases[0][0].shape.as_list() == [None, 6, None, 12]
    for found, (_, expected) in zip(run([tensor for tensor, _ in cases], {x: X}), cases):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_half_precision_norm_survives_values_whose_squares_overflow(ipu):
    x = (X * 1000).astype("float16")
    y = run(ipu.normalization_ops.group_norm(x))
    assert y.dtype == np.float16 and {v.dtype.base_dtype for v in tf.global_variables()} == {tf.float16}
    np.testing.assert_allclose(y, numpy_norm(x, -1, lambda c: c % 2), atol=3e-3)


def test_the_norms_variables_have_the_vendors_names_and_order(ipu):
    norms = ipu.normalization_ops
    norms.group_norm(X)
    norms.group_norm(X, center=False, variables_collections=["mine"])
    norms.layer_norm(X, scale=False, trainable=False)
    norms.instance_norm(X, variables_collections={"beta": ["mine"]})
    norms.group_norm(X, scope="own")
    norms.group_norm(X, scope="own", reuse=True)
    names = "GroupNorm/beta GroupNorm/gamma GroupNorm_1/gamma LayerNorm/beta InstanceNorm/beta InstanceNorm/gamma"
    assert [v.op.name for v in tf.global_variables()] == [*names.split(), "own/beta", "own/gamma"]
    assert [v.op.name for v in tf.global_variables() if not v.trainable] == ["LayerNorm/beta"]
    assert [v.op.name for v in tf.get_collection("mine")] == ["GroupNorm_1/gamma", "InstanceNorm/beta"]


def test_activations(ipu):
    x = np.linspace(-6, 6, 25)
    found = run([ipu.nn_ops.gelu(x), ipu.nn_ops.gelu(x, approximate=False), ipu.ops.nn_ops.swish(x)])
    tanh_form = x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    erf_form = [value / 2 * (1 + math.erf(value / math.sqrt(2))) for value in x]
    np.testing.assert_allclose(found, [tanh_form, erf_form, x / (1 + np.exp(-x))], atol=1e-12)


def test_gelu_has_a_finite_gradient_for_large_halves(ipu):
    x = tf.constant([-6e4, -300, 300, 6e4], tf.float16)
    assert run(tf.gradients(ipu.nn_ops.gelu(x), x)[0]).tolist() == [0, 0, 1, 1]


def test_dropout_scales_what_it_keeps_and_its_gradient_has_the_same_mask(ipu):
    tf.set_random_seed(0)
    x = tf.ones([100, 100])
    y = ipu.rand_ops.dropout(x, rate=0.75)
    rows, all_kept = ipu.rand_ops.dropout(x, noise_shape=[100, 1]), ipu.rand_ops.dropout(x, tf.constant(0.0))
    y, gradient, rows, all_kept = run([y, tf.gradients(y, x)[0], rows, all_kept])
    assert set(y.flat) == {0, 4} and y.mean() == pytest.approx(1, abs=0.06) and (y == gradient).all()
    assert set(rows.sum(1)) == {0, 200} and (all_kept == 1).all()


def test_a_seed_fixes_the_sequence_of_dropout_masks(ipu):
    seed = tf.placeholder(tf.int32, [2])
    y = ipu.rand_ops.dropout(tf.ones([4000]), rate=0.25, seed=seed)

    def masks(value):
        with tf.Session() as session:
            return np.array([session.run(y, {seed: value}) > 0 for _ in range(2)])

    first = masks([1, 2])
    assert first.mean() == pytest.approx(0.75, abs=0.02)
    assert (first == masks([1, 2])).all() and (first != masks([1, 3])).any() and (first[0] != first[1]).any()


def test_an_embeddings_gradient_is_dense(ipu):
    values, ids = X[0, :, 0], np.array([[1, 4], [1, 0]])
    table = tf.get_variable("table", initializer=values, use_resource=True)
    rows = ipu.embedding_ops.embedding_lookup(table, ids, serialization_factor=3)
    (gradient,) = tf.gradients(rows, table)
    assert not isinstance(gradient, tf.IndexedSlices) and gradient.shape == table.shape
    rows, gradient = run([rows, gradient])
    assert (rows == values[ids]).all() and gradient[:, 0].tolist() == [1, 2, 0, 0, 1, 0]


def test_serialized_matmul(ipu):
    a, b = X[:, :, 0], X[0, :4, 0]
    product = ipu.math_ops.serialized_matmul(a, b, 2, "a_rows_b_columns", transpose_b=True)
    np.testing.assert_allclose(run(product), a @ b.T, atol=1e-4)


@pytest.mark.parametrize("dtype, result", [("uint8", "float16"), ("float32", "float32")])
def test_normalise_image_adds_a_channel(ipu, dtype, result):
    image, offsets, scales = np.arange(0, 240, 10).reshape(2, 4, 3).astype(dtype), [0.1, 0.2, 0.3], [2.0, 3.0, 4.0]
    found = run(ipu.image_ops.normalise_image(image, offsets, tf.constant(scales, result), scale=1 / 255))
    assert found.dtype == result and found.shape == (2, 4, 4) and not found[..., 3].any()
    np.testing.assert_allclose(found[..., :3], (image / 255 - offsets) * scales, atol=2e-3)


def test_outlined_function_decorates_with_and_without_arguments(ipu):
    outer = tf.constant(3.0)
    plain = ipu.outlined_function(lambda x: x * outer)
    with_arguments = ipu.outlined_function(unique_sharding=True)(lambda x: x + outer)
    assert run([plain(2.0), with_arguments(2.0)]) == [6, 5]


@pytest.mark.parametrize(
    "call, error, phrase",
    [
        (lambda ipu: ipu.normalization_ops.group_norm(X, 5), ValueError, "does not divide the 12 channels"),
        (lambda ipu: ipu.normalization_ops.group_norm(X, 0), ValueError, "groups must be"),
        (lambda ipu: ipu.normalization_ops.group_norm(X, 2, 2), ValueError, "axis 1 or the last"),
        (lambda ipu: ipu.normalization_ops.group_norm(X, reduction_axes=[1]), NotSupported, "always reduces"),
        (lambda ipu: ipu.normalization_ops.layer_norm(tf.placeholder("float")), ValueError, "known rank"),
        (lambda ipu: ipu.normalization_ops.layer_norm(tf.placeholder("float", [2, None])), ValueError, "channels"),
        (lambda ipu: ipu.rand_ops.dropout(X, 1.0), ValueError, r"range \[0, 1\)"),
        (lambda ipu: ipu.rand_ops.dropout(X, seed=1), ValueError, r"shape \[2\]"),
        (lambda ipu: ipu.rand_ops.dropout(X[0, 0], noise_shape=[5, 2, 12]), ValueError, "does not broadcast"),
        (lambda ipu: ipu.rand_ops.dropout(X, keep_prob=0.5), TypeError, "keep_prob"),
        (lambda ipu: ipu.rand_ops.dropout(X, scale=2), NotSupported, "scale"),
        (lambda ipu: ipu.embedding_ops.embedding_lookup(X, [0], serialization_factor=2), ValueError, "the 3 rows"),
        (lambda ipu: ipu.embedding_ops.embedding_lookup(X, [0], serialization_factor=0), ValueError, "1 or more"),
        (lambda ipu: ipu.math_ops.serialized_matmul(X, X, 2, "rows"), ValueError, "a_columns"),
        (lambda ipu: ipu.image_ops.normalise_image(X, [0] * 3, [1] * 3), ValueError, "3 channels"),
    ],
)
def test_mistakes_are_named(ipu, call, error, phrase):
    with pytest.raises(error, match=phrase):
        call(ipu)


def test_the_ops_train_in_a_pipeline_as_in_a_plain_loop(ipu):
    ids = np.random.RandomState(1).randint(6, size=(4, 2, 3))

    def embed(tokens):
        table = tf.get_variable("table", initializer=X[0, :, 0], use_resource=True)
        return ipu.nn_ops.gelu(ipu.normalization_ops.group_norm(ipu.embedding_ops.embedding_lookup(table, tokens)))

    def score(hidden):
        weight = tf.get_variable("weight", initializer=X[1, :, 0], use_resource=True)
        logits = ipu.math_ops.serialized_matmul(
            ipu.normalization_ops.layer_norm(hidden), weight, 2, "b_rows", False, True
        )
        return tf.reduce_mean(ipu.nn_ops.swish(logits))

    with tf.Graph().as_default():
        tokens = tf.placeholder(tf.int64, [2, 3])
        gradients = tf.gradients(score(embed(tokens)), tf.trainable_variables())
        by_batch = [run(gradients, {tokens: batch}) for batch in ids]
        expected = [start - 0.1 * sum(terms) for start, *terms in zip(run(tf.trainable_variables()), *by_batch)]
    infeed, sgd = ps.InfeedQueue(tf.data.Dataset.from_tensor_slices(ids)), tf.train.GradientDescentOptimizer(0.1)
    step = ps.pipeline(
        [embed, score],
        4,
        infeed_queue=infeed,
        optimizer_function=lambda loss: ps.OptimizerFunctionOutput(sgd, loss),
        outfeed_mask=[True],
    )
    with tf.Session() as session:
        session.run([tf.global_variables_initializer(), infeed.initializer])
        session.run(step)
        for found, value in zip(session.run(tf.trainable_variables()), expected):
            np.testing.assert_allclose(found, value, atol=1e-5)


def test_replicas_meet_in_a_pipeline_and_alone_nothing_changes(ipu):
    from tensorflow.compiler.plugin.poplar.ops import gen_poputil_ops

    def joined(x):
        ops = ipu.cross_replica_ops
        index = tf.cast(ipu.replication_ops.replication_index(), tf.float32)
        same = ops.assume_equal_across_replicas([x])[0]
        share = gen_poputil_ops.ipu_replication_normalise(x)
        return tf.stack([ops.cross_replica_sum(x), ops.cross_replica_mean(x, 2), index, same, share])

    assert run(joined(tf.constant(8.0))).tolist() == [8, 8, 0, 8, 8]
    infeed, outfeed = ps.InfeedQueue(tf.data.Dataset.from_tensor_slices([4.0, 8.0, 12.0, 20.0])), ps.OutfeedQueue()
    step = ps.pipeline([tf.identity, joined], 1, infeed_queue=infeed, outfeed_queue=outfeed, replicas=4)
    with tf.Session() as session:
        session.run(infeed.initializer)
        session.run(step)
        (found,) = session.run(outfeed.dequeue())
    assert found[0].tolist() == [[44, 6, 0, 4, 1], [44, 6, 1, 8, 2], [44, 16, 2, 12, 3], [44, 16, 3, 20, 5]]
