"""Pipelines on several workers leave what a plain loop would, and what they would in one process."""

import functools
from dataclasses import replace

import numpy as np
import pytest

import pipestages as ps
from pipestages.graph.walking import in_order, sources
from pipestages.optim import LAMB, ClipByGlobalNorm, DynamicScale, LossScaleOptimizer
from pipestages.tfcompat import tf
from tests.cluster import servers
from tests.cluster.servers import DEVICES, workers
from tests.cluster.traffic import TracedRun
from tests.engine import models
from tests.engine.conftest import graph  # noqa: F401
from tests.engine.harness import (
    Case,
    assert_same,
    counting,
    dense,
    run_once,
    run_pipelined,
    run_plain,
    same,
    scalar,
    sgd,
    started,
)
from tests.engine.kernels.test_tuning import LONG, cache, quick_trials, timed  # noqa: F401
from tests.engine.test_replicas import ClipsEachReplica

DIVIDED = {"replicated_optimizer_state_sharding": True}


def mixed():
    """A tied table, batch norm, a conditional on a weight, a variable made outside, and a weighted loss."""
    first, middle, last = models.tied_embedding()
    outer = tf.get_variable("outer", initializer=[1.0, 0.5, -1.0, 2.0], use_resource=True)

    def busy(h, ids):
        h, ids = middle(models.normalize("norm", h), ids)
        return tf.cond(h[0, 0] > 0, lambda: h * outer, lambda: h + outer), ids

    return [first, busy, lambda h, ids: (last(h, ids), tf.cast(1 + ids[0], tf.float32))]


LAYOUTS = {
    "stages": (3, Case(mixed, options={"pipeline_schedule": "ZeroBubble", "recompute": True})),
    "replicas": (2, Case(mixed, replicas=4, reduction="mean", options={"device_mapping": [0, 0, 0]})),
    "both": (4, Case(mixed, replicas=2, optimizer="adam", options={"device_mapping": [0, 1, 0], **DIVIDED})),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_variable_equals_the_plain_loop(layout):
    count, case = LAYOUTS[layout]
    expected = run_plain(case)
    with workers(count):
        assert_same(run_pipelined(case), expected)


@timed
@pytest.mark.parametrize("layout", ["small", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in LAYOUTS)])
def test_kernels_are_timed_on_the_workers(layout, quick_trials):  # noqa: F811
    count, case = LAYOUTS.get(layout, (2, Case(models.plain, options={"device_mapping": [0, 0, 1]})))
    case = replace(case, options={**case.options, "expected_steps": LONG})
    expected = run_plain(case)
    with workers(count):
        assert_same(run_pipelined(case), expected)
    assert quick_trials() >= 3


def test_a_number_of_threads_is_reported_since_the_servers_have_their_own(caplog):
    with workers(2):
        op = ps.pipeline([same, lambda x: None], 1, infeed_queue=counting(), kernels="threads=3")
    assert ps.kernels_of(op).threads == 1 and "threads=3 has no effect on a cluster" in caplog.text


@pytest.mark.parametrize("steps", [1, pytest.param(2, marks=pytest.mark.thorough)])
def test_an_enclosing_device_scope_may_choose_the_worker(steps):
    with tf.device("/job:worker/task:1"):
        infeed, stages = counting(), [lambda x: x * scalar(), same]
        options = {"repeat_count": steps, "optimizer_function": sgd(), "outfeed_mask": [True]}
        op = ps.pipeline(stages, 4, infeed_queue=infeed, **options)
    with ps.Session(servers.target()) as session:
        session.run([tf.global_variables_initializer(), infeed.initializer])
        session.run(op)
        assert session.run(scalar()) == 1 - sum(range(4 * steps))


def test_the_first_stage_starts_without_word_from_other_workers():
    with workers(2):
        stages = [lambda x: scalar() * x, lambda x: tf.tanh(scalar("v") * x)]
        op = ps.pipeline(stages, 2, infeed_queue=counting(), outfeed_queue=ps.OutfeedQueue(), optimizer_function=sgd())
    entries = [one for one in op.graph.get_operations() if one.type == "Enter" and "/device/" in one.name]
    entries = [one for one in entries if one.device == DEVICES[0]]
    awaited = {one.device for one in in_order(entries, sources) if one.type != "VarHandleOp"}
    assert entries and DEVICES[0] in awaited and DEVICES[1] not in awaited


def test_a_users_own_servers_give_the_same_dropout_as_one_process():
    def model():
        return models.around(lambda h: tf.nn.dropout(dense("middle", h), rate=0.5))

    spread = Case(model, options={"devices": DEVICES[1:], "recompute": True})
    result = run_pipelined(spread, functools.partial(ps.Session, servers.target()))
    assert_same(result, run_pipelined(Case(model)))


def test_each_replicas_gradient_may_be_treated_before_the_mean():
    case = Case(models.plain, count=2, replicas=4, wrap=ClipsEachReplica, options={"device_mapping": [0, 0, 0]})
    expected = run_plain(case, lambda gradient: np.clip(gradient, -0.05, 0.05))
    with workers(2):
        assert_same(run_pipelined(case), expected)


def test_an_update_inside_a_conditional_spans_the_workers():
    def wrap(_):
        return ps.CrossReplicaOptimizer(LossScaleOptimizer(ClipByGlobalNorm(LAMB(0.05), 0.1), DynamicScale()))

    case = Case(models.plain, replicas=2, wrap=wrap, options={"device_mapping": [0, 0, 1], **DIVIDED})
    expected = run_pipelined(case)
    with workers(4):
        assert_same(run_pipelined(case), expected)


def test_inference_with_a_tensor_for_a_count_and_replicas_that_meet_in_a_stage():
    count = tf.placeholder(tf.int32, [])
    with workers(4):
        stages = [same, lambda x: (x, ps.cross_replica_sum(x))]
        (values, sums), _ = run_once(stages, count, counting(), feed={count: 20}, replicas=2)
    assert values.tolist() == np.arange(40).reshape(20, 2).tolist()
    assert sums.tolist() == [[4 * n + 1] * 2 for n in range(20)]


def test_python_runs_on_the_chief(caplog):
    def doubled(x):
        return tf.cond(x > 2, lambda: tf.reshape(tf.numpy_function(lambda v: v + v, [x], tf.float32), []), lambda: x)

    with workers(4):
        infeed = ps.InfeedQueue(tf.data.Dataset.from_generator(lambda: iter(range(6)), tf.float32, []))
        outfeed = ps.OutfeedQueue()
        op = ps.pipeline([same, doubled], 3, infeed_queue=infeed, outfeed_queue=outfeed, replicas=2)
        with started(infeed) as session:
            run = TracedRun(session, op)
            assert session.run(outfeed.dequeue())[0].tolist() == [[0, 1], [2, 6], [8, 10]]
    assert run.devices_of("PyFunc") == run.devices_of("IteratorGetNext") == {0}
    assert "The chief reads the data of all replicas" in caplog.text


def test_a_step_that_fails_or_runs_out_of_data_changes_nothing():
    def last(x, loss):
        with tf.control_dependencies([tf.Assert(tf.not_equal(x, limit), ["a bad example"])]):
            return tf.identity(loss)

    limit, function = tf.placeholder(tf.float32, []), sgd(wrap=ps.CrossReplicaOptimizer)
    with workers(4):
        infeed, outfeed = counting(7), ps.OutfeedQueue()
        options = {"infeed_queue": infeed, "outfeed_queue": outfeed, "optimizer_function": function, "replicas": 2}
        op, losses = ps.pipeline([lambda x: (x, scalar() * x), last], 2, **options), outfeed.dequeue()[0]
        with started(infeed) as session:
            with pytest.raises(tf.errors.InvalidArgumentError, match="a bad example"):
                session.run(op, {limit: 1})
            session.run(infeed.initializer)
            session.run(op, {limit: -1})
            with pytest.raises(tf.errors.OutOfRangeError):
                session.run(op, {limit: -1})
            assert (session.run(scalar()), session.run(losses).tolist()) == (-2, [[0, 1], [2, 3]])


def test_sessions_on_the_same_servers_share_nothing():
    variable = scalar()
    with workers(2), started(), ps.Session() as other, pytest.raises(tf.errors.OpError, match="w"):
        other.run(variable)


def test_a_session_needs_the_cluster_that_its_pipeline_runs_on():
    ps.pipeline([same, lambda x: None], 1, infeed_queue=counting(), devices=DEVICES[:2])
    with pytest.raises(ValueError, match="task:1.*in no cluster"):
        ps.Session()
