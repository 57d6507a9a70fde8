"""Sizes are checked exactly. Times are only checked to exist, since tests share their machine."""

import numpy as np
import pytest

import pipestages as ps
from pipestages import compose
from pipestages.planner import choice
from pipestages.planner.costs.estimate import estimate
from pipestages.planner.search.plans import LayerCost, Limits, Profile
from pipestages.tfcompat import tf
from tests.planner.model import ROWS, TRAINING, WIDE, WIDTH, data, network

NARROW, TABLE = 4 * ROWS * WIDTH, WIDTH * WIDTH


def test_the_profile_has_each_layers_sizes_and_the_tie():
    profile = compose.profile_layers(lambda: (network(), TRAINING, data()), 2, [0.01])
    assert [layer.name for layer in profile.layers] == ["embed", "light", "heavy", "project"]
    assert [layer.parameters for layer in profile.layers] == [TABLE, 0, 2 * WIDTH * WIDE, 0]
    assert [layer.boundary for layer in profile.layers] == [NARROW] * 4
    assert [layer.stash for layer in profile.layers[:3]] == [NARROW, NARROW, 4 * ROWS * WIDE + NARROW]
    # A weight, Adam's two moments and an accumulator; the table's second user has only an accumulator.
    assert [layer.state for layer in profile.layers] == pytest.approx(
        [16 * TABLE, 0, 32 * WIDTH * WIDE, 4 * TABLE], 1e-3
    )
    assert profile.ties == ((0, 3),) and 0 < profile.layers[2].weight_gradient < profile.layers[2].backward
    assert all(layer.forward > 0 and layer.backward > 0 for layer in profile.layers) and profile.update > 0


def test_a_skip_crosses_every_cut_between_its_ends_and_unknown_shapes_come_from_the_run():
    def make():
        layers = [
            compose.Layer("first", lambda x: {"x": x * tf.get_variable("w", []), "skip": tf.tile(x, [1, 2])}),
            compose.Layer("second", lambda x: {"x": tf.tanh(x)}),
            compose.Layer("third", lambda x, skip: {"loss": tf.reduce_mean(x) * tf.reduce_mean(skip)}),
        ]
        dataset = tf.data.Dataset.from_tensors(np.ones(3, "float32")).repeat().batch(5)
        training = compose.Training(lambda: tf.train.GradientDescentOptimizer(0.1), learning_rate=None)
        return compose.Network(layers, "loss", fields="x"), training, dataset

    assert [layer.boundary for layer in compose.profile_layers(make, 2, jit=False).layers] == [60, 180, 180]


def test_the_estimate_agrees_on_sizes_and_finds_the_heavy_layer():
    with tf.Graph().as_default():
        tf.get_variable_scope().set_use_resource(True)
        model = network()
        stages = model.stages(compose.Assignment.one_per_stage(model.layers))
        profile = estimate([layer.name for layer in model.layers], stages, [0.01], data())
    assert [layer.parameters for layer in profile.layers] == [TABLE, 0, 2 * WIDTH * WIDE, 0]
    assert [layer.boundary for layer in profile.layers] == [NARROW] * 4
    assert profile.layers[2].forward > 10 * max(profile.layers[index].forward for index in (0, 1, 3))
    assert (profile.ties, profile.measured) == (((0, 3),), False)


def test_auto_plan_keeps_to_the_schedule_and_the_memory_that_it_is_given():
    options = {"pipeline_schedule": "gpipe", "jit": False}
    plan = compose.auto_plan(lambda: (network(), TRAINING, data()), 8, 1, [0.01], memory=1e6, **options)
    assert plan.options == {"pipeline_schedule": ps.PipelineSchedule.GPipe, "recompute": [True]}


@pytest.mark.parametrize("memory, recompute", [(None, (False, False)), (15, (True, True))])
def test_ipus_recompute_all_stages_or_none(monkeypatch, memory, recompute):
    monkeypatch.setattr(choice, "choose_backend", lambda: "graphcore")
    profile = Profile((LayerCost("a", 1, 2, stash=10), LayerCost("b", 1, 2, stash=10)))
    assert choice.choose_plan(profile, 8, Limits(2, memory)).recompute == recompute
