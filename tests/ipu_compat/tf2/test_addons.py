"""`ipu_tensorflow_addons.keras`, against NumPy formulas and Keras' own layers."""

import importlib

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ipu_compat.symbols import NotSupported, Support, declared
from tests.ipu_compat.tf2.helpers import Y, assert_weights, plain_loop

PICTURES = np.random.RandomState(0).randn(2, 3, 5, 6).astype("float32")
START, *GRADIENTS = np.random.RandomState(1).randn(4, 5) * [[1], [1], [0.1], [0.01]]


def standardised(x, groups):
    """`groups` lists the channels of each."""
    y = np.empty_like(x)
    for group in groups:
        part, axes = x[..., group], (1, 2, 3)
        y[..., group] = (part - part.mean(axes, keepdims=True)) / np.sqrt(part.var(axes, keepdims=True) + 1e-3)
    return y


@pytest.mark.parametrize(
    "name, options, groups",
    [
        ("GroupNormalization", {}, [[0, 2, 4], [1, 3, 5]]),
        ("GroupNorm", {"groups": 3, "strided_channel_grouping": False, "channels_axis": 1}, [[0, 1], [2, 3], [4, 5]]),
        ("InstanceNormalization", {}, [[channel] for channel in range(6)]),
    ],
)
def test_norms(vendor, name, options, groups):
    made = getattr(vendor.addons.layers, name)(**options)
    layer, axis = vendor.keras.layers.deserialize(vendor.keras.layers.serialize(made)), options.get("channels_axis", 3)
    x, (gamma, beta) = np.moveaxis(PICTURES, 3, axis), np.arange(12.0).reshape(2, 6)
    layer(x)
    layer.set_weights([gamma, beta])
    assert_allclose(np.moveaxis(layer(x).numpy(), axis, 3), standardised(PICTURES, groups) * gamma + beta, atol=1e-5)


def test_the_simple_layers(vendor):
    layers, x, tf = vendor.addons.layers, PICTURES, vendor.tf
    expected = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-3)
    assert_allclose(vendor.ipu.keras.layers.LayerNormalization()(x), expected, atol=1e-5)
    dense = layers.SerialDense(2, 3, "a_columns", "relu")
    assert_allclose(dense(x), np.maximum(x @ dense.kernel.numpy(), 0), atol=1e-5)
    assert_allclose(layers.AssumeEqualAcrossReplicas()(layers.RecomputationCheckpoint()(x)), x)

    dropout = layers.Dropout(0.25, seed=[1, 2])
    dropped = dropout(np.ones(4000), training=True).numpy()
    assert_allclose([*np.unique(dropped), (dropped == 0).mean()], [0, 4 / 3, 0.25], atol=0.03)
    assert_allclose(dropout(x), x)

    embedding = layers.Embedding(4, 2, serialization_factor=2)
    with tf.GradientTape() as tape:
        rows = embedding(np.array([3, 0, 3]))
    assert_allclose(rows, embedding.get_weights()[0][[3, 0, 3]])
    assert tape.gradient(rows, embedding.embeddings).numpy()[:, 0].tolist() == [1, 0, 0, 2]


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_recurrent_layers_are_keras_own(vendor, name):
    own = getattr(vendor.keras.layers, name)(3, return_sequences=True)
    layer = getattr(vendor.addons.layers, f"Popnn{name}")(3, return_sequences=True, partials_dtype="float16")
    expected = own(PICTURES[0])
    layer.build(PICTURES[0].shape)
    layer.set_weights(own.get_weights())
    assert_allclose(layer(PICTURES[0]), expected)


@pytest.mark.thorough
def test_the_layers_and_an_optimizer_train_in_a_recomputed_pipeline(vendor):
    keras, layers, lamb = vendor.keras, vendor.addons.layers, vendor.addons.optimizers.LAMBIpuOptimizer
    first = [layers.Embedding(8, 4), layers.GroupNormalization(), layers.RecomputationCheckpoint(), layers.LSTM(4)]
    model = keras.Sequential([keras.Input(3), *first, layers.LayerNormalization(), layers.Dense(1)])
    ids = np.random.RandomState(0).randint(8, size=(32, 3))
    weights, _ = plain_loop(model, lamb(0.01), 4, micro_batches=list(zip(np.split(ids, 16), np.split(Y, 16))))
    vendor.select(2, allow_recompute=True)
    model.set_pipeline_stage_assignment([0, 0, 0, 0, 1, 1])
    model.set_pipelining_options(4)
    model.compile(lamb(0.01), "mse", steps_per_execution=4)
    model.fit(ids, Y, batch_size=2, shuffle=False, verbose=0)
    assert_weights(model, weights)


def adam(amsgrad=False, debiasing=True, adapted=lambda weight, direction: direction):
    weight, m, v, most = START, 0, 0, 0
    for step, gradient in enumerate(GRADIENTS, 1):
        m, v = 0.9 * m + 0.1 * gradient, 0.5 * v + 0.5 * gradient**2
        most = np.maximum(most, v) if amsgrad else v
        first, second = (1 - 0.9**step, 1 - 0.5**step) if debiasing else (1, 1)
        weight = weight - 0.1 * adapted(weight, m / first / (np.sqrt(most / second) + 0.1))
    return weight


def lamb(decay, clip=np.inf):
    def adapted(weight, direction):
        direction = direction + decay * weight
        return direction * min(np.linalg.norm(weight), clip) / np.linalg.norm(direction)

    return adam(adapted=adapted)


def after_three_steps(vendor, optimizer, dtype="float32"):
    weight = vendor.tf.Variable(START.astype(dtype), name="layer/bias")
    optimizer = type(optimizer).from_config(optimizer.get_config())
    for gradient in GRADIENTS:
        optimizer.apply_gradients([(vendor.tf.constant(gradient.astype(dtype)), weight)])
    return weight.numpy(), optimizer


@pytest.mark.parametrize(
    "name, options, expected",
    [
        ("Adam", {"outline_apply_gradients": True}, adam()),
        ("Adam", {"amsgrad": True, "debiasing": False}, adam(True, False)),
        ("LAMB", {"weight_decay_rate": 0.5}, lamb(0.5)),
        ("LAMB", {"weight_norm_clip": 0.5}, lamb(0, 0.5)),
        ("LAMB", {"weight_decay_rate": 0.5, "exclude_from_weight_decay": ["bias"]}, adam()),
    ],
)
def test_adam_and_lamb(vendor, name, options, expected):
    optimizer = getattr(vendor.addons.optimizers, f"{name}IpuOptimizer")(0.1, beta_2=0.5, epsilon=0.1, **options)
    assert_allclose(after_three_steps(vendor, optimizer)[0], expected, rtol=1e-5)


def test_half_weights_may_have_full_moments(vendor):
    optimizer = vendor.addons.optimizers.AdamIpuOptimizer(0.1, beta_2=0.5, epsilon=0.1, v_dtype=vendor.tf.float32)
    weight, optimizer = after_three_steps(vendor, optimizer, "float16")
    assert_allclose(weight, adam(), atol=3e-3)
    assert [slot.dtype.name for slot in optimizer.weights[1:]] == ["float16", "float32"]


@pytest.mark.parametrize("arguments", [(0.1,), (0.1, 0.9), (0.1, 0.9, True)])
def test_sgd_is_keras_own(vendor, arguments):
    kinds = vendor.addons.optimizers.SGDIpuOptimizer, vendor.keras.optimizers.SGD
    assert_allclose(*(after_three_steps(vendor, kind(*arguments))[0] for kind in kinds), rtol=1e-5)


def test_what_is_refused_imports_and_names_itself(vendor):
    refused = [one for one in declared()[0] if one.support is Support.REFUSED and "keras" in one.modules[-1]]
    assert len(refused) > 10
    for symbol in (one for one in refused if one.modules != ("keras.Model",)):
        with pytest.raises(NotSupported, match=f"{symbol.name} is not supported"):
            getattr(importlib.import_module(symbol.modules[-1]), symbol.name)()
