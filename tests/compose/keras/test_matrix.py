"""Every built-in optimizer, loss, metric and callback, against Keras' own `fit` on the whole batch.

The names come from Keras, so one that a new release adds fails here until it has a row.
"""

import importlib
import importlib.util
import inspect
import json
import sys
from unittest import mock

import numpy as np
import pytest

from pipestages.errors import UserError
from pipestages.tfcompat import IS_TF1, tf
from tests.compose.keras.helpers import EAGERLY, assert_close, fit_both, numbers, two_dense

pytestmark = pytest.mark.skipif(IS_TF1, reason="the Keras of 1.15 has the tests of test_training.py")
PACKAGES = [] if IS_TF1 else [name for name in ("keras", "tf_keras") if importlib.util.find_spec(name)]
X, Y = numbers(8, 3), numbers(8, 1, seed=1)


def built_in(keras, kind):
    module = getattr(keras, kind)
    base = getattr(module, {"losses": "Loss"}.get(kind, kind[:-1].capitalize()))
    classes = {name: one for name, one in vars(module).items() if inspect.isclass(one) and issubclass(one, base)}
    return [name for name, one in classes.items() if one is not base and name != "CallbackList"]


def cases(kind, quick):
    """One for each of each Keras' classes. The default run takes the `quick` ones, and CI all of the newest Keras."""
    for package in PACKAGES:
        for name in built_in(importlib.import_module(package), kind):
            slow = pytest.mark.thorough if package == "keras" else pytest.mark.exhaustive
            marks = [] if f"{package}.{name}" in quick else [slow]
            yield pytest.param(importlib.import_module(package), name, id=f"{package}.{name}", marks=marks)


OPTIMIZERS = {
    "Adadelta": {"rho": 0.5, "clipvalue": 0.1},
    "Adafactor": {"weight_decay": 0.1},
    "Adagrad": {"global_clipnorm": 0.3},
    "Adam": {"amsgrad": True, "gradient_accumulation_steps": 2},
    "AdamW": {"weight_decay": 0.3, "use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 3},
    "Adamax": {"clipnorm": 0.2},
    "Ftrl": {"l1_regularization_strength": 0.01, "l2_shrinkage_regularization_strength": 0.1},
    "Lamb": {"weight_decay": 0.1},
    "Lion": {"loss_scale_factor": 8.0},
    "LossScaleOptimizer": lambda keras: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), 4.0, 2),
    "MultiOptimizer": lambda keras: keras.optimizers.MultiOptimizer(
        keras.optimizers.OptimizerMap(keras.optimizers.SGD(0.1), {".*last.*": keras.optimizers.Adam(0.05)})
    ),
    "Muon": {"exclude_layers": ["last"]},
    "Nadam": {"use_ema": True, "ema_momentum": 0.5},
    "RMSprop": {"centered": True, "momentum": 0.5},
    "SGD": {"momentum": 0.9, "nesterov": True},
    "ScheduleFreeAdamW": {"warmup_steps": 2},
}


def running(name):
    """Keras 2's Nadam counts in Python, so its own traced `fit` differs from its eager one."""
    return {"run_eagerly": name != "Nadam"}


def make_optimizer(keras, name):
    if callable(OPTIMIZERS[name]):
        return OPTIMIZERS[name](keras)
    kind = getattr(keras.optimizers, name)
    taken = {*inspect.signature(kind).parameters, *inspect.signature(keras.optimizers.SGD).parameters}
    rate = keras.optimizers.schedules.ExponentialDecay(0.05, 1, 0.8)
    return kind(rate, **{option: value for option, value in OPTIMIZERS[name].items() if option in taken})


@pytest.mark.parametrize("keras, name", cases("optimizers", {"keras.Adam", "tf_keras.AdamW"}))
def test_an_optimizer(keras, name):
    fit_both(two_dense(keras, lambda: make_optimizer(keras, name), **running(name)), X, Y)


@pytest.mark.parametrize("keras, name", cases("optimizers", {"keras.SGD"}))
def test_an_optimizer_gets_an_embedding_s_rows_as_keras_gives_them(keras, name):
    """With repeated and unused rows, on which its sparse update differs from a dense one."""

    def build():
        layers = [keras.layers.Embedding(7, 3), keras.layers.Flatten(), keras.layers.Dense(1, name="last")]
        model = keras.Sequential([keras.Input((2,), dtype="int32"), *layers])
        model.compile(make_optimizer(keras, name), "mse", **running(name))
        return model

    x = np.array([[0, 0], [1, 0], [2, 0], [1, 1], [3, 4], [4, 4], [5, 3], [3, 3]])
    try:
        build().train_on_batch(x, Y)
    except Exception as error:
        pytest.skip(f"Keras itself fails: {error}"[:200])
    fit_both(build, x, Y, count=1, options={"replicas": 2})


def targets(kind):
    labels = np.arange(8) * 5 % 3
    return {"labels": labels, "sequences": np.stack([1 + labels % 2, labels // 2], 1)}.get(kind, np.eye(3)[labels])


LOSSES = dict.fromkeys(
    [
        "BinaryCrossentropy",
        "BinaryFocalCrossentropy",
        "CategoricalCrossentropy",
        "CategoricalFocalCrossentropy",
        "CategoricalHinge",
        "CosineSimilarity",
        "Dice",
        "Hinge",
        "Huber",
        "KLDivergence",
        "LogCosh",
        "MeanAbsoluteError",
        "MeanAbsolutePercentageError",
        "MeanSquaredError",
        "MeanSquaredLogarithmicError",
        "Poisson",
        "SquaredHinge",
        "Tversky",
    ],
    "one hot",
)
LOSSES.update(dict.fromkeys(["SparseCategoricalCrossentropy", "SparseCategoricalFocalCrossentropy"], "labels"))
LOSSES.update(CategoricalGeneralizedCrossEntropy="labels", Circle="labels", CTC="sequences")


@pytest.mark.parametrize("keras, name", cases("losses", {"keras.Dice", "keras.Circle", "tf_keras.Huber"}))
def test_a_loss(keras, name):
    """The last step has micro-batches of two sizes."""

    def build():
        if name != "CTC":
            return two_dense(keras, loss=getattr(keras.losses, name)(), outputs=3, activation="softmax")()
        layers = [keras.layers.Dense(4), keras.layers.Dense(12, name="last"), keras.layers.Reshape((4, 3))]
        model = keras.Sequential([keras.Input((3,)), *layers])
        model.compile("sgd", keras.losses.CTC(), **EAGERLY)
        return model

    y = targets(LOSSES[name]) + (name == "MeanAbsolutePercentageError")
    weights = {} if name in ("Dice", "Tversky") else {"sample_weight": np.linspace(0.5, 2, 7)}
    if name == "Circle":
        with pytest.raises(UserError, match="compares or orders the examples of a batch"):
            fit_both(build, X[:7], y[:7])
    else:
        fit_both(build, X[:7], y[:7], **weights)


def _with(*arguments, **keywords):
    return "one hot", arguments, keywords


METRICS = dict.fromkeys(
    [
        "Accuracy",
        "AUC",
        "BinaryAccuracy",
        "BinaryCrossentropy",
        "BinaryIoU",
        "CategoricalAccuracy",
        "CategoricalCrossentropy",
        "CategoricalHinge",
        "ConcordanceCorrelation",
        "CosineSimilarity",
        "F1Score",
        "FBetaScore",
        "FalseNegatives",
        "FalsePositives",
        "Hinge",
        "KLDivergence",
        "LogCoshError",
        "MeanAbsoluteError",
        "MeanAbsolutePercentageError",
        "MeanSquaredError",
        "MeanSquaredLogarithmicError",
        "PearsonCorrelation",
        "Poisson",
        "Precision",
        "R2Score",
        "Recall",
        "RootMeanSquaredError",
        "SquaredHinge",
        "TrueNegatives",
        "TruePositives",
    ],
    _with(),
)
METRICS.update(
    dict.fromkeys(["PrecisionAtRecall", "RecallAtPrecision", "SensitivityAtSpecificity"], _with(0.3)),
    SpecificityAtSensitivity=_with(0.3),
    TopKCategoricalAccuracy=_with(2),
    OneHotIoU=_with(3, [0, 1]),
    OneHotMeanIoU=_with(3),
    MeanRelativeError=_with(2.0),
    MeanMetricWrapper=_with(lambda y_true, y_pred: y_true[:, 0] - y_pred[:, 1]),
    SparseCategoricalAccuracy=("labels", (), {}),
    SparseCategoricalCrossentropy=("labels", (), {}),
    SparseTopKCategoricalAccuracy=("labels", (2,), {}),
    IoU=("labels", (3, [0, 1]), {"sparse_y_pred": False}),
    MeanIoU=("labels", (3,), {"sparse_y_pred": False}),
    **dict.fromkeys(["Mean", "Sum", "MeanTensor"], ("tracked by a model", (), {})),
)


@pytest.mark.parametrize(
    "kind, replicas",
    [
        ("labels", 1),
        *(pytest.param(*case, marks=pytest.mark.thorough) for case in [("labels", 2), ("one hot", 1), ("one hot", 2)]),
    ],
)
def test_the_metrics(keras, kind, replicas):
    def make(name):
        return getattr(keras.metrics, name)(*METRICS[name][1], name=name, **METRICS[name][2])

    def takes_weights(name):
        try:
            for weights in (np.ones(8, "float32"), np.ones([8, 1], "float32")):  # as each Keras hands them over
                make(name).update_state(np.float32(targets(kind)), np.float32(targets("one hot")), weights)
        except (ValueError, tf.errors.InvalidArgumentError):
            return False
        return True

    names = {name: takes_weights(name) for name in built_in(keras, "metrics") if METRICS[name][0] == kind}
    lists = {
        "metrics": lambda: [make(name) for name in names if not names[name]],
        "weighted_metrics": lambda: [make(name) for name in names if names[name]],
    }
    loss = "sparse_categorical_crossentropy" if kind == "labels" else "categorical_crossentropy"
    build = two_dense(keras, loss=loss, outputs=3, activation="softmax", **lists)
    fit_both(
        build,
        X,
        targets(kind),
        count=2 // replicas,
        options={"replicas": replicas},
        sample_weight=np.linspace(0.5, 2, 8),
    )


@pytest.mark.thorough
def test_the_metrics_that_a_model_tracks_itself(keras):
    names = [name for name in built_in(keras, "metrics") if METRICS[name][0] == "tracked by a model"]

    class Tracking(keras.Sequential):
        def compute_metrics(self, x, y, y_pred, sample_weight=None):
            for metric in self.own:  # a tensor's mean is for each place in the batch, so it gets one of a fixed size
                metric.update_state(self.layers[0].bias if metric.name == "MeanTensor" else y_pred - y)
            return super().compute_metrics(x, y, y_pred, sample_weight)

    def build():
        model = Tracking(
            [keras.Input((3,)), keras.layers.Dense(4, trainable=False), keras.layers.Dense(1, name="last")]
        )
        model.own = [getattr(keras.metrics, name)(name=name) for name in names]
        model.compile("sgd", "mse", **EAGERLY)
        return model

    _, wrapper = fit_both(build, X, Y, count=1, options={"replicas": 2})
    assert set(names) <= set(wrapper.history.history)


CALLBACKS = {
    "BackupAndRestore": lambda folder: [(str(folder),), {"save_freq": 1}],
    "BaseLogger": None,  # Keras 2 adds it only to the loops of TensorFlow 1
    "CSVLogger": lambda folder: [(str(folder / "log.csv"),), {}],
    "EarlyStopping": lambda _: [("val_loss", 9.0), {"patience": 1, "restore_best_weights": True}],
    "History": lambda _: [(), {}],
    "LambdaCallback": lambda folder: [(), {"on_epoch_end": lambda epoch, logs: (folder / str(epoch)).touch()}],
    "LearningRateScheduler": lambda _: [(lambda epoch: 0.1 / (1 + epoch),), {}],
    "ModelCheckpoint": lambda folder: [(str(folder / "{epoch}-{loss:.2f}.keras"),), {"save_freq": 3}],
    "OrbaxCheckpoint": lambda folder: [(str(folder),), {}],
    "ProgbarLogger": lambda _: [(), {}],
    "ReduceLROnPlateau": lambda _: [("loss", 0.5, 1), {"min_delta": 9.0}],
    "RemoteMonitor": lambda _: [(), {}],
    "SidecarEvaluatorModelExport": None,  # it is for Keras 2's evaluator, not for fit
    "SwapEMAWeights": lambda _: [(True,), {}],
    "TensorBoard": lambda folder: [(str(folder),), {"histogram_freq": 1, "update_freq": 1}],
    "TerminateOnNaN": lambda _: [(), {}],
}


def recorder(keras, heard):
    def note(hook):
        def method(self, *arguments, logs=None):
            number, logs = (*arguments, logs)[:2] if "batch" in hook or "epoch" in hook else (0, (*arguments, logs)[0])
            heard.append(
                (
                    (hook, number, self.params["steps"], sorted(logs or {})),
                    [*map(dict(logs or {}).get, sorted(logs or {}))],
                )
            )

        return method

    hooks = [name for name in vars(keras.callbacks.Callback) if name.startswith("on_") and "on_batch" not in name]
    return type("Recorder", (keras.callbacks.Callback,), {hook: note(hook) for hook in hooks})()


@pytest.mark.parametrize("keras, name", cases("callbacks", {"keras.EarlyStopping", "tf_keras.ModelCheckpoint"}))
def test_a_callback_and_every_hook(keras, name, tmp_path, monkeypatch):
    if CALLBACKS[name] is None or (name == "OrbaxCheckpoint" and not importlib.util.find_spec("orbax")):
        pytest.skip("Keras' own fit cannot use it here")
    heard, requests = {"plain": [], "pipelined": []}, mock.Mock()
    if name == "RemoteMonitor":
        monkeypatch.setattr(sys.modules[keras.callbacks.RemoteMonitor.on_epoch_end.__module__], "requests", requests)

    def callbacks(who):
        (tmp_path / who).mkdir()
        arguments, keywords = CALLBACKS[name](tmp_path / who)
        return [getattr(keras.callbacks, name)(*arguments, **keywords), recorder(keras, heard[who])]

    build = two_dense(keras, lambda: keras.optimizers.SGD(0.1, use_ema=name == "SwapEMAWeights"), metrics=["mae"])
    y = Y * np.where(np.arange(8) == 1, np.nan if name == "TerminateOnNaN" else 1, 1)[:, None]
    fit_both(build, X, y, callbacks=callbacks, epochs=3, validation_data=(X[::-1], Y))
    assert [call for call, _ in heard["pipelined"]] == [call for call, _ in heard["plain"]]
    assert_close(*([value for _, values in heard[who] for value in values] for who in ("pipelined", "plain")))
    files = [sorted(p.name for p in (tmp_path / who).rglob("*") if "events" not in p.name) for who in heard]
    assert files[0] == files[1]
    posted = [json.loads(call[0][1]["data"])["loss"] for call in requests.post.call_args_list]
    assert_close(posted[:3], posted[3:])


@pytest.mark.parametrize(
    "kind, rows", [("optimizers", OPTIMIZERS), ("losses", LOSSES), ("metrics", METRICS), ("callbacks", CALLBACKS)]
)
def test_everything_that_keras_has_is_covered(keras, kind, rows):
    assert len(built_in(keras, kind)) > 8
    assert not set(built_in(keras, kind)) - set(rows)
