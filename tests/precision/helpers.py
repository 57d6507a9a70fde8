import numpy as np
import pytest

import pipestages as ps
from pipestages.engine.registry import built_pipelines
from pipestages.schedule import Kind
from pipestages.tfcompat import IS_TF1, tf

LOW = "float16" if IS_TF1 else "bfloat16"
DTYPES = ["float16"] if IS_TF1 else ["bfloat16", "float16"]
needs_bfloat16 = pytest.mark.skipif(IS_TF1, reason="TensorFlow 1.15 has no bfloat16 kernels")

X = np.random.RandomState(0).normal(size=(2, 8, 6)).astype(np.float32)


def weight(name, *shape):
    """Seeded by the graph alone, as most users' variables are."""
    return tf.get_variable(name, shape, use_resource=True)


def dense(x, name):
    return tf.tanh(tf.matmul(x, weight(name + "/w", int(x.shape[-1]), 6)) + weight(name + "/b", 6))


def loss_of(x):
    return tf.reduce_mean(tf.square(x - 0.5))


def sgd():
    return tf.train.GradientDescentOptimizer(0.5)


def build(stages, policy, optimizer=sgd, data=X, **options):
    """A step of two micro-batches in the default graph; the last stage returns the loss."""
    infeed, outfeed = ps.InfeedQueue(tf.data.Dataset.from_tensor_slices(data).repeat()), ps.OutfeedQueue()
    op = ps.pipeline(
        stages,
        2,
        infeed_queue=infeed,
        outfeed_queue=outfeed,
        optimizer_function=lambda loss: ps.OptimizerFunctionOutput(optimizer(), loss),
        precision=policy,
        **options,
    )
    return op, infeed


def train(stages, policy, steps=1, **options):
    """The variables before and after `steps`, and the graph."""
    with tf.Graph().as_default() as graph:
        tf.set_random_seed(1)
        op, infeed = build(stages, policy, **options)
        variables = {variable.op.name: variable for variable in tf.global_variables()}
        with ps.Session() as session:
            session.run([tf.global_variables_initializer(), infeed.initializer])
            before = session.run(variables)
            for _ in range(steps):
                session.run(op)
            return before, session.run(variables), graph


def assert_same_update(before, after, expected, tolerance):
    for name in expected:
        update = np.linalg.norm(expected[name] - before[name])
        assert np.linalg.norm(after[name] - expected[name]) <= tolerance * update, name
    assert any(np.any(expected[name] != before[name]) for name in expected)


def live_ops(graph):
    return built_pipelines(graph)[-1].flow.ops


def types_of(ops, op_type):
    return [op.outputs[0].dtype.name for op in ops if op.type.startswith(op_type)]


def ancestors(tensor):
    found, pending = {}, [tensor.op]
    while pending:
        op = pending.pop()
        if op not in found:
            found[op] = None
            pending += [source.op for source in op.inputs]
    return list(found)


def stash(graph):
    links = built_pipelines(graph)[-1].partition.links
    return {t for (a, b), tensors in links.items() if a.kind is Kind.F and b.kind is not Kind.F for t in tensors}
