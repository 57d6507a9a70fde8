"""What is converted and what is not, in graphs without a pipeline."""

import numpy as np
import pytest

import pipestages as ps
from pipestages import tfcompat
from pipestages.errors import UserError
from pipestages.tfcompat import IS_TF1, tf
from tests.precision.helpers import DTYPES, LOW, X, ancestors, dense, loss_of, needs_bfloat16, sgd, types_of, weight


@pytest.fixture(autouse=True)
def graph():
    with tf.Graph().as_default() as graph:
        tf.set_random_seed(1)
        yield graph


def cast(function, *arguments, dtype=LOW, **lists):
    return ps.PrecisionPolicy(dtype, **lists).cast(function)(*(arguments or [tf.constant(X[0]) + 0]))


def gradients(loss):
    function = ps.PrecisionPolicy().optimizer_function(lambda: ps.OptimizerFunctionOutput(sgd(), loss))
    return {variable.op.name: gradient for gradient, variable in function().opt.compute_gradients(loss)}


def run(fetches):
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        return session.run(fetches)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_matmul_sees_rounded_operands_and_its_caller_sees_float32(dtype):
    y = cast(lambda x: tf.matmul(x, weight("w", 6, 4)), dtype=dtype)
    result, w = run([y, tf.global_variables()[0]])
    assert (result.dtype, w.dtype) == (np.float32, np.float32)

    def rounded(values):
        return values.astype(tf.as_dtype(dtype).as_numpy_dtype).astype(np.float32)

    np.testing.assert_array_equal(result, rounded(result))
    np.testing.assert_allclose(result, rounded(X[0]) @ rounded(w), atol=0.02 if dtype == "bfloat16" else 0.003)
    assert np.abs(result - X[0] @ w).max() > 1e-5


def test_unlisted_ops_follow_their_activations():
    ops = ancestors(cast(lambda x: tf.nn.softmax(dense(x, "a")) * 2 - tf.sigmoid(x)))
    found = {kind: types_of(ops, kind) for kind in ("MatMul", "Tanh", "Softmax", "Mul", "Sigmoid")}
    assert found == {"MatMul": [LOW], "Tanh": [LOW], "Softmax": ["float32"], "Mul": ["float32"], "Sigmoid": ["float32"]}


def test_the_lists_steer():
    y = cast(lambda x: tf.nn.softmax(dense(x, "a")), low_precision_ops=["MatMul", "Softmax"], float32_ops=["Tanh"])
    assert [types_of(ancestors(y), kind) for kind in ("MatMul", "Tanh", "Softmax")] == [[LOW], ["float32"], [LOW]]


def test_other_types_and_scalars_are_left_alone():
    def function(x):
        return tf.matmul(*[tf.ones([2, 2], tf.float64)] * 2), tf.range(3) + 1, tf.reduce_sum(x) + 1e-3

    outputs = cast(function, low_precision_ops=["MatMul", "Add"])
    assert not [op for output in outputs for op in ancestors(output) if op.type == "Cast"]


def test_constants_that_float16_cannot_hold_stay_in_float32():
    def function(x):
        zero = tf.matmul(x, tf.zeros([6, 6]))
        return zero - 1e9, zero + 1e-12

    masked, floor = run(cast(function, dtype="float16"))
    np.testing.assert_array_equal(masked, np.float32(-1e9))
    np.testing.assert_array_equal(floor, np.float32(1e-12))


def test_initial_values_and_moving_averages_are_not_rounded():
    start = np.full((8, 6), 1.0001, np.float32)

    def function(x):
        average = tf.Variable(tf.matmul(start, tf.eye(6)), use_resource=True)
        tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, average.assign(average * 0.9999 + tf.matmul(x, tf.zeros([6, 6]))))

    cast(function, low_precision_ops=["MatMul", "Mul", "Add"])
    [update] = tf.get_collection(tf.GraphKeys.UPDATE_OPS)
    np.testing.assert_array_equal(run(update), start * np.float32(0.9999))
    assert types_of(ancestors(update.op.inputs[-1]), "MatMul") == [LOW]


@pytest.mark.skipif(IS_TF1, reason="its fused batch norm does not advance the statistics itself")
def test_a_batch_norm_that_advances_its_own_statistics_is_converted():
    def function(x):
        mean, ones = weight("mean", 6), tf.ones([6])
        image = tf.reshape(tf.matmul(x, tf.eye(6)), [2, 2, 2, 6])
        y, moved, _ = tf.nn.fused_batch_norm(image, ones, ones, mean, ones, exponential_avg_factor=0.1)
        return y, mean.assign(moved).op

    y, update = cast(function)
    [norm] = [op for op in ancestors(y) if op.type.startswith("FusedBatchNorm")]
    assert norm.outputs[0].dtype == LOW
    assert update.inputs[1] is norm.outputs[1]


def test_collections_hold_the_converted_tensors():
    y = cast(lambda x: (tf.add_to_collection("taps", dense(x, "a")), tf.get_collection("taps")[0])[1])
    assert tf.get_collection("taps")[0] is y
    assert types_of(ancestors(y), "Tanh") == [LOW]


def test_a_converted_op_still_waits_for_its_check():
    def function(x):
        w = weight("w", 6, 6).read_value()
        with tf.control_dependencies([tf.Assert(False, ["the check ran"])]):
            return tf.matmul(x, w)

    with pytest.raises(tf.errors.InvalidArgumentError, match="the check ran"):
        run(cast(function))


def test_a_custom_gradient_is_kept_and_uses_the_converted_forward_pass():
    @tf.custom_gradient
    def odd(x):
        y = tf.matmul(x, tf.eye(6))
        return y, lambda upstream: upstream * y

    y = cast(lambda x: tf.nn.relu(odd(x * weight("w", 8, 6))))
    gradient = gradients(tf.reduce_sum(y))["w"]
    assert types_of(ancestors(gradient), "MatMul") == types_of(ancestors(y), "Relu") == [LOW]
    found, outputs = run([gradient, y])
    np.testing.assert_allclose(found, outputs * X[0], rtol=1e-6)


@pytest.mark.parametrize("version", [1, 2])
def test_conditionals_and_loops_stay_right_and_are_reported(version, caplog):
    def function(x):
        with tf.variable_scope("", reuse=tf.AUTO_REUSE), tfcompat.control_flow_version(version):
            h, w = dense(x, "a"), weight("w", 6, 6)
            h = tf.cond(tf.reduce_sum(x) < 1e6, lambda: tf.matmul(h, w), lambda: h)
            h = dense(h, "b")
            h = tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, tf.matmul(y, w) + h), (0, h))[1]
            return loss_of(dense(h, "c"))

    x = tf.placeholder_with_default(X[0], X[0].shape)
    expected, found = run([gradients(function(x)), gradients(cast(function, x))])
    for name in expected:
        assert 0 < np.linalg.norm(found[name] - expected[name]) < 0.05 * np.linalg.norm(expected[name]), name
    assert "MatMul stays in float32 there" in caplog.text


def test_the_gradient_of_a_bias_is_summed_in_float32():
    y = cast(lambda x: tf.matmul(x, tf.ones([1, 3])) + weight("b", 3), tf.ones([6000, 1]), dtype="float16")
    np.testing.assert_array_equal(run(gradients(tf.reduce_sum(y))["b"]), 6000)


def test_an_op_without_a_kernel_is_refused_by_name():
    with pytest.raises(UserError, match="no float16 kernel for MaxPool3D"):
        cast(
            lambda x: tf.nn.max_pool3d(x[None, None, None], 1, 1, "SAME"),
            dtype="float16",
            low_precision_ops=["MaxPool3D"],
        )


def test_a_listed_op_without_a_low_form_is_reported(caplog):
    y = cast(lambda x: tf.random.uniform([2]), low_precision_ops=["RandomUniform"])
    assert types_of(ancestors(y), "RandomUniform") == ["float32"]
    assert "RandomUniform is in low_precision_ops, but has no" in caplog.text


@pytest.mark.skipif(not IS_TF1, reason="TensorFlow 2 has the kernels")
def test_tensorflow_1_refuses_bfloat16():
    with pytest.raises(UserError, match="1.15 has no bfloat16 kernels"):
        cast(lambda x: x, dtype="bfloat16")


@needs_bfloat16
def test_habanas_lists_put_softmax_in_bfloat16_and_the_loss_in_float32():
    policy = ps.PrecisionPolicy.parse({"use_torch_autocast": True})
    ops = ancestors(policy.cast(lambda x: tf.nn.log_softmax(tf.nn.softmax(x)))(tf.constant(X[0])))
    assert (types_of(ops, "Softmax"), types_of(ops, "LogSoftmax")) == (["bfloat16"], ["float32"])
