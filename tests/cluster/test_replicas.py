"""Replicas with devices of their own: each updates its own weights, or a slice, and all equal a plain loop's."""

import functools
import re
import time

import numpy as np
import pytest

import pipestages as ps
from pipestages import optim
from pipestages.core.wrapper import OptimizerWrapper
from pipestages.engine.buffers import mirrors
from pipestages.graph.fingerprints import checksum
from pipestages.graph.walking import in_order, sources
from pipestages.tfcompat import tf
from tests.cluster import servers
from tests.cluster.servers import DEVICES, workers
from tests.cluster.traffic import TracedRun, number_of
from tests.engine import harness
from tests.engine.conftest import graph  # noqa: F401
from tests.engine.harness import Case, assert_same, dense, run_pipelined, run_plain, started, variable_values, weight

CPUS = [f"/device:CPU:{index}" for index in range(4)]
SLICED = {"replicated_optimizer_state_sharding": True}
thorough = functools.partial(pytest.param, marks=pytest.mark.thorough)


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    """So that tiny models have large and small weights, and several buckets."""
    monkeypatch.setattr("pipestages.engine.partition.update_groups.LARGE", 20)
    monkeypatch.setattr("pipestages.engine.buffers.mirrors.BUCKET_BYTES", 400)


@pytest.fixture
def said(monkeypatch):
    lines = []
    monkeypatch.setattr("pipestages.engine.lower.replication.report_once", lines.append)
    return lines


def odd_shapes():
    """A tied table that no number of replicas divides, a kernel to slice on an inner axis, and a frozen weight."""

    def first(x, ids, y):
        h = tf.nn.embedding_lookup(weight("table", [7, 5]), ids) + tf.matmul(
            x, weight("frozen", [4, 5], trainable=False)
        )
        return tf.tanh(tf.matmul(h, weight("kernel", [1, 5, 6])[0])), y

    def last(h, y):
        logits = tf.matmul(dense("dense", h, 5), weight("table", [7, 5]), transpose_b=True)
        return harness.squared_error(logits[:, :4], y)

    return [first, last]


class Treating(OptimizerWrapper):
    def __init__(self, treat):
        super().__init__(tf.train.MomentumOptimizer(0.05, 0.9))
        self._treat = treat

    def apply_gradients(self, pairs):
        return super().apply_gradients([(self._treat(gradient), variable) for gradient, variable in pairs])


def by_element_and_whole(g):
    g = tf.where(tf.reduce_all(tf.is_finite(g)), tf.clip_by_norm(g, 0.2), tf.zeros_like(g))
    ramp = np.linspace(0, 0.1, g.shape.num_elements(), dtype=np.float32).reshape(g.shape.as_list())
    return (g - tf.reduce_mean(g)) / (1 + tf.reduce_max(tf.abs(g))) + ramp


def through_python(g):
    return tf.reshape(tf.numpy_function(np.tanh, [g], g.dtype), g.shape)


def scaled(optimizer, initial=4.0):
    return optim.LossScaleOptimizer(optimizer, optim.DynamicScale(initial=initial))


# Each with the factor that its loss scale puts on the gradients.
OPTIMIZERS = {
    "sgd": (lambda: tf.train.GradientDescentOptimizer(0.05), 1),
    "adam": (lambda: tf.train.AdamOptimizer(0.05, epsilon=1e-3), 1),
    "adagrad": (lambda: tf.train.AdagradOptimizer(0.05), 1),
    "adamw": (lambda: optim.LossScaleOptimizer(optim.AdamW(0.05, epsilon=1e-3, weight_decay=0.1), 8.0), 8),
    "lars": (lambda: optim.LARS(0.5, eta=0.1, weight_decay=0.1), 1),
    "lamb": (lambda: scaled(optim.ClipByGlobalNorm(optim.LAMB(0.05, epsilon=1e-3, blocks={"kernel": 2}), 0.1)), 4),
    "reductions": (lambda: Treating(by_element_and_whole), 1),
    "rows": (lambda: Treating(lambda g: g - tf.reduce_mean(g, 0)), 1),
    "python": (lambda: Treating(through_python), 1),
}


def compare(monkeypatch, name, replicas, session_class=ps.Session, **options):
    make, scale = OPTIMIZERS[name]
    monkeypatch.setitem(harness.OPTIMIZERS, name, lambda rate: make())
    case = Case(odd_shapes, count=2, steps=3, optimizer=name, reduction="mean", replicas=replicas, options=options)
    assert_same(run_pipelined(case, session_class), run_plain(case, lambda gradient: scale * gradient))


@pytest.mark.parametrize("options", [{}, SLICED], ids=["whole", "sliced"])
@pytest.mark.parametrize("name", ["lamb", *map(thorough, ["sgd", "adagrad", "adamw", "lars", "reductions"])])
def test_optimizers_on_three_devices_equal_the_plain_loop(monkeypatch, said, name, options):
    compare(monkeypatch, name, 3, devices=CPUS[:3], device_mapping=[0, 0], **options)
    assert not said


@pytest.mark.parametrize(
    "name, replicas, options",
    [
        ("adam", 3, {"device_mapping": [0, 0], "devices": [DEVICES[2], DEVICES[0], DEVICES[1]], **SLICED}),
        thorough("lamb", 4, {}),
        thorough("lamb", 2, SLICED),
        thorough("adam", 2, {"kernels": "xla=all", **SLICED}),
    ],
)
def test_collectives_between_workers_equal_the_plain_loop(monkeypatch, said, name, replicas, options):
    with workers(4):
        compare(monkeypatch, name, replicas, **options)
    assert not said


@pytest.mark.thorough
def test_a_users_own_servers_need_no_collectives(monkeypatch):
    monkeypatch.delattr("pipestages.tfcompat.collective")
    compare(monkeypatch, "adam", 2, functools.partial(ps.Session, servers.target()), devices=DEVICES)


@pytest.mark.parametrize("name, op", [("rows", "Mean"), thorough("python", "PyFunc")])
def test_an_update_that_cannot_be_sliced_stays_whole_and_is_reported(monkeypatch, said, name, op):
    compare(monkeypatch, name, 2, devices=CPUS[:2], device_mapping=[0, 0], **SLICED)
    assert re.search(f"updates .*table.* for all.* the op {op}", said[0])


def build(optimizer=None, stages=None, **options):
    """A step on the same data each time, whose first input scales the loss."""
    optimizer, factor = optimizer or OPTIMIZERS["adam"][0](), tf.placeholder_with_default(1.0, [])
    first, last = stages or odd_shapes()
    infeed = ps.InfeedQueue(tf.data.Dataset.from_tensor_slices(harness.examples(2)).repeat())
    op = ps.pipeline(
        [first, lambda *values: factor * last(*values)],
        2,
        infeed_queue=infeed,
        outfeed_queue=ps.OutfeedQueue(),
        optimizer_function=lambda loss: ps.OptimizerFunctionOutput(ps.CrossReplicaOptimizer(optimizer), loss),
        replicas=2,
        **options,
    )
    return op, infeed, factor


def named(name):
    return next(variable for variable in tf.global_variables() if variable.op.name == name)


def assert_values(values, expected, **tolerance):
    assert sorted(values) == sorted(expected)
    for name, value in expected.items():
        np.testing.assert_allclose(values[name], value, err_msg=name, **(tolerance or {"rtol": 2e-5, "atol": 2e-6}))


def disturbed_run(folder, **options):
    """The variables after each step, with every kind of write between the steps."""
    with tf.Graph().as_default():
        op, infeed, _ = build(**options)
        saver, table, moment = tf.train.Saver(), named("table"), named("table/Adam")
        with started(infeed) as session:
            writes = [
                lambda: saver.save(session, str(folder / "model")),
                functools.partial(session.run, table.assign(table[::-1])),
                functools.partial(
                    session.run, [moment.assign_add(tf.ones([7, 5])), named("frozen").assign(tf.ones([4, 5]))]
                ),
                lambda: named("kernel/Adam_1").load(np.ones([1, 5, 6]), session),
                lambda: saver.restore(session, str(folder / "model")),
                functools.partial(session.run, tf.global_variables_initializer()),
                lambda: None,
            ]
            states = []
            for write in writes:
                session.run(op)
                states.append(variable_values(session))
                write()
            assert not session.run(tf.report_uninitialized_variables()).size
    return states


@pytest.mark.parametrize("options", [thorough({}), SLICED], ids=["whole", "sliced"])
def test_replicas_follow_every_write_and_checkpoints_open_on_any_layout(tmp_path, options):
    expected = disturbed_run(tmp_path)
    with workers(2):
        states = disturbed_run(tmp_path, device_mapping=[0, 0], **options)
    for state, wanted in zip(states, expected):
        assert_values(state, wanted)
    assert_values(states[5], states[1], rtol=0)  # a restore goes on bit for bit
    stored = tf.train.load_checkpoint(str(tmp_path / "model"))
    assert_values({name: stored.get_tensor(name) for name in stored.get_variable_to_shape_map()}, states[0], rtol=0)


@pytest.mark.parametrize("xla", ["all", thorough("elementwise")])
def test_replicas_stay_equal_to_the_last_bit_with_compiled_kernels(xla):
    """Or each run would begin by sending all weights and state round."""

    def first(x, ids, y):
        return tf.tanh(dense("wide", tf.tanh(dense("in", x, 300)), 131)), y

    stages = [first, lambda h, y: harness.squared_error(dense("out", h, 4), y)]
    layout = {"devices": CPUS[:2], "device_mapping": [0, 0], "repeat_count": 4, "kernels": f"xla={xla}"}
    op, infeed, _ = build(OPTIMIZERS["reductions"][0](), stages, **layout)
    handles = [one for one in tf.get_default_graph().get_operations() if one.type == "VarHandleOp"]
    copies = [mirrors.read(one.outputs[0]) for one in handles if b"mirror" in one.get_attr("shared_name")]
    with started(infeed) as session:
        session.run(op)
        originals, copies = session.run([tf.global_variables(), copies])
    assert len(copies) == 12 and {one.tobytes() for one in copies} <= {one.tobytes() for one in originals}


@pytest.mark.thorough
@pytest.mark.parametrize("options", [{}, SLICED], ids=["whole", "sliced"])
def test_an_overflow_is_skipped_by_all_replicas(options):
    op, infeed, factor = build(scaled(optim.AdamW(0.05)), devices=CPUS, **options)
    with started(infeed) as session:
        session.run(op)
        before = variable_values(session)
        session.run(op, {factor: np.inf})
        after = variable_values(session)
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert changed == {"loss_scale/scale", "loss_scale/good_steps", "loss_scale/skipped_steps"}


@pytest.mark.thorough
def test_a_failure_in_the_cool_down_leaves_the_collectives_working():
    """TensorFlow gives up a server's collectives for good if a run fails in the middle of one."""
    failures, (first, last) = [], odd_shapes()

    def slow_check(gradient):
        if failures and failures.pop():
            time.sleep(0.3)
            raise ValueError("a bad gradient")
        return gradient

    @tf.custom_gradient
    def checked(h):
        return tf.identity(h), lambda g: tf.reshape(tf.numpy_function(slow_check, [g], g.dtype), h.shape)

    def checking(**fields):
        h, y = first(**fields)
        return checked(h), y

    with workers(4):
        op, infeed, _ = build(stages=[checking, last])
        with started(infeed) as session:
            failures += [True, False, False, False]
            with pytest.raises(tf.errors.OpError, match="a bad gradient"):
                session.run(op)
            session.run(infeed.initializer)
            session.run(op)
            values = variable_values(session)
    with tf.Graph().as_default():
        op, infeed, _ = build()
        with started(infeed) as session:
            session.run(op)
            assert_values(values, variable_values(session))


def test_a_stages_gradients_are_reduced_without_waiting_for_earlier_stages():
    with workers(4):
        build()
    graph_ops = tf.get_default_graph().get_operations()
    waits = {}
    for op in (op for op in graph_ops if op.type.startswith("CollectiveReduce")):
        ends = [
            one for one in in_order([op], sources) if one.type == "Exit" and re.search("/device(_\\d+)?/Exit", one.name)
        ]
        waits.setdefault(number_of(op.device), set()).update(number_of(end.device) for end in ends)
    assert waits[1] == waits[3] == {1, 3} and waits[0] >= {0, 2}


@pytest.mark.thorough
def test_each_replica_holds_only_its_slice():
    with workers(4):
        op, infeed, _ = build(**SLICED)
        with started(infeed) as session:
            session.run(op)
            run = TracedRun(session, op)
            assert not session.run(tf.raw_ops.VarIsInitializedOp(resource=named("table/Adam").handle))
            session.run(tf.raw_ops.AssignVariableOp(resource=named("table/Adam").handle, value=tf.zeros([7, 5])))
            with pytest.raises(tf.errors.InvalidArgumentError, match="written through its handle"):
                session.run(op)
    slices = [
        node
        for node in run.nodes
        if node.op == "VarHandleOp" and re.search(rb"/slice(_\d+)?$", node.attr["shared_name"].s)
    ]
    held = [0] * 4
    for node in slices:
        held[number_of(node.device)] += tf.TensorShape(node.attr["shape"].shape).num_elements()
    assert held == [2 * (4 * 5 + 5 * 3), 2 * 3 * 5, 2 * (3 * 5 + 5 * 3), 2 * 3 * 5]
    assert run.devices_of("CollectiveGather", "CollectiveGatherV2") == {0, 1, 2, 3}


@pytest.mark.thorough
def test_pipelines_share_sliced_state_only_on_the_same_layout():
    def two_steps(**options):
        optimizer = OPTIMIZERS["adamw"][0]()
        (one, infeed, _), (other, second_infeed, _) = build(optimizer, **options), build(optimizer, **options)
        with started(infeed, second_infeed) as session:
            for op in (one, other, one):
                session.run(op)
            return optimizer, variable_values(session)

    with tf.Graph().as_default():
        _, expected = two_steps()
    optimizer, values = two_steps(devices=CPUS, **SLICED)
    assert_values(values, expected)
    with pytest.raises(ValueError, match="An earlier pipeline has sliced"):
        build(optimizer, devices=CPUS)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_the_checksum_for_gpus_sees_order_signs_and_the_last_bit(dtype):
    value = np.arange(1, 10, dtype=dtype)
    signs, last_bit = (
        value * np.array([1, 1, 1, -1] * 2 + [1], dtype),
        np.nextafter(value, 9 + (value == 9).astype(dtype)),
    )
    with tf.Session() as session:
        sums = session.run([checksum(tf.constant(one)) for one in (value, value, value[::-1], -value, signs, last_bit)])
    assert sums[0] == sums[1] and len(set(sums)) == 5
