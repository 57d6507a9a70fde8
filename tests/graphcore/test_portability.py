"""`check_portable`, on pipelines that the engine accepts."""

from types import SimpleNamespace

import numpy as np
import pytest

import pipestages as ps
from pipestages.core.spec import checked_stages
from pipestages.errors import UserError
from pipestages.portability.limits import count_multiple
from pipestages.tfcompat import tf
from tests.graphcore.model import Program, X, first, last, sgd

INFERENCE = {"inputs": None, "optimizer_function": None}
same = tf.identity


def with_first(change, **keywords):
    """The model, with `change` applied to the data in its first stage."""
    return Program([lambda rate, x: first(rate, change(x)), last], **keywords)


def with_last(change, begin=first, **keywords):
    return Program([begin, lambda rate, hidden, x: last(rate, change(hidden), x)], **keywords)


def inference(*stages, **keywords):
    return Program(stages, 2, **INFERENCE, **keywords)


def shared(x):
    with tf.variable_scope("shared", reuse=tf.AUTO_REUSE):
        return x * tf.get_variable("w", initializer=1.0)


def tied(**keywords):
    return with_last(shared, lambda rate, x: first(rate, shared(x)), **keywords)


def embedded():
    def embed(rate, ids):
        table = tf.get_variable("table", [3, 2])
        rows = tf.matmul(tf.gather(table, ids), table, transpose_b=True)
        return rate, rows, tf.zeros_like(rows)

    def adam(rate, loss):
        return ps.OptimizerFunctionOutput(ps.CrossReplicaOptimizer(tf.train.AdamOptimizer(rate)), loss)

    rate = tf.placeholder(tf.float32, [])
    return Program([embed, last], data=np.zeros([8, 2], np.int32), inputs=[rate], optimizer_function=adam, replicas=2)


def outer_variable(use_resource):
    variable = tf.Variable(1.0, use_resource=use_resource)
    return with_first(lambda x: x * variable)


def outer_tensor():
    scale = tf.constant(2.0, name="scale")
    return with_first(lambda x: x * scale)


def outer_rate():
    outer = tf.placeholder(tf.float32, [], "outer_rate")
    return Program(optimizer_function=lambda rate, loss: sgd(outer, loss))


def closure():
    kept = []
    return with_last(lambda h: h + kept[0], lambda rate, x: kept.append(tf.sin(x, "skip")) or first(rate, x))


def learning_phase():
    phase = tf.placeholder_with_default(False, [], "dropout/keras_learning_phase")
    return with_first(lambda x: x * tf.cast(phase, tf.float32))


def regularized():
    def decayed(rate, x):
        return first(rate, x * tf.get_variable("c", initializer=1.0, regularizer=tf.nn.l2_loss))

    return with_last(lambda hidden: hidden + tf.losses.get_regularization_loss(), decayed)


def penalised(rate, x):
    tf.losses.add_loss(tf.reduce_sum(x))
    return first(rate, x)


def averaging(x):
    average = tf.get_variable("average", initializer=0.0, trainable=False)
    tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, average.assign(tf.reduce_mean(x)))
    return x


def loop(**bound):
    return with_last(
        lambda hidden: tf.while_loop(lambda i, h: i < 2, lambda i, h: (i + 1, h * h), [0, hidden], **bound)[1]
    )


def squared(hidden):
    return tf.matmul(hidden[None], hidden[:, None])[0]


def ragged():
    infeed = ps.InfeedQueue(tf.data.Dataset.from_tensor_slices(X).batch(3))
    return Program(infeed_queue=infeed)


def beside_a_larger_pipeline():
    inference(same, same, replicas=2)
    return inference(same, same)


PORTABLE = {
    "training": Program,
    "a tied embedding, Adam, replicas and a fed rate": embedded,
    "a dict in and out": lambda: inference(lambda x: x, lambda x: {"y": x}, data={"x": X}),
    "tied weights on one device": lambda: tied(device_mapping=[0, 0]),
    "an outer variable": lambda: outer_variable(use_resource=True),
    "a bounded loop": lambda: loop(maximum_iterations=2),
    "a concurrent stage": lambda: inference([same, same], tf.add, device_mapping=[[0, 1], 0]),
    "a window of a fixed size": lambda: with_first(
        lambda x: x * tf.slice(x, [tf.argmax(x, 0, output_type="int32")], [1])
    ),
    "float16": lambda: with_last(squared, precision=ps.PrecisionPolicy(autocast="float16")),
    "one stage": lambda: Program([lambda *values: last(*first(*values))], 3, pipeline_schedule="Interleaved"),
    "inference on one device, with any count": lambda: inference(same, same, same, device_mapping=[0, 0, 0]),
    "summed integers": lambda: inference(same, lambda x: tf.cast(x, tf.int32), accumulate_outfeed=True),
    "Keras's learning phase": learning_phase,
    "batch serialization": lambda: Program(count=3, batch_serialization_iterations=2),
}
# The kind of the only finding, a phrase in it, and a pipeline.
REFUSED = [
    ("count", "multiple of 4, such as 8", lambda: Program(count=6)),
    ("dynamic_shape", "strided_slice", lambda: with_first(lambda x: x * tf.reduce_sum(x[: tf.cast(x[0], tf.int32)]))),
    ("schedule", "GPipe", lambda: Program(pipeline_schedule="gpipe")),
    ("schedule", "ZeroBubble,", lambda: Program(pipeline_schedule="ZeroBubble")),
    ("schedule", "Looped", lambda: Program(pipeline_schedule="Looped", device_mapping=[0, 0])),
    ("schedule", "ZeroBubbleV", lambda: Program(pipeline_schedule="ZeroBubbleV", device_mapping=[0, 0])),
    ("schedule", "[0, 0]", lambda: Program(pipeline_schedule="interleaved", device_mapping=[0, 0])),
    (
        "recomputation",
        "Sequential",
        lambda: Program(pipeline_schedule="sequential", recomputation_mode="RecomputeThenBackpropagate"),
    ),
    ("batch_serialization", "SUM", lambda: Program(batch_serialization_iterations=2, reduction_method="mean")),
    (
        "batch_serialization",
        "one IPU",
        lambda: inference(same, same, batch_serialization_iterations=2, device_mapping=[0, 1]),
    ),
    ("engine_option", "jit", lambda: inference(same, same, jit=False)),
    ("engine_option", "loss_weight", lambda: Program(optimizer_function=lambda *o: sgd(*o, loss_weight=2.0))),
    ("ipu_count", "takes 4", beside_a_larger_pipeline),
    ("feed_dtype", "infeed is int64", lambda: inference(lambda x: tf.cast(x, tf.int32), same, data=np.arange(4))),
    ("feed_dtype", "outfeed of stage 1", lambda: inference(same, tf.argmax)),
    ("feed_shape", "empty", lambda: inference(same, lambda x: x[:0])),
    ("dynamic_shape", "infeed", ragged),
    ("dynamic_shape", "Where", lambda: inference(lambda x: tf.reduce_sum(tf.boolean_mask(x, x > 0)), same)),
    ("stage_output", "dict", lambda: inference(lambda x: {"x": x}, lambda values: values["x"])),
    ("stage_output", "list among", lambda: inference(lambda x: (x, [x, x]), lambda x, pair: x + pair[0])),
    ("stage_output", "accumulate_outfeed", lambda: inference(same, lambda x: {"y": x}, accumulate_outfeed=True)),
    ("outer_tensor", "scale:0", outer_tensor),
    ("outer_tensor", "apply_gradients: outer_rate:0", outer_rate),
    ("closure", "skip:0 came from stage 0", closure),
    ("shared_variable", "shared/w", tied),
    ("reference_variable", "use_resource", lambda: outer_variable(use_resource=False)),
    ("variable_write", "writes to average", lambda: with_first(averaging)),
    ("host_op", "PyFunc", lambda: inference(lambda x: tf.reshape(tf.py_func(abs, [x], tf.float32), [2]), same)),
    ("dtype", "Cast", lambda: inference(lambda x: tf.cast(x, tf.float64), lambda x: tf.cast(x, tf.float32))),
    ("unbounded_loop", "maximum_iterations", loop),
    ("collection", "regularization_losses", regularized),
    ("collection", "'losses'", lambda: with_last(lambda hidden: hidden + tf.losses.get_total_loss(), penalised)),
]
DIFFERENT = [
    ("count", "multiple of 2", lambda: Program([same, same], tf.constant(2), **INFERENCE)),
    ("random", "stage 0", lambda: inference(lambda x: tf.nn.dropout(x, rate=0.5), same)),
    ("check", "CheckNumerics", lambda: inference(same, lambda x: tf.check_numerics(x, "bad"))),
]


@pytest.mark.parametrize("name", PORTABLE)
def test_a_portable_pipeline_has_no_findings(name):
    assert ps.check_portable(PORTABLE[name]().op) == []


@pytest.mark.parametrize("case", REFUSED + DIFFERENT, ids=lambda case: f"{case[0]}: {case[1]}")
def test_each_fault_is_found_once(case):
    kind, phrase, build = case
    findings = ps.check_portable(build().op)
    assert [(finding.kind, finding.refused) for finding in findings] == [(kind, case in REFUSED)]
    assert phrase in str(findings[0])


def test_all_findings_are_returned_with_refusals_first():
    op = Program([lambda x: x + tf.random.uniform([]), tf.argmax], 5, **INFERENCE).op
    assert [finding.kind for finding in ps.check_portable(op)] == ["count", "feed_dtype", "random"]
    assert [finding.kind for finding in ps.check_portable(op, io_tiles=True)] == ["feed_dtype", "random"]


@pytest.mark.parametrize(
    "schedule, mapping, training, multiple",
    [
        ("Grouped", [0, 1, 2], True, 6),
        ("Grouped", [0, 1, 0], False, 3),
        ("Sequential", [0, 1, 2], True, 1),
        ("Interleaved", [0, 1, 2], True, 3),
        ("Interleaved", [0, 1, 2], False, 3),
        ("Interleaved", [2, 2, 2], False, 1),
        ("Interleaved", [0, 1, 0, 1], False, 2),
    ],
)
def test_the_counts_that_a_schedule_takes(schedule, mapping, training, multiple):
    stages = checked_stages([same] * len(mapping), mapping, one_device=False)
    spec = SimpleNamespace(stages=stages, schedule=ps.PipelineSchedule[schedule], training=training)
    assert count_multiple(spec) == multiple


def test_another_op_is_refused():
    with pytest.raises(UserError, match="backend='engine'"):
        ps.check_portable(tf.no_op())
    with pytest.raises(TypeError, match="the op that pipeline"):
        ps.check_portable([first, last])
