"""The eager step, the Keras door and the planner on a cluster."""

import numpy as np
import pytest

import pipestages as ps
from pipestages import engine
from pipestages.compose.keras.tasks import Mode
from pipestages.planner import choice
from pipestages.schedule import LayerCost, Limits, Profile
from pipestages.tfcompat import IS_TF1, tf
from tests.cluster.servers import DEVICES, workers
from tests.compose.keras.conftest import any_keras  # noqa: F401
from tests.compose.keras.helpers import assert_close, fit_both, numbers, two_dense

X, Y = numbers(16, 3), numbers(16, 1, seed=1)


def devices_of(programs):
    return {device for one in programs._built.values() for device in engine.find_built(one.op).placement.used}


@pytest.mark.parametrize("count, replicas", [(2, 1), pytest.param(4, 2, marks=pytest.mark.thorough)])
def test_keras_fits_on_workers(any_keras, count, replicas):  # noqa: F811
    build = two_dense(any_keras, "adam", metrics=["mae"])
    with workers(count):
        plain, wrapper = fit_both(build, X, Y, options={"replicas": replicas}, validation_data=(X, Y))
        assert_close(wrapper.predict(X, batch_size=2), plain.predict(X, verbose=0))
    assert devices_of(wrapper._runner._programs[Mode.FIT][1]) == set(DEVICES[:count])


@pytest.mark.skipif(IS_TF1, reason="eager execution needs TensorFlow 2")
@pytest.mark.parametrize("wrap", [lambda step: step, tf.function], ids=["eagerly", "in a function"])
def test_the_eager_step_runs_on_workers_and_sees_writes_between_steps(wrap):
    weight, seen = tf.Variable(3.0, use_resource=True), tf.Variable(0, trainable=False, use_resource=True)

    def last(x):
        seen.assign_add(tf.size(x))
        return tf.square(x)

    optimizer = tf.train.GradientDescentOptimizer(0.25)
    with workers(2):
        step = ps.PipelinedStep([lambda x: x * weight, last], tf.abs, optimizer, 2, variables=[weight])
        call = wrap(lambda x: step(x))
        assert [float(call(np.ones(4, "float32"))) for _ in range(2)] == [9, 2.25]
        weight.assign(2)
        assert float(call(np.ones(4, "float32"))) == 4
        assert [float(gradient) for gradient in step.gradients(np.ones(4, "float32"))[1]] == [2]
    assert (float(weight), int(seen)) == (1, 16)
    assert all(devices_of(programs) == set(DEVICES[:2]) for programs in step._programs.values())


def test_the_planner_keeps_a_large_tensor_off_the_network():
    sizes = [0, 1e3, 1e12, 1e3]
    profile = Profile(tuple(LayerCost(str(n), 1 + n // 3 / 9, 2, boundary=size) for n, size in enumerate(sizes)))
    assert list(map(len, choice.choose_plan(profile, 8, Limits(2)).stages)) == [2, 2]
    with workers(2):
        assert list(map(len, choice.choose_plan(profile, 8, Limits(2)).stages)) == [3, 1]
