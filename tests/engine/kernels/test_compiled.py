"""An action as one compiled function: how few ops are left around it, and that it hides and changes nothing."""

import collections
import re
from dataclasses import replace

import numpy as np
import pytest

import pipestages as ps
from benchmarks.contenders import engine
from benchmarks.models import tf_models
from benchmarks.workloads import WORKLOADS
from pipestages import optim, tfcompat
from pipestages.engine.kernels import operations
from pipestages.engine.registry import built_pipelines
from pipestages.graph.walking import in_order, sources
from pipestages.run import Mode
from pipestages.run.job import load_job
from pipestages.run.runner import Runner, fresh_graph
from pipestages.tfcompat import IS_TF1, tf
from tests.engine import models
from tests.engine.harness import (
    Case,
    assert_same,
    counting,
    dense,
    run_once,
    run_pipelined,
    same,
    scalar,
    sgd,
    started,
    variable_values,
    weight,
)

pytestmark = pytest.mark.skipif(IS_TF1, reason="TensorFlow 1.15 compiles clusters, not functions")
CALL = "StatefulPartitionedCall"


def ops_run(session, op, feed=None):
    """How often the executor runs each type of op."""
    metadata = tf.RunMetadata()
    session.run(op, feed, tf.RunOptions(trace_level=tf.RunOptions.SOFTWARE_TRACE), metadata)
    labels = [stats.timeline_label for device in metadata.step_stats.dev_stats for stats in device.node_stats]
    return collections.Counter(re.search(r"= (\w+)\(", label).group(1) for label in labels if "(" in label)


def ops_of_one_micro_batch(stages, **options):
    """What a further micro-batch adds to a step."""
    count, infeed = tf.placeholder(tf.int32, []), counting()
    op = ps.pipeline(stages, count, infeed_queue=infeed, outfeed_queue=ps.OutfeedQueue(), **options)
    with started(infeed) as session:
        few = ops_run(session, op, {count: 4})
        return ops_run(session, op, {count: 5}) - few


def layers(name, x, depth=3):
    for layer in range(depth):
        x = dense(f"{name}{layer}", x)
    return x


def widened(x):
    return tf.fill([3, 4], x)


@pytest.mark.thorough
def test_the_large_transformer_takes_at_most_100_ops_for_each_micro_batch():
    """With all its layers and micro-batches, and the step's own ops shared among those. Only its tensors are small."""
    workload = replace(WORKLOADS["large-transformer-gpu"], width=64, tokens=8, micro_batch=1)
    model = tf_models.model(workload, [0, 1])
    initializer, losses = engine.build(workload, model, [0, 1], kernels="xla=all in_flight=1")
    with ps.Session() as session:
        session.run([tf.global_variables_initializer(), initializer])
        counted = ops_run(session, losses)
    assert sum(counted.values()) / workload.count <= 100
    assert counted[CALL] == 4 * workload.count + 2  # each stage's F and BW; the casts; the update
    assert not counted["AssignAddVariableOp"]
    assert counted["Cast"] <= 2


def test_a_deeper_stage_takes_no_more_ops():
    def counted(depth):
        stages = [lambda x: layers("a", widened(x), depth), lambda h: tf.reduce_sum(layers("b", h, depth))]
        with tf.Graph().as_default():
            return ops_of_one_micro_batch(stages, optimizer_function=sgd(), kernels="xla=all in_flight=1")

    assert counted(1) == counted(4)
    assert counted(1)[CALL] == 4


def test_dropout_lookups_and_labels_stay_inside_the_function():
    def stage(x):
        ids = tf.cast(tf.fill([3], x), tf.int32) % 4
        logits = layers("b", tf.nn.dropout(layers("a", tf.gather(weight("table", [4, 4]) * x, ids)), rate=0.5))
        return tf.reduce_sum(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=ids, logits=logits))

    counted = ops_of_one_micro_batch([stage], optimizer_function=sgd(), kernels="xla=all in_flight=1")
    assert counted[CALL] == 2
    assert not [name for name in counted if re.search("Random|Gather|Softmax|Segment|Assert|MatMul", name)]


def test_an_op_that_xla_lacks_divides_a_segment_and_the_rest_is_compiled():
    def stage(x):
        h = tf.strings.to_number(tf.as_string(layers("a", widened(x))))
        return layers("b", h)

    counted = ops_of_one_micro_batch([stage], jit=True)
    assert (counted[CALL], counted["AsString"], counted["Tanh"]) == (2, 1, 0)


@pytest.mark.parametrize("batched", [True, False])
def test_a_batch_of_unknown_size_is_compiled_and_other_varying_shapes_are_reported(graph, caplog, batched):
    rows = tf.data.Dataset.from_tensors([1.0] * 4).repeat(5).batch(2)
    infeed = ps.InfeedQueue(rows if batched else tf.data.Dataset.range(1, 4).map(lambda n: tf.ones([n, 4])))
    op = ps.pipeline(
        [lambda x: tf.reduce_sum(layers("a", x))],
        3,
        infeed_queue=infeed,
        optimizer_function=sgd(),
        outfeed_mask=[1],
        kernels="xla=all",
    )
    with started(infeed) as session:
        counted = ops_run(session, op)
    assert bool(counted["Tanh"]) == ("Ops whose shapes vary are not compiled" in caplog.text) == (not batched)


@pytest.mark.parametrize(
    "stage",
    [
        lambda x: tf.reduce_sum(tf.range(x + 1)),  # would be compiled anew for each value
        lambda x: tf.cumsum(tf.cast([x, x], tf.uint8)),
        lambda x: tf.cast(x * 300, tf.uint8),
        lambda x: tf.one_hot(tf.cast(x, tf.uint8), 300),
        lambda x: tf.raw_ops.Round(x=tf.cast(x, tf.int32)),
        lambda x: tf.raw_ops.Equal(x=[x] * 2, y=[x] * 3, incompatible_shape_error=False),
        lambda x: tf.einsum("ii->i", tf.fill([2, 2], x)),
    ],
)
def test_forms_that_xla_would_fail_or_change_stay_outside(graph, stage):
    np.testing.assert_equal(*(run_once([stage], 2, counting(), jit=jit) for jit in (False, True)))
    compiled = {node.op for function in graph.as_graph_def().library.function for node in function.node_def}
    assert not compiled & {"Range", "Cumsum", "OneHot", "Round", "Equal", "Einsum"}


def test_weights_are_cast_once_a_step(graph):
    stages = [lambda x: layers("a", widened(x)), lambda h: tf.reduce_sum(layers("b", h))]
    run_once(stages, 2, counting(), optimizer_function=sgd(), jit=True, precision=ps.PrecisionPolicy.parse("bfloat16"))
    calls = [op for op in graph.get_operations() if op.type == CALL and "/stage_" in op.name]
    kernels = [tensor for op in calls for tensor in op.inputs if tensor.shape == [4, 4]]
    assert len(kernels) >= 6 and {tensor.dtype for tensor in kernels} == {tf.bfloat16}


def test_a_compiled_backward_pass_redoes_what_is_cheaper_than_its_stash():
    def stashed(jit):
        def first(x):
            h = tf.matmul(widened(x), weight("up", [4, 64]))
            return tf.matmul(0.5 * h * (1 + tf.erf(h * 0.7)), weight("down", [64, 4]))

        with tf.Graph().as_default() as graph:
            ps.pipeline(
                [first, tf.reduce_sum], 2, infeed_queue=counting(), optimizer_function=sgd(), outfeed_mask=[1], jit=jit
            )
            tensors = [tensor for link in built_pipelines(graph)[0].partition.links.values() for tensor in link]
            return sum(tensor.shape == [3, 64] for tensor in tensors)

    assert (stashed(False), stashed(True)) == (4, 1)


@pytest.mark.parametrize("bad", [-1, 3])
@pytest.mark.parametrize("kernels", ["xla=all in_flight=1", "xla=all in_flight=3"])
@pytest.mark.parametrize(
    "use, phrase",
    [
        (lambda h, index: tf.gather(h, [0, index]), r"indices = {} is not in \[0, 3\)"),
        (
            lambda h, index: tf.nn.sparse_softmax_cross_entropy_with_logits(labels=[index] * 4, logits=tf.transpose(h)),
            r"label value of {} which is outside the valid range of \[0, 3\)",
        ),
    ],
    ids=["gather", "label"],
)
def test_a_bad_index_names_its_stage_and_leaves_the_step_undone(use, phrase, kernels, bad):
    def last(x, h):
        return tf.reduce_sum(use(h, tf.where(tf.equal(x, 1), bad, 2)))

    infeed, outfeed = counting(), ps.OutfeedQueue()
    stages = [lambda x: (x, widened(scalar())), last]
    op = ps.pipeline(stages, 4, infeed_queue=infeed, outfeed_queue=outfeed, optimizer_function=sgd(), kernels=kernels)
    losses = outfeed.dequeue()[0]
    with started(infeed) as session:
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"In stage 1 \(last\): .*" + phrase.format(bad)):
            session.run(op)
        assert variable_values(session) == {"w": 1}
        session.run(op)
        assert len(session.run(losses)) == 4


@pytest.mark.parametrize(
    "stage",
    [
        lambda x, n: tf.unsorted_segment_sum([x], [n], 2),
        lambda x, n: tf.slice([x, x], [n], [1]),
        lambda x, n: tf.stack([x, x])[n],
        lambda x, n: tf.gather_nd([x, x], [[n]]),
        lambda x, n: tf.tensor_scatter_nd_add([[x] * 9] * 2, [[n, 0]], [x]),
        lambda x, n: tf.pow(2, 1 - n),
    ],
    ids=["segments", "slice", "item", "gather_nd", "scatter", "power"],
)
def test_other_values_that_xla_would_let_by_still_raise(stage):
    with pytest.raises(tf.errors.InvalidArgumentError):
        run_once([lambda x: stage(x, tf.cast(x, tf.int32)) + 1], 3, counting(), jit=True)


def test_a_bad_index_raises_in_what_runs_once_a_step():
    with pytest.raises(tf.errors.InvalidArgumentError, match="not in"):
        run_once(
            [lambda n, x: x * tf.gather(weight("w", [2]) + 1, n)], 1, counting(), inputs=[tf.constant(2)], jit=True
        )


@pytest.mark.parametrize("name, settings", [("bert-tiny", {"vocab_size": 200}), ("digits", {})])
def test_each_action_of_our_own_models_is_one_function_in_bfloat16(name, settings):
    settings = {"generated_data": True, "precision_policy": "bfloat16", "kernels": "xla=all in_flight=1", **settings}
    model = load_job(name, overrides=[settings]).model
    with fresh_graph(model.config):
        runner = Runner(model, Mode.TRAIN)
        runner.build(model.train_data(0))
        live = in_order([runner.outputs["loss"].op], sources)
    in_actions = collections.Counter(op.type for op in live if re.search(r"/stage_\d/(F|BW)/", op.name))
    assert in_actions[CALL] == 2 * len(runner.program.stages)
    assert not operations.CONTRACTIONS & set(in_actions)


@pytest.mark.parametrize("dtype", [tf.float32, tf.float16, tf.bfloat16, tf.float64], ids=lambda dtype: dtype.name)
def test_draws_are_the_same_bit_for_bit(dtype):
    def drawn(jit):
        with tf.Graph().as_default():
            tf.set_random_seed(3)
            stages = [same, lambda x: tf.cast(tf.random.uniform([7, 3], dtype=dtype), tf.float64)]
            return run_once(stages, 3, counting(), repeat_count=2, replicas=2, jit=jit)[0]

    np.testing.assert_array_equal(drawn(True), drawn(False))


@pytest.mark.parametrize(
    "make",
    [
        lambda: tf.train.MomentumOptimizer(0.05, 0.9, use_nesterov=True),
        lambda: tf.train.RMSPropOptimizer(0.05),
        lambda: tf.train.AdagradOptimizer(0.05),
        lambda: optim.ClipByGlobalNorm(optim.AdamW(0.05, weight_decay=0.1, epsilon=1e-3), 0.5),
        lambda: optim.LossScaleOptimizer(tf.train.AdamOptimizer(0.05, epsilon=1e-3), optim.DynamicScale(4.0)),
    ],
    ids=["momentum", "rmsprop", "adagrad", "clipped_adamw", "dynamic_scale"],
)
def test_a_compiled_update_is_the_optimizers_own(make):
    def result(jit):
        return run_pipelined(
            Case(models.plain, wrap=lambda _: make(), options={"jit": jit, "devices": ["/CPU:0", "/CPU:1"]})
        )

    assert_same(result(True), result(False))


def test_xla_has_every_op_that_may_be_compiled():
    run_once([lambda x: x * x + 1], 1, counting(), jit=True)  # XLA registers its kernels when it first compiles
    for device in ("XLA_CPU_JIT", "XLA_GPU_JIT"):
        lacking = [
            name
            for name in sorted(operations.COMPILABLE)
            if device not in {kernel.device_type for kernel in tfcompat.registered_kernels(name)}
        ]
        assert lacking == []
