"""`PipelinedStep`, against a gradient tape on the whole batch."""

import gc
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import pipestages as ps
from pipestages.errors import UserError
from pipestages.tfcompat import IS_TF1

pytestmark = pytest.mark.skipif(IS_TF1, reason="eager execution needs TensorFlow 2")
thorough = pytest.mark.thorough
WORDS = np.random.RandomState(0).randint(7, size=(8, 3))
LABELS = np.where(np.arange(24).reshape(8, 3) % 5 < 2, -100, WORDS[::-1])


class Embedding(tf.Module):
    def __init__(self):
        self.table = tf.Variable(tf.random.stateless_normal([7, 4], [0, 0]), name="table")
        self.positions = tf.Variable(tf.random.stateless_normal([5, 4], [0, 1]))

    def __call__(self, words):
        return tf.gather(self.table, words) + tf.gather(self.positions, tf.range(3)), words


class Block(tf.Module):
    """It makes its variables on the first call, and has Python control flow with a write in it."""

    kernel = None

    def __call__(self, x, words, training):
        if self.kernel is None:
            self.kernel = tf.Variable(tf.random.stateless_normal([4, 4], [1, 0]) / 2)
            self.sixes = tf.Variable(0, trainable=False)
        if tf.reduce_any(words == 6):
            self.sixes.assign_add(tf.reduce_sum(tf.cast(words == 6, tf.int32)))
        for _ in tf.range(2):
            x = tf.nn.swish(x @ self.kernel)
        return x * (1.0 if training else 2.0)


class Model:
    def __init__(self):
        self.embedding, self.block = Embedding(), Block()
        self.stages = [self.embedding, self.block, lambda x: tf.matmul(x, self.embedding.table, transpose_b=True)]

    def __call__(self, words, training=True):
        return self.stages[2](self.block(*self.embedding(words), training=training))

    def state(self):
        return [*self.embedding.variables, *self.block.variables]


def loss(labels, logits):
    kept = tf.cast(labels != -100, tf.float32)
    each = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.maximum(labels, 0), logits)
    return tf.reduce_sum(each * kept) / tf.reduce_sum(kept)


def plain_gradients(model, words, labels):
    with tf.GradientTape() as tape:
        value = loss(labels, model(words))
    variables = [variable for variable in model.state() if variable.trainable]
    return value, tape.gradient(value, variables), variables


def assert_close(found, expected):
    for one, other in zip(tf.nest.flatten(found), tf.nest.flatten(expected)):
        np.testing.assert_allclose(tf.convert_to_tensor(one), tf.convert_to_tensor(other), rtol=2e-4, atol=2e-5)


CASES = {name: {"pipeline_schedule": name} for name in ps.PipelineSchedule.__members__}
CASES.update(
    Looped={"pipeline_schedule": "Looped", "device_mapping": [0, 1, 0]},
    ZeroBubbleV={"pipeline_schedule": "ZeroBubbleV", "device_mapping": [0, 1, 1]},
    recomputed={"recompute": True},
    replicas={"replicas": 2},
    compiled={"kernels": "xla=all"},
    merged={"merge_weight_gradients": 2},
    in_flight={"kernels": "in_flight=2"},
)


@pytest.mark.parametrize(
    "case", [c if c in ("Grouped", "replicas") else pytest.param(c, marks=thorough) for c in CASES]
)
def test_it_leaves_what_a_tape_would(case):
    make = tf.compat.v1.train.AdamOptimizer if len(case) % 2 else tf.compat.v1.train.GradientDescentOptimizer
    plain, model, optimizer = Model(), Model(), make(0.1)
    step = ps.PipelinedStep(model.stages, loss, make(0.1), 2, **CASES[case])
    for call in (step, step, tf.function(step)):
        expected, gradients, variables = plain_gradients(plain, WORDS, LABELS)
        optimizer.apply_gradients(zip(gradients, variables))
        assert_close(call(WORDS, LABELS), expected)
        assert_close(model.state(), plain.state())


def test_gradients_for_a_loop_of_your_own_over_a_dataset_with_a_short_batch():
    plain, model = Model(), Model()
    model(WORDS[:1] * 0)
    step = ps.PipelinedStep(model.stages, loss, micro_batches=3)

    @tf.function(input_signature=[tf.TensorSpec([None, 3], tf.int64)] * 2)
    def train(words, labels):
        value, gradients = step.gradients(words, labels)
        assert isinstance(gradients[0], tf.IndexedSlices)
        for gradient, variable in zip(gradients, step.trainable_variables):
            variable.assign_sub(0.1 * tf.convert_to_tensor(gradient))
        return value

    for words, labels in [(WORDS, LABELS), (WORDS[:2], LABELS[:2])]:
        expected, gradients, variables = plain_gradients(plain, words, labels)
        for gradient, variable in zip(gradients, variables):
            variable.assign_sub(0.1 * tf.convert_to_tensor(gradient))
        assert_close(train(words, labels), expected)
    assert_close(model.state(), plain.state())


@thorough
def test_evaluation_prediction_and_checkpoints(tmp_path):
    model = Model()
    step = ps.PipelinedStep(model.stages, loss, tf.compat.v1.train.MomentumOptimizer(0.1, 0.9), 2)
    step(WORDS, LABELS)
    checkpoint = tf.train.Checkpoint(embedding=model.embedding, block=model.block, optimizer=step._optimizer)
    saved, losses = checkpoint.save(str(tmp_path / "run")), [step(WORDS, LABELS) for _ in range(2)]
    checkpoint.restore(saved)
    assert [step(WORDS, LABELS) for _ in range(2)] == losses
    assert_close(step.predict(WORDS[:7]), model(WORDS[:7], training=False))
    assert_close(step.evaluate(WORDS, LABELS), loss(LABELS, model(WORDS, training=False)))


def test_effects_keep_their_order_and_a_failed_step_changes_nothing():
    weight, calls = tf.Variable(1.0), tf.Variable(0)
    seen = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)

    def first(x):
        calls.assign_add(1)
        before = seen.lookup(tf.constant([0], tf.int64))
        seen.insert(tf.constant([0], tf.int64), [5.0])
        tf.debugging.assert_non_negative(x)
        return x * weight + before

    optimizer = tf.compat.v1.train.GradientDescentOptimizer(0.5)
    step = ps.PipelinedStep([first, tf.identity], tf.identity, optimizer, 2, variables=[weight])
    assert step(tf.ones([2])) == 3.5
    with pytest.raises(tf.errors.InvalidArgumentError):
        step(tf.constant([1.0, -1.0]))
    assert (weight.numpy(), calls.numpy()) == (0.5, 2)
    assert step(tf.ones([2])) == 5.5


def test_what_a_first_call_assigns_happens_once():
    made = []

    def first(x):
        if not made:
            made.append(tf.Variable(0.0))
            made[0].assign(3.0)
        return x * made[0]

    step = ps.PipelinedStep([first], tf.identity, micro_batches=1)
    assert step.evaluate(tf.ones([1])) == 3
    made[0].assign(4.0)
    assert step.evaluate(tf.ones([1])) == 4


def test_a_step_that_is_dropped_frees_its_buffers():
    weight = tf.Variable(1.0)
    step = ps.PipelinedStep([lambda x: x * weight], tf.identity, None, 2, variables=[weight])
    step.gradients(tf.ones([2]))
    (program,) = next(iter(step._programs.values()))._built.values()
    names = [op.get_attr("shared_name") for op in program.graph.get_operations() if op.type == "VarHandleOp"]
    (name,) = [name for name in names if b"accumulator" in name]

    def exists():
        return tf.raw_ops.VarIsInitializedOp(
            resource=tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], shared_name=name)
        )

    assert exists()
    del step, program
    gc.collect()
    assert not exists()


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda w: ps.PipelinedStep([lambda x: x * w], tf.abs).gradients(tf.ones([1])), "none of them owns: Variable"),
        (lambda w: ps.PipelinedStep([lambda x: x * tf.Variable(1.0)], tf.abs).evaluate(tf.ones([1])), "made anew"),
        (lambda w: ps.PipelinedStep([tf.abs], tf.abs)(tf.ones([1])), "has no optimizer"),
        (lambda w: ps.PipelinedStep([tf.abs], tf.add).evaluate(tf.ones([2]), tf.ones([3])), "same number of examples"),
        (lambda w: ps.PipelinedStep([tf.abs], None).predict(1.0), "examples along its first axis"),
        (lambda w: ps.PipelinedStep([tf.abs], None, recomptue=True), "Did you mean 'recompute'"),
        (lambda w: ps.PipelinedStep([tf.abs], None, devices=["/CPU:0", "/CPU:9"]), "set_logical_device_configuration"),
        (
            lambda w: tf.function(lambda y: ps.PipelinedStep([lambda x: x * y], None).predict(tf.ones([1])))(w + 1),
            "Pass it with the batch",
        ),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(UserError, match=message):
        mistake(tf.Variable(1.0))


@thorough
def test_virtual_devices_are_made_if_tensorflow_has_not_started():
    program = """
import pipestages as ps, tensorflow as tf
from tests.eager.test_step import *
ps.PipelinedStep([tf.abs], None, devices=["/CPU:0", "/CPU:1", "/CPU:2", "/CPU:3"])
plain, model = Model(), Model()
options = dict(devices=[d.name for d in tf.config.list_logical_devices()], device_mapping=[0, 1, 1], replicas=2)
step = ps.PipelinedStep(model.stages, loss, None, 2, **options)
assert_close(step.gradients(WORDS, LABELS), plain_gradients(plain, WORDS, LABELS)[:2])
assert model.block.kernel.device.endswith("CPU:1") and model.block.sixes == plain.block.sixes
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def _weighted_by_place(y, x):
    return tf.reduce_mean(tf.cast(tf.range(tf.shape(y)[0]) + 1, tf.float32)[:, None] * (x - y) ** 2)


@pytest.mark.parametrize(
    "rescales, function, message",
    [
        (False, _weighted_by_place, r"\(Range\) compares or orders the examples"),
        (False, lambda y, x: tf.reduce_sum(x - y) / y.shape[0], r"use tf.shape\(x\)\[0\]"),
        (True, tf.math.squared_difference, "writes to its own weight"),
    ],
)
def test_what_would_differ_from_the_whole_batch_is_refused(rescales, function, message):
    weight = tf.Variable(2.0)

    def first(x):
        if rescales:
            weight.assign(weight / 2)
        return x * weight

    step = ps.PipelinedStep([first, tf.tanh], function, micro_batches=2, variables=[weight])
    with pytest.raises(UserError, match=message):
        step.gradients(tf.ones([4, 1]), tf.ones([4, 1]))
    assert weight.numpy() == 2
