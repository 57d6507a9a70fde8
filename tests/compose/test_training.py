"""The builder's pipelines against a training loop in NumPy."""

import numpy as np
import pytest

import pipestages as ps
from pipestages import compose, optim
from pipestages.errors import UserError
from pipestages.tfcompat import tf

COUNT, RATE = 3, 0.1
X = np.linspace(0.2, 1.3, 12, dtype=np.float32)
SGD = tf.train.GradientDescentOptimizer


def scale_by(name, value):
    return lambda x: x * tf.get_variable(name, initializer=value, use_resource=True)


def counted(x):
    seen = tf.get_variable("seen", initializer=0.0, trainable=False, use_resource=True)
    with tf.control_dependencies([seen.assign_add(1.0)]):
        return tf.identity(x)


def head(x, label, learning_rate):
    return {"loss": 0.5 * tf.square(x) + label, "weight": label, "scaled_rate": learning_rate / 8}


LAYERS = compose.chain({"a": scale_by("a", 1.0), "count": counted, "b": scale_by("b", 2.0)})
OUTPUTS = ["loss", "learning_rate", "scaled_rate", "weight"]
NETWORK = compose.Network(LAYERS, OUTPUTS, head, inputs="learning_rate", fields=["x", "label"])


def train(training, replicas=1, labels=X, raises=(), **keywords):
    """The variables and the outfed losses after two steps."""
    with tf.Graph().as_default():
        infeed, outfeed = ps.InfeedQueue(tf.data.Dataset.from_tensor_slices((X, labels))), ps.OutfeedQueue()
        assignment, options = compose.Assignment.split_before(LAYERS, ["b"]), compose.stage_options(0.2, [0, 1])
        op = ps.pipeline(
            **compose.pipeline_arguments(NETWORK, assignment, training, options=options),
            replicas=replicas,
            gradient_accumulation_count=COUNT,
            repeat_count=2,
            inputs=[RATE],
            infeed_queue=infeed,
            outfeed_queue=outfeed,
            outfeed_loss=True,
            **keywords,
        )
        assert [row.variables for row in compose.allocation()] == [("a",), ("b",)]
        losses = outfeed.dequeue()
        with ps.Session() as session:
            session.run([tf.global_variables_initializer(), infeed.initializer])
            if raises:
                with pytest.raises(raises, match=optim.NON_FINITE):
                    session.run(op)
            else:
                session.run(op)
            return session.run(({variable.op.name: variable for variable in tf.global_variables()}, losses))


def plain(steps, reduce=np.sum, max_norm=np.inf):
    a, b = 1.0, 2.0
    for x in steps:
        gradient = reduce(x * x) * a * b * np.array([b, a])
        a, b = np.array([a, b]) - RATE * gradient * min(1, max_norm / np.linalg.norm(gradient))
    return {"a": a, "b": b, "seen": len(steps) * COUNT}


@pytest.mark.parametrize(
    "settings",
    [
        {"loss_scale": 8},
        {"loss_scale": 8, "lr_scale": 8},
        {"loss_scale": 8, "lr_scale": 8, "learning_rate": "scaled_rate", "prescaled_rate": True},
        {"loss_scale": optim.ScaleByStep({0: 4, 1: 32})},
    ],
)
def test_the_loss_scale_cancels_exactly_once_and_is_not_outfed(settings):
    found, losses = train(compose.Training(SGD, **settings))
    found.pop("loss_scale/step", None)
    assert found == pytest.approx(plain([X[:3], X[3:6]]), rel=1e-5)
    assert losses[0] == pytest.approx(2 * X[0] ** 2 + X[0])


def test_replicas_are_averaged_and_the_norm_spans_the_stages():
    training = compose.Training(lambda rate: optim.ClipByGlobalNorm(SGD(rate), 2.0), 8, gradient_scale=1 / COUNT)
    assert train(training, replicas=2)[0] == pytest.approx(plain([X[:6], X[6:]], np.mean, 2.0), rel=1e-5)


def test_the_caller_may_add_a_device_mapping_that_the_assignment_leaves_open():
    found, _ = train(compose.Training(SGD, gradient_scale=1 / COUNT), device_mapping=[0, 0])
    assert found == pytest.approx(plain([X[:3], X[3:6]], np.mean), rel=1e-5)


def test_a_loss_weight_is_passed_on():
    found, _ = train(compose.Training(SGD, loss_weight="weight"), reduction_method="mean")
    expected = plain([X[:3], X[3:6]], lambda squares: np.average(squares, weights=np.sqrt(squares)))
    assert found == pytest.approx(expected, rel=1e-5)


def with_infinity_at(position):
    return np.where(np.arange(len(X)) == position, np.float32(np.inf), X)


def test_one_infinite_loss_on_one_replica_skips_the_step_everywhere():
    training = compose.Training(SGD, optim.DynamicScale(8), gradient_scale=1 / COUNT)
    found, _ = train(training, replicas=2, labels=with_infinity_at(1))
    state = {"loss_scale/scale": 4, "loss_scale/skipped_steps": 1, "loss_scale/good_steps": 1}
    assert found == pytest.approx({**plain([X[6:]], np.mean), **state}, rel=1e-5)


def test_under_a_static_scale_it_stops_the_run_after_the_last_good_step():
    found, _ = train(compose.Training(SGD), labels=with_infinity_at(3), raises=tf.errors.InvalidArgumentError)
    assert found == pytest.approx(plain([X[:3]]), rel=1e-5)


@pytest.mark.parametrize("make", [optim.AdamW, optim.LAMB, optim.LARS, tf.train.AdamOptimizer])
def test_optimizer_state_has_the_same_names_and_values_under_a_dynamic_scale(make):
    static, dynamic = (train(compose.Training(make, scale))[0] for scale in (1, optim.DynamicScale(8)))
    assert {name: value for name, value in dynamic.items() if "loss_scale" not in name} == pytest.approx(static)
    assert all(name.count("/") == name.startswith(("a/", "b/")) for name in static)


def test_an_unscaled_pseudo_gradient_gets_only_the_gradient_scale():
    with tf.Graph().as_default(), tf.Session() as session:
        variables = [tf.Variable(0.0, name=name) for name in ("weight", "moving_mean")]
        training = compose.Training(lambda: SGD(1.0), 8, gradient_scale=0.5, unscaled="moving_", learning_rate=None)
        optimizer = training.optimizer_function("loss")(tf.constant(0.0)).opt
        update = optimizer.apply_gradients([(tf.constant(8.0), variable) for variable in variables])
        session.run(tf.global_variables_initializer())
        session.run(update)
        assert session.run(variables) == [-0.5, -4]


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: compose.Training(SGD(0.1)), "a function that makes an optimizer"),
        (lambda: compose.Training(SGD).optimizer_function(["loss"]), "learning_rate.*the outputs are"),
        (lambda: compose.Training(SGD).optimizer_function({"loss": "loss"}), "must be a list of names"),
        (lambda: compose.Training(SGD).optimizer_function(OUTPUTS)(1.0), "returned 1 values, but 4 are named"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(UserError, match=message):
        make()
