import numpy as np

from pipestages.compose.keras import PipelinedModel
from pipestages.tfcompat import IS_TF1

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
