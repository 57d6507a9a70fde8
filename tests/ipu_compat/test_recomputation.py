"""Recomputation, batch serialization and accumulation change no result, whatever the stages hold."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pipestages.tfcompat import tf
from tests.ipu_compat.programs import Program, compiled, configure, execute, needs_keras, started

STEPS, COUNT = 2, 6
DATA = np.random.RandomState(0).randn(STEPS * COUNT, 2, 4, 2).astype(np.float32)


def weight(name, shape=(2,)):
    return tf.get_variable(name, initializer=np.linspace(-0.5, 1, np.prod(shape), dtype=np.float32).reshape(shape))


def checkpoints(ipu):
    keep = ipu.pipelining_ops.recomputation_checkpoint

    def convolved(x):
        kept = keep({"y": tf.nn.conv1d(x, weight("kernel", [3, 2, 2]), 1, "SAME"), "count": tf.size(x)})
        return keep(keep(tf.tanh(kept["y"]) * x)) / tf.cast(kept["count"], tf.float32)

    return [convolved, lambda x: keep(ipu.normalization_ops.group_norm(x)) * x * keep(weight("scale"))]


def control_flow(ipu):
    keep = ipu.pipelining_ops.recomputation_checkpoint

    def looped(x):
        return ipu.loops.repeat(3, lambda x: keep(tf.tanh(x * weight("a"))), [x])

    def branched(x):
        b = weight("b")
        return tf.cond(tf.reduce_sum(x) > 0, lambda: keep(x * b), lambda: x + b)

    return [looped, branched]


def stock_rnn(ipu):
    nn = execute("import tensorflow as tf")["tf"].nn
    cell = nn.rnn_cell.GRUCell(2, kernel_initializer=tf.constant_initializer(0.3))
    return [lambda x: x * weight("a"), lambda x: nn.dynamic_rnn(cell, x, dtype=tf.float32)[0]]


def stages_of(model, ipu):
    return [*model(ipu), lambda x: tf.reduce_mean(tf.square(x - 1))]


def loss_of(model, ipu, x):
    for stage in stages_of(model, ipu):
        x = stage(x)
    return x


def momentum():
    return tf.train.MomentumOptimizer(0.02, 0.9)


def plain_loop(model, ipu):
    ipu.config.reset_ipu_configuration()
    with tf.Graph().as_default():
        x = tf.placeholder(tf.float32, DATA.shape[1:])
        gradients, variables = zip(*momentum().compute_gradients(loss_of(model, ipu, x)))
        totals = [tf.placeholder(tf.float32, variable.shape) for variable in variables]
        update = momentum().apply_gradients(zip(totals, variables))
        with started() as session:
            for step in DATA.reshape(STEPS, COUNT, *DATA.shape[1:]):
                terms = zip(*[session.run(gradients, {x: batch}) for batch in step])
                session.run(update, dict(zip(totals, map(sum, terms))))
            return session.run(variables)


def pipelined(model, ipu, ipus, count, **keywords):
    configure(ipu, ipus, allow_recompute=True)
    keywords["optimizer_function"] = lambda loss: ipu.pipelining_ops.OptimizerFunctionOutput(momentum(), loss)
    data = tf.data.Dataset.from_tensor_slices(DATA)
    return Program(ipu, stages_of(model, ipu), count, data, repeat_count=STEPS, **keywords).run().weights()


def from_stage_inputs(model, ipu):
    return pipelined(model, ipu, 4, COUNT)


def from_checkpoints(model, ipu):
    mode = ipu.pipelining_ops.RecomputationMode.RecomputeAndBackpropagateInterleaved
    return pipelined(model, ipu, 4, COUNT, recomputation_mode=mode)


def serialized(model, ipu):
    return pipelined(model, ipu, 1, COUNT // 3, batch_serialization_iterations=3)


def accumulated(model, ipu):
    def body(x):
        return ipu.optimizers.GradientAccumulationOptimizerV2(momentum(), COUNT).minimize(loss_of(model, ipu, x))

    infeed = ipu.ipu_infeed_queue.IPUInfeedQueue(tf.data.Dataset.from_tensor_slices(DATA))
    op = compiled(ipu, lambda: ipu.loops.repeat(STEPS * COUNT, body, infeed_queue=infeed))
    with started(infeed) as session:
        session.run(op)
        return session.run(tf.trainable_variables())


def cases():
    for model in (checkpoints, control_flow, stock_rnn):
        for form in (from_stage_inputs, from_checkpoints, serialized, accumulated):
            is_quick = (model, form) in [(checkpoints, serialized), (stock_rnn, from_stage_inputs)]
            marks = ([] if is_quick else [pytest.mark.thorough]) + ([needs_keras] if model is stock_rnn else [])
            yield pytest.param(model, form, marks=marks, id=f"{model.__name__}-{form.__name__}")


@pytest.mark.parametrize("model, form", list(cases()))
def test_every_variable_equals_the_plain_loops(ipu, model, form):
    found, expected = form(model, ipu), plain_loop(model, ipu)
    assert len(found) == len(expected) > 1
    for one, other in zip(found, expected):
        assert_allclose(one, other, rtol=1e-4, atol=1e-6)
