import re
from pathlib import Path

import numpy as np
import pytest

from pipestages import compose
from pipestages.compose.keras import PipelinedModel
from pipestages.errors import UserError
from pipestages.tfcompat import tf
from tests.compose.keras.helpers import assert_close, numbers

X, Y = numbers(4, 3), numbers(4, 1)


def two_layers(keras, trainable=True):
    first = keras.layers.Dense(2, input_shape=(3,), name="first", trainable=trainable)
    model = PipelinedModel([[first], [keras.layers.Dense(1, name="last", trainable=trainable)]])
    model.set_pipelining_options(2)
    model.compile("sgd", "mse")
    return model


def test_the_manual(any_keras):
    """Its blocks are not among those that tests/test_docs.py runs inside a graph, since Keras 3 must be eager."""
    page = (Path(__file__).resolve().parents[3] / "docs" / "keras.md").read_text(encoding="utf-8")
    names = {}
    exec("".join(re.findall(r"^```py\n(.*?)^```", page, re.MULTILINE | re.DOTALL)), names)
    errors = names["model"].model.predict(names["x"], verbose=0) - names["x"][:, :1] * 2
    assert_close([names["loss"], names["error"]], [np.mean(errors**2), np.mean(abs(errors))])


def test_the_u_net_sends_only_live_tensors_and_crops_its_skips_first(any_keras):
    from examples import unet

    model = unet.pipelined_unet(filters=1)
    x, y = numbers(2, 104, 104, 1), np.ones([2, 64, 64, 1], "float32")
    network = model.network(x, y)
    with tf.Graph().as_default():
        values = tf.constant(x), tf.constant(y)
        for stage in network.stages(model.assignment()):
            values = stage(*values)
        sent = [set(summary.sends.values()) for summary in compose.allocation()]
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            loss, examples = session.run(values)
    assert sent[0] == {"float32[2,50,50,1]", "float32[2,68,68,1]", "float32[2,64,64,1]"}
    assert sent[1] == {"float32[2,23,23,2]", "float32[2,38,38,2]", "float32[2,68,68,1]", "float32[2,64,64,1]"}
    assert examples == 2
    assert_close(loss, -np.log(model.model.predict_on_batch(x)).mean())


@pytest.mark.parametrize(
    "stages, message",
    [
        ([1, 0], "'last' is on stage 0, but takes the output of 'first'"),
        ([0, None], "'last' has no pipeline_stage"),
        ([0, 2], "Stage 1 has no layers"),
        ([0, 0.5], "whole number"),
        ([0], "1 stage numbers for 2 layers: first, last"),
        (compose.Assignment([["first"], ["other"]]), "other is not a layer"),
    ],
)
def test_a_bad_assignment_is_named_and_changes_nothing(any_keras, stages, message):
    model = two_layers(any_keras)
    with pytest.raises(UserError, match=message):
        model.set_pipeline_stage_assignment(stages)
    assert [entry.pipeline_stage for entry in model.get_pipeline_stage_assignment()] == [0, 1]


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda model: model.set_pipelining_options(2, replica=2), "Did you mean 'replicas'"),
        (lambda model: model.set_pipelining_options(2, outfeed_loss=True), "outfeed_loss cannot be set"),
        (lambda model: (model.set_pipelining_options(), model.fit(X, Y)), "how many micro-batches"),
        (lambda model: PipelinedModel(model.model, cuts=["lats"]), "no layer at 'lats'. Did you mean 'last'"),
        (lambda model: PipelinedModel(model.model, ["last", "first"]).predict(X), "not call 'first' after 'last'"),
        (lambda model: PipelinedModel(model.model, ["last#1"]).predict(X), "never called 'last#1'"),
        (lambda model: PipelinedModel([model.model.layers, []]), "Stage 1 has no layers"),
        (lambda model: PipelinedModel(model.model).predict(X), "no stages yet"),
        (lambda model: PipelinedModel("model.h5"), "Expected a Keras model"),
    ],
)
def test_mistakes_are_named(any_keras, mistake, message):
    with pytest.raises(UserError, match=message):
        mistake(two_layers(any_keras))


def test_a_model_without_trainable_weights_cannot_be_fitted(keras):
    with pytest.raises(UserError, match="no trainable weights"):
        two_layers(keras, trainable=False).fit(X, Y)


def test_a_train_step_of_its_own_is_refused(keras):
    class Own(keras.Sequential):
        def train_step(self, data):
            return {}

    model = PipelinedModel(Own([keras.layers.Dense(1, input_shape=(3,))]), cuts=[])
    model.set_pipelining_options(2)
    with pytest.raises(UserError, match="Own has a train_step of its own"):
        model.fit(X, Y)


def test_an_endless_dataset_is_refused(keras):
    with pytest.raises(ValueError, match="never ends|infinitely repeating"):
        two_layers(keras).fit(tf.data.Dataset.from_tensors((X, Y)).repeat())
