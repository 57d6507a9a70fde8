import numpy as np
import pytest

import pipestages as ps
from pipestages.core.wrapper import OptimizerWrapper
from pipestages.tfcompat import tf
from tests.engine import models
from tests.engine.harness import (
    Case,
    assert_same,
    counting,
    run_once,
    run_pipelined,
    run_plain,
    same,
    scalar,
    sgd,
    started,
)

# Four replicas of a pipeline on two logical devices.
FOLDINGS = {
    "folded": None,
    "half_folded": [f"/CPU:{n}" for n in range(4)],
    "side_by_side": [f"/CPU:{n}" for n in range(8)],
}
foldings = pytest.mark.parametrize("devices", list(FOLDINGS.values()), ids=list(FOLDINGS))
# For larger models. Half folded has both lanes and copies, and half the graph of side by side.
some_foldings = pytest.mark.parametrize(
    "devices",
    [
        pytest.param(devices, id=name, marks=[pytest.mark.exhaustive] if name == "side_by_side" else [])
        for name, devices in FOLDINGS.items()
    ],
)


class ClipsEachReplica(OptimizerWrapper):
    def apply_gradients(self, pairs):
        return ps.CrossReplicaOptimizer(self.opt).apply_gradients(
            [(tf.clip_by_value(g, -0.05, 0.05), v) for g, v in pairs]
        )


@some_foldings
def test_replicas_equal_the_plain_loop(devices):
    options = {"devices": devices, "device_mapping": [0, 1, 0]}
    for model, reduction in [(models.state_that_feeds_the_loss, "sum"), (models.weighted_loss, "running_mean")]:
        case = Case(model, count=3, replicas=4, reduction=reduction, options=options)
        assert_same(run_pipelined(case), run_plain(case))


@some_foldings
def test_the_optimizer_may_treat_each_replicas_gradient_before_they_are_averaged(devices):
    options = {"devices": devices, "device_mapping": [0, 1, 0]}
    case = Case(
        models.tied_embedding, count=2, replicas=4, reduction="running_mean", wrap=ClipsEachReplica, options=options
    )
    assert_same(run_pipelined(case), run_plain(case, lambda gradient: np.clip(gradient, -0.05, 0.05)))


def test_wrapping_twice_changes_nothing():
    twice = Case(models.plain, replicas=3, wrap=lambda opt: ps.CrossReplicaOptimizer(ps.CrossReplicaOptimizer(opt)))
    assert_same(run_pipelined(twice), run_pipelined(Case(models.plain, replicas=3)), exactly=True)


@foldings
def test_cross_replica_ops_inside_stages_and_their_gradients(devices):
    def first(x):
        h = scalar() * x
        return h * ps.cross_replica_mean(h, 2), ps.replica_index()

    def last(h, index):
        return index, ps.cross_replica_sum(1.0), ps.cross_replica_sum(h) * tf.cast(index, tf.float32)

    function = sgd(1e-3, ps.CrossReplicaOptimizer)
    options = {"replicas": 4, "devices": devices, "recompute": True, "optimizer_function": function}
    (index, four, losses), variables = run_once([first, last], 3, counting(), **options)
    x = np.arange(12.0).reshape(3, 2, 2)
    expected = (x * x.mean(2, keepdims=True)).sum((1, 2))[:, None] * np.arange(4)
    assert (index.tolist(), four.tolist()) == ([[0, 1, 2, 3]] * 3, [[4] * 4] * 3)
    np.testing.assert_allclose(losses, expected)
    assert variables["w"] == pytest.approx(1 - 1e-3 * 2 * expected.sum() / 4, rel=1e-5)  # the loss is quadratic in w


@foldings
def test_outfeeds_have_a_replica_axis(devices):
    newest, per_step, infeed = ps.OutfeedQueue("LAST"), ps.OutfeedQueue(), counting()

    class Inspecting(OptimizerWrapper):
        def apply_gradients(self, pairs):
            per_step.enqueue([pairs[0][0], ps.cross_replica_sum(pairs[0][0], 2)])
            return ps.CrossReplicaOptimizer(self.opt).apply_gradients(pairs)

    def first(x):
        newest.enqueue(x)
        return x, scalar() * x

    sums = ps.OutfeedQueue()
    options = {"outfeed_queue": sums, "accumulate_outfeed": True, "optimizer_function": sgd(wrap=Inspecting)}
    op = ps.pipeline([first, same], 2, infeed_queue=infeed, replicas=4, devices=devices, **options)
    with started(infeed) as session:
        session.run(op)
        assert session.run(newest.dequeue()).tolist() == [4, 5, 6, 7]
        assert session.run(sums.dequeue())[0].tolist() == [[4, 6, 8, 10]]
        assert [v.tolist() for v in session.run(per_step.dequeue())] == [[[4, 6, 8, 10]], [[10, 10, 18, 18]]]
        assert session.run(scalar()) == -6


def test_replicas_that_would_drift_are_refused():
    with pytest.raises(ValueError, match="own value to w.*CrossReplicaOptimizer"):
        run_once([lambda x: scalar() * x, same], 2, counting(), replicas=2, optimizer_function=sgd())


def test_a_cross_replica_op_inside_a_conditional_is_refused():
    with pytest.raises(ValueError, match="stage 0.*inside a conditional"):
        run_once([lambda x: tf.cond(x > 0, lambda: ps.cross_replica_sum(x), lambda: x)], 2, counting(), replicas=2)


def test_the_graph_does_not_grow_with_folded_replicas():
    def nodes(replicas):
        with tf.Graph().as_default() as graph:
            stages = [lambda x: ps.cross_replica_mean(scalar() * x), same]
            function = sgd(wrap=ClipsEachReplica)
            ps.pipeline(
                stages, 4, infeed_queue=counting(), replicas=replicas, optimizer_function=function, outfeed_mask=[True]
            )
            return len(graph.get_operations())

    assert nodes(2) == nodes(64)
