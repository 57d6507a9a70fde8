import runpy
from pathlib import Path

import numpy as np
import pytest

from estimators import make_model_fn
from pipestages import optim
from pipestages.tfcompat import tf
from tests.estimators.helpers import RATE, X, Y, data, make, plain_training, summaries, weights


@pytest.mark.parametrize("replicas", [1, 2])
def test_one_stage_list_serves_every_mode(tmp_path, replicas):
    def stages(is_training):
        flags.append(is_training)
        return [
            lambda x: x * tf.get_variable("a", initializer=1.0),
            lambda x: x * tf.get_variable("b", initializer=2.0),
        ]

    flags = []
    model = make_model_fn(
        stages,
        lambda result, labels: tf.reduce_mean(tf.square(result - labels)),
        tf.train.GradientDescentOptimizer,
        optim.rates.by_step({0: 2 * RATE, 2: 0}),  # twice the rate, on a mean of two, is the plain loop's sum
        gradient_accumulation_count=2,
        metrics=lambda result, labels: {"third": tf.metrics.mean(labels[2])},
        loss_scale=64,
        merge_weight_gradients=2,  # which inference must not be given
    )
    estimator = make(tmp_path, replicas=replicas, model=model, config={"save_summary_steps": 1})
    expected, _ = plain_training(2, replicas=replicas)
    assert weights(estimator.train(data(), steps=8)) == pytest.approx(expected)
    assert summaries(tmp_path, "learning_rate") == pytest.approx({4: 2 * RATE, 8: 0})
    assert estimator.evaluate(data(), steps=4)["third"] == Y.ravel()[2]
    found = list(estimator.predict(lambda: tf.data.Dataset.from_tensor_slices(X[:3])))
    np.testing.assert_allclose(np.ravel(found), np.prod(expected) * X[:3].ravel(), rtol=1e-5)
    assert flags == [True, False, False]


def test_keras_layers_with_random_state_and_dicts_of_features(tmp_path):
    def stages(is_training):
        dropout, dense = tf.keras.layers.Dropout(0.5), tf.keras.layers.Dense(1, name="dense")
        return [lambda f: dropout(f["u"] + f["v"], training=is_training), lambda x: {"y": dense(x)}]

    def input_fn():
        return tf.data.Dataset.from_tensors(({"u": X, "v": X}, Y)).repeat()

    model = make_model_fn(stages, lambda result, labels: tf.reduce_mean(result["y"] * labels), optim.AdamW, 0.1, 2)
    estimator = make(tmp_path, model=model).train(input_fn, steps=4)
    kernel, bias = (estimator.get_variable_value("dense/" + name) for name in ("kernel", "bias"))
    assert next(estimator.predict(input_fn))["y"] == pytest.approx(2 * X[0] @ kernel + bias, abs=1e-6)
    estimator.export_saved_model(tmp_path / "out", lambda: {name: tf.placeholder("float", [None, 2]) for name in "uv"})


def test_the_digits_example_learns(tmp_path, capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "digits_estimator.py"))
    example["main"](["--model-dir", str(tmp_path), "--steps", "288"])
    assert float(capsys.readouterr().out.split("accuracy: ")[1][:6]) > 0.85
    assert list(tmp_path.glob("export/*/saved_model.pb"))
