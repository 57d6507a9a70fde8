import numpy as np

from pipestages.compose.keras import PipelinedModel
from pipestages.tfcompat import IS_TF1, tf

# Keras' own training is the reference. Run eagerly, it needs no time to trace.
EAGERLY = {} if IS_TF1 else {"run_eagerly": True}


def numbers(*shape, seed=0):
    return np.random.RandomState(seed).randn(*shape).astype("float32")


def twins(build):
    """Two models with the same weights: one for Keras to train, and one to wrap."""
    plain, other = build(), build()
    weights = [0.5 * numbers(*w.shape, seed=i) if w.ndim > 1 else w for i, w in enumerate(plain.get_weights())]
    plain.set_weights(weights)
    other.set_weights(weights)
    return plain, other


def pipelined(model, stages, count, **options):
    wrapper = PipelinedModel(model)
    entries = wrapper.get_pipeline_stage_assignment()
    for entry in entries:
        stage = stages[entry.layer.name]
        entry.pipeline_stage = stage[entry.node_index] if isinstance(stage, list) else stage
    wrapper.set_pipeline_stage_assignment(entries)
    wrapper.set_pipelining_options(gradient_accumulation_steps_per_replica=count, **options)
    return wrapper


def assert_close(found, expected, name=""):
    np.testing.assert_allclose(found, expected, rtol=2e-4, atol=2e-5, err_msg=name)


def assert_same_weights(model, plain):
    assert len(model.weights) == len(plain.weights) > 0
    for weight, found, expected in zip(plain.weights, model.get_weights(), plain.get_weights()):
        assert_close(found, expected, weight.name)


def assert_same_history(found, expected):
    assert set(found.history) == set(expected.history)
    for name, values in expected.history.items():
        assert_close(found.history[name], values, name)


def optimizer_state(model):
    state = model.optimizer.variables
    state = state() if IS_TF1 or not isinstance(state, list) else state
    return tf.keras.backend.batch_get_value(state) if IS_TF1 else [variable.numpy() for variable in state]


def fit_both(build, x, y, cuts=("last",), size=2, count=2, options=None, callbacks=None, **arguments):
    """Keras' own `fit` on whole batches, and the pipeline's. Returns both models, after comparing all their state."""
    plain, model = twins(build)
    wrapper, options = PipelinedModel(model, list(cuts)), options or {}
    wrapper.set_pipelining_options(count, **options)
    arguments = {"epochs": 2, "shuffle": False, "verbose": 0, **arguments}
    whole = size * count * options.get("replicas", 1)
    expected = plain.fit(x, y, batch_size=whole, callbacks=callbacks and callbacks("plain"), **arguments)
    found = wrapper.fit(x, y, batch_size=size, callbacks=callbacks and callbacks("pipelined"), **arguments)
    assert_same_weights(model, plain)
    assert_same_history(found, expected)
    for own, other in zip(optimizer_state(model), optimizer_state(plain)):
        assert_close(own, other, "the optimizer's state")
    assert len(optimizer_state(model)) == len(optimizer_state(plain))
    return plain, wrapper


def two_dense(keras, optimizer="sgd", loss="mse", outputs=1, activation=None, **arguments):
    def build():
        first = keras.layers.Dense(4, activation="tanh", name="first")
        model = keras.Sequential([keras.Input((3,)), first, keras.layers.Dense(outputs, activation, name="last")])
        made = {name: value() if callable(value) else value for name, value in arguments.items()}
        model.compile(optimizer() if callable(optimizer) else optimizer, loss, **{**EAGERLY, **made})
        return model

    return build
