"""A policy in a pipeline."""

import numpy as np
import pytest

import pipestages as ps
from pipestages import optim
from pipestages.core.wrapper import OptimizerWrapper
from pipestages.engine.registry import built_pipelines
from pipestages.errors import UserError
from pipestages.tfcompat import tf
from tests.precision.helpers import (
    DTYPES,
    LOW,
    X,
    assert_same_update,
    build,
    dense,
    live_ops,
    loss_of,
    sgd,
    stash,
    train,
    types_of,
    weight,
)


def first(x):
    return tf.nn.dropout(dense(x, "a"), rate=0.25)


def second(h):
    return loss_of(dense(tf.nn.softmax(dense(h, "b")), "c"))


def one_layer(x):
    return loss_of(dense(x, "a"))


def scaled_sgd():
    return optim.LossScaleOptimizer(sgd(), 128.0)


@pytest.fixture
def graph():
    with tf.Graph().as_default() as graph:
        yield graph


@pytest.fixture(scope="module")
def in_float32():
    return train([first, second], None, optimizer=scaled_sgd)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_step_is_float32s_to_rounding_with_the_same_initial_weights_and_masks(dtype, in_float32):
    start, expected, _ = in_float32
    before, after, graph = train([first, second], ps.PrecisionPolicy(dtype), optimizer=scaled_sgd)
    np.testing.assert_equal(before, start)
    assert_same_update(before, after, expected, 0.05 if dtype == "bfloat16" else 0.005)
    assert set(types_of(live_ops(graph), "MatMul")) == {dtype}
    assert {value.dtype.name for value in after.values()} == {"float32"}
    assert {gradient.total.dtype for gradient in built_pipelines(graph)[0].flow.trace.gradients} == {tf.float32}


def test_cuts_schedules_and_recomputation_change_nothing():
    policy = ps.PrecisionPolicy(LOW)
    before, whole, _ = train([lambda x: second(first(x))], policy, optimizer=scaled_sgd)
    _, cut, _ = train([first, second], policy, optimizer=scaled_sgd, pipeline_schedule="GPipe", recompute=True)
    assert_same_update(before, cut, whole, 1e-6)


def test_no_value_is_stashed_twice_or_wider_than_it_was_computed():
    def stash_size(dtype):
        with tf.Graph().as_default() as graph:
            build([second], ps.PrecisionPolicy(dtype), scaled_sgd)
        return sum(t.shape.num_elements() * t.dtype.size for t in stash(graph) if t.shape.rank)

    softmax = 8 * 6 * 4  # the one float32 result that a gradient needs
    assert stash_size(LOW) == (stash_size(None) - softmax) / 2 + softmax


def test_weights_are_cast_once_per_step(graph):
    build([one_layer], ps.PrecisionPolicy(LOW))
    flow = built_pipelines(graph)[0].flow
    casts = [op for op in flow.ops if op.type == "Cast" and op.inputs[0].op.type == "ReadVariableOp"]
    assert [flow.rates[op].name for op in casts if op.outputs[0].dtype == LOW] == ["STEP", "STEP"]


def test_an_embedding_keeps_its_sparse_gradient(graph):
    def stage(ids):
        return one_layer(tf.gather(weight("table", 50, 6), ids))

    build([stage], ps.PrecisionPolicy(LOW), data=np.ones((2, 8), np.int32))
    [table] = [g for g in built_pipelines(graph)[0].flow.trace.gradients if g.variable.op.name == "table"]
    assert [(term.values.dtype, term.rows is None) for term in table.terms] == [(tf.float32, False)]


def test_float16_gets_a_loss_scale_that_saves_small_gradients():
    def stage(x):
        return 1e-7 * one_layer(x)

    options = {"optimizer": lambda: ps.CrossReplicaOptimizer(tf.train.GradientDescentOptimizer(1e6)), "replicas": 2}
    _, expected, _ = train([stage], None, **options)
    before, after, _ = train([stage], ps.PrecisionPolicy("float16"), **options)
    assert_same_update(before, after, expected, 0.01)
    assert after["loss_scale/good_steps"] == 1


def test_float16_skips_a_step_that_overflows():
    before, after, _ = train([lambda x: 1e4 * one_layer(x)], ps.PrecisionPolicy("float16"))
    np.testing.assert_array_equal(after["a/w"], before["a/w"])
    assert (after["loss_scale/skipped_steps"], after["loss_scale/scale"]) == (1, 2**14)


def optimizer_under(policy, optimizer):
    return policy.optimizer_function(lambda: ps.OptimizerFunctionOutput(optimizer, tf.constant(0.0)))().opt


def test_float16_keeps_a_chosen_scale_and_replaces_a_scale_of_one(graph):
    policy = ps.PrecisionPolicy("float16")
    assert optimizer_under(policy, scaled_sgd()).scale == 128
    assert optimizer_under(policy, optim.LossScaleOptimizer(sgd())).scale == optim.DynamicScale()


def test_float16_refuses_optimizers_that_a_scale_would_mislead(graph):
    class Clipping(OptimizerWrapper):
        def compute_gradients(self, loss):
            return [
                (tf.clip_by_norm(gradient, 1.0), variable) for gradient, variable in self.opt.compute_gradients(loss)
            ]

    policy = ps.PrecisionPolicy("float16")
    with pytest.raises(UserError, match="Clipping has a compute_gradients of its own"):
        optimizer_under(policy, Clipping(sgd()))
    with pytest.raises(UserError, match="outermost"):
        optimizer_under(policy, optim.WeightDecay(ps.CrossReplicaOptimizer(sgd()), 0.1))
    with pytest.raises(UserError, match="optimizer_stage"):
        ps.pipeline([one_layer], 1, optimizer_stage=sgd().minimize, precision=policy)


def test_the_fused_switches_change_the_kernels_and_not_the_result():
    def step(fused):
        def optimizer():
            adam = optim.AdamW(0.1, epsilon=1e-2, fused=not fused)
            return optim.LossScaleOptimizer(optim.ClipByGlobalNorm(adam, 0.01, fused=not fused), 4.0)

        policy = ps.PrecisionPolicy(fused_adam=fused, fused_clip_norm=fused)
        before, after, graph = train([one_layer], policy, optimizer=optimizer)
        types = [op.type for op in live_ops(graph)]
        return before, after, [types.count("L2Loss"), types.count("ResourceApplyAdam")]

    before, fused, fused_kernels = step(True)
    _, apart, separate_kernels = step(False)
    assert (fused_kernels, separate_kernels) == ([2, 2], [4, 0])
    assert_same_update(before, fused, apart, 1e-4)


def test_autocast_that_converts_nothing_says_so(graph, caplog):
    build([one_layer], ps.PrecisionPolicy(LOW, ["Conv2D"]))
    assert f"Autocast to {LOW} has no effect" in caplog.text


def test_switches_that_do_not_apply_say_so(graph, caplog):
    optimizer_under(ps.PrecisionPolicy(fused_adam=True, fused_clip_norm=True), sgd())
    optimizer_under(ps.PrecisionPolicy(fused_adam=False), tf.train.AdamOptimizer())
    for phrase in ("is GradientDescentOptimizer", "has no optim.ClipByGlobalNorm", "always fused"):
        assert phrase in caplog.text


@pytest.mark.parametrize("dynamic_shapes", [False, True])
def test_dynamic_shapes_keeps_ops_of_changing_shape_from_the_compiler(graph, dynamic_shapes):
    def stage(x):
        return one_layer(tf.boolean_mask(x, x[:, 0] > 0))

    build([stage], ps.PrecisionPolicy(dynamic_shapes=dynamic_shapes), data=X, jit=True)
    graph_def = graph.as_graph_def()
    compiled = [node for node in graph_def.node if "_XlaScope" in node.attr]
    compiled += [node for one in graph_def.library.function if "_XlaMustCompile" in one.attr for node in one.node_def]
    assert compiled
    assert any(node.op == "Tanh" for node in compiled) != dynamic_shapes
