"""`tf.function` with feeds, loops and pipelines, against a plain loop."""

import gc
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ipu_compat
from ipu_compat.symbols import NotSupported
from tests.ipu_compat.tf2.helpers import X, assert_weights, dataset, plain_loop

thorough = pytest.mark.thorough


def two_layers(keras):
    return keras.Sequential([keras.Input(3), keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)])


def queues(vendor, data, mode=None):
    infeed = vendor.ipu.ipu_infeed_queue.IPUInfeedQueue(data)
    return infeed, vendor.ipu.ipu_outfeed_queue.IPUOutfeedQueue(mode)


def numbers(tf, count=8):
    return tf.data.Dataset.from_tensor_slices(np.arange(count, dtype="float32"))


@pytest.mark.parametrize("form", ["for", pytest.param("repeat", marks=thorough)])
def test_a_compiled_training_loop(vendor, form):
    tf, model, optimizer = vendor.tf, two_layers(vendor.keras), vendor.keras.optimizers.Adam(0.01)
    weights, losses = plain_loop(model, vendor.keras.optimizers.Adam(0.01), 1)
    infeed, outfeed = queues(vendor, dataset())

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        optimizer.minimize(loss, model.trainable_variables, tape=tape)
        outfeed.enqueue(loss)

    @tf.function(experimental_compile=True)
    def loop(iterator, count):
        if form == "repeat":
            vendor.ipu.loops.repeat(count, step, infeed_queue=iterator)
        else:
            for _ in tf.range(count):
                step(*next(iterator))

    iterator = infeed if form == "repeat" else iter(dataset())
    vendor.run(loop, (iterator, 8))
    assert_allclose(outfeed.dequeue(), losses[:8], rtol=1e-4)
    vendor.run(loop, (iterator, 8))
    assert_allclose(list(outfeed), losses[8:], rtol=1e-4)
    assert outfeed.dequeue().shape == [0]
    assert_weights(model, weights)


@pytest.mark.parametrize("is_made_inside", [False, pytest.param(True, marks=thorough)])
def test_a_loop_accumulates_gradients(vendor, is_made_inside):
    tf, model, inner = vendor.tf, two_layers(vendor.keras), vendor.keras.optimizers.SGD(0.1, 0.9)
    weights, _ = plain_loop(model, vendor.keras.optimizers.SGD(0.1, 0.9), 4, 1 / 4)

    def accumulating():
        kind = vendor.ipu.gradient_accumulation_optimizer.GradientAccumulationOptimizerV2
        return kind(inner, 4, dtype=tf.float64, reduction_method="mean")

    @tf.function
    def loop(iterator, optimizer):
        optimizer = optimizer or accumulating()
        for _ in tf.range(8):
            x, y = next(iterator)
            optimizer.minimize(tf.reduce_mean((model(x) - y) ** 2), model.trainable_variables)

    arguments = iter(dataset()), None if is_made_inside else accumulating()
    for _ in range(2):
        vendor.run(loop, arguments)
        gc.collect()
    assert_weights(model, weights)


def test_loops_carry_values_and_the_infeed_starts_again(vendor):
    tf, ipu = vendor.tf, vendor.ipu
    infeed, newest = queues(vendor, numbers(tf), ipu.ipu_outfeed_queue.IPUOutfeedMode.LAST)

    def add(total, x):
        newest.enqueue({"x": x, "index": ipu.internal_ops.get_current_iteration_counter()})
        return total + x

    @tf.function(jit_compile=True)
    def summed():
        return ipu.ipu_compiler.compile(
            lambda start: ipu.loops.while_loop(lambda t: t < 5, add, [start], infeed), [0.0]
        )

    assert [float(vendor.run(summed)[0]) for _ in range(2)] == [6, 9]
    assert {name: int(value) for name, value in tf.function(newest.dequeue)().items()} == {"x": 5, "index": 1}
    with pytest.raises(tf.errors.FailedPreconditionError, match="last value"):
        newest.dequeue()
    _ = infeed.initializer
    assert vendor.run(summed)[0] == 6
    with pytest.raises(ValueError, match="only be accessed once"):
        _ = infeed.initializer


@pytest.mark.parametrize(
    "replicas, method", [(2, "sum"), pytest.param(1, "mean", marks=thorough), pytest.param(2, "mean", marks=thorough)]
)
def test_a_pipeline_trains(vendor, replicas, method):
    tf, ops, model = vendor.tf, vendor.ipu.pipelining_ops, two_layers(vendor.keras)
    scale = 1 if method == "sum" else 1 / 2
    weights, losses = plain_loop(model, vendor.keras.optimizers.SGD(0.01, 0.9), 2 * replicas, scale)
    vendor.select(2 * replicas)
    (infeed, outfeed), optimizer = queues(vendor, dataset()), vendor.keras.optimizers.SGD(0.01, 0.9)

    @tf.function(jit_compile=True)
    def train(one):
        ops.pipeline(
            [
                lambda one, x, y: (model.layers[0](x) * one, y),
                lambda h, y: tf.reduce_mean((model.layers[1](h) - y) ** 2),
            ],
            gradient_accumulation_count=2,
            repeat_count=4 // replicas,
            inputs=[one],
            infeed_queue=infeed,
            outfeed_queue=outfeed,
            optimizer_function=lambda loss: ops.OptimizerFunctionOutput(optimizer, loss),
            outfeed_loss=True,
            reduction_method=method,
        )

    for _ in range(2):
        vendor.run(train, [tf.constant(1.0)])
    assert_allclose(outfeed.dequeue(), losses.reshape(-1, replicas).squeeze(), rtol=1e-4)
    with pytest.raises(tf.errors.OutOfRangeError):
        vendor.run(train, [tf.constant(1.0)])
    assert_weights(model, weights)


@thorough
def test_a_pipeline_masks_and_accumulates_its_outfeed_and_trains_the_listed_variables(vendor):
    tf, ops, (infeed, outfeed) = vendor.tf, vendor.ipu.pipelining_ops, queues(vendor, numbers(vendor.tf))
    trained, other = tf.Variable(1.0), tf.Variable(1.0)
    optimizer = tf.compat.v1.train.GradientDescentOptimizer(1.0)
    vendor.select(4)

    @tf.function
    def train():
        ops.pipeline(
            [lambda x: (x * trained, x), lambda y, x: (y * other, x)],
            4,
            infeed_queue=infeed,
            outfeed_queue=outfeed,
            optimizer_function=lambda loss, _: ops.OptimizerFunctionOutput(optimizer, loss, variables=[trained]),
            outfeed_mask=[True, False],
            accumulate_outfeed=True,
            accumulate_outfeed_dtype=tf.float64,
        )

    vendor.run(train)
    (sums,) = outfeed.dequeue()
    assert (sums.numpy().tolist(), sums.dtype, trained.numpy(), other.numpy()) == ([[12, 16]], tf.float64, -27, 1)


@thorough
def test_a_pipeline_builds_its_layers_and_optimizer(vendor):
    tf, keras, ops, (infeed, _) = vendor.tf, vendor.keras, vendor.ipu.pipelining_ops, queues(vendor, dataset())
    layer, twin = (keras.layers.Dense(1, kernel_initializer="ones") for _ in range(2))
    twin.build([2, 3])
    weights, _ = plain_loop(twin, keras.optimizers.Adam(0.1), 4)

    @tf.function
    def train():
        ops.pipeline(
            [lambda x, y: layer(x) - y, lambda error: tf.reduce_mean(error**2)],
            4,
            repeat_count=2,
            infeed_queue=infeed,
            optimizer_function=lambda loss: ops.OptimizerFunctionOutput(keras.optimizers.Adam(0.1), loss),
            outfeed_mask=[True],
        )

    for _ in range(2):
        vendor.run(train)
        gc.collect()
    assert_weights(layer, weights)


@thorough
def test_a_pipeline_infers_with_a_count_that_varies(vendor):
    tf, outfeed = vendor.tf, vendor.ipu.ipu_outfeed_queue.IPUOutfeedQueue()

    def last(x):
        if x > 2:
            x = -x
        return {"x": x, "index": vendor.ipu.internal_ops.get_current_iteration_counter()}

    @tf.function
    def infer(iterator, count):
        vendor.ipu.pipelining_ops.pipeline([lambda x: x + 1, last], count, infeed_queue=iterator, outfeed_queue=outfeed)

    iterator = iter(numbers(tf))
    for count in (2, 4):
        vendor.run(infer, (iterator, tf.constant(count)))
    found = {name: value.numpy().tolist() for name, value in outfeed.dequeue().items()}
    assert found == {"x": [1, 2, -3, -4, -5, -6], "index": [0, 1, 0, 1, 2, 3]}


def test_only_a_pipeline_is_replicated(vendor):
    tf, ipu, (infeed, outfeed) = vendor.tf, vendor.ipu, queues(vendor, numbers(vendor.tf))
    weight, optimizer = tf.Variable(0.0), vendor.keras.optimizers.SGD(1.0)
    optimizer.apply_gradients([(tf.zeros([]), weight)])
    vendor.select(2)
    for phrase, action in {
        "reads an iterator": lambda: next(infeed),
        "writes to an outfeed": lambda: outfeed.enqueue(1),
        "applies gradients": lambda: optimizer.apply_gradients([(tf.ones([]), weight)]),
        "calls cross_replica_sum": lambda: ipu.cross_replica_ops.cross_replica_sum(1.0),
    }.items():
        function = tf.function(action, autograph=False)
        for _ in range(2):
            with pytest.raises(NotSupported, match=f"2 replicas of a function that {phrase}.*select 1 IPU"):
                vendor.run(function)

    @tf.function
    def sharded():
        x = next(infeed)
        with ipu.scopes.ipu_shard(1):
            return ipu.cross_replica_ops.cross_replica_sum(x + 1)

    assert (vendor.run(sharded), weight.numpy()) == (1, 0)


def test_mistakes(vendor):
    tf, ipu, (infeed, outfeed) = vendor.tf, vendor.ipu, queues(vendor, numbers(vendor.tf))
    with pytest.raises(ValueError, match="Make `fn` a tf.function"):
        vendor.run(lambda: 1)
    with pytest.raises(ValueError, match="has not been enqueued"):
        outfeed.dequeue()
    outfeed.enqueue([1.0])
    with pytest.raises(ValueError, match="cannot take"):
        outfeed.enqueue({"a": 1})
    with pytest.raises(ValueError, match="drop_remainder"):
        queues(vendor, numbers(tf).batch(3))
    with pytest.raises(ValueError, match="no outfeed_queue"):
        ipu.pipelining_ops.pipeline([tf.square, tf.square], 2, infeed_queue=infeed)
    with pytest.raises(NotSupported, match="Give the inner optimizer"):
        wrapped = ipu.map_gradient_optimizer.MapGradientOptimizer(tf.compat.v1.train.AdamOptimizer(), lambda g, _: g)
        ipu.pipelining_ops.OptimizerFunctionOutput(wrapped, tf.ones([]))
    with pytest.raises(NotSupported, match="fifo is not supported in an eager program"):
        ipu.internal_ops.fifo(1.0, 1)
    with pytest.raises(ValueError, match="installed for TensorFlow 2"):
        ipu_compat.install(tensorflow=1)


def test_the_names_that_both_versions_have_work_eagerly(vendor):
    tf, ipu = vendor.tf, vendor.ipu
    with tf.device("/device:IPU:0"):
        assert_allclose(ipu.nn_ops.gelu(X), tf.nn.gelu(X, approximate=True), atol=1e-6)
    (report,) = ipu.dataset_benchmark.infeed_benchmark(queues(vendor, numbers(tf))[0], 2, 4, print_stats=False)
    assert [epoch["total_bytes_processed"] for epoch in json.loads(report.numpy())["epochs"]] == [16, 16]
    with ipu.ipu_strategy.IPUStrategy(
        enable_keras_extensions=False
    ).scope(), ipu.horovod.PopDistStrategy().scope() as one:
        assert len(two_layers(vendor.keras).get_pipeline_stage_assignment()) == 2
        assert (one.num_replicas_in_sync, one.reduce("MEAN", [1.0, 3.0], axis=0)) == (1, 2)


@thorough
def test_a_graph_in_an_eager_program_has_the_names_of_tensorflow_1(vendor):
    tf, ipu = vendor.tf, vendor.ipu
    with tf.Graph().as_default():
        infeed, outfeed = queues(vendor, numbers(tf))
        with ipu.scopes.ipu_scope("/device:IPU:0"):
            op = ipu.ipu_compiler.compile(
                lambda: ipu.pipelining_ops.pipeline(
                    [tf.square, tf.negative], 4, infeed_queue=infeed, outfeed_queue=outfeed
                )
            )
        with tf.compat.v1.Session() as session:
            session.run(infeed.initializer)
            session.run(op)
            assert session.run(outfeed.dequeue())[0].tolist() == [0, -1, -4, -9]
