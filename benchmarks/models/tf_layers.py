"""The workloads' layers in plain TensorFlow ops, as a user would write them. The pipeline and the loops share them."""

from functools import partial
from typing import Any, Callable, Dict, Sequence

import numpy as np

from benchmarks.contenders.stock import tf
from benchmarks.models.tf_models import Model
from benchmarks.workloads import CHANNELS, HEAD_WIDTH, LEARNING_RATE, Workload, kernel
from pipestages import OptimizerFunctionOutput


def _variable(name: str, value: np.ndarray, trainable: bool = True) -> Any:
    initializer = tf.constant_initializer(value)
    return tf.get_variable(name, value.shape, initializer=initializer, trainable=trainable, use_resource=True)


def _linear(x: Any, name: str, width: int) -> Any:
    weight = _variable(name, kernel(name, [int(x.shape[-1]), width]))
    return tf.nn.bias_add(tf.matmul(x, weight), _variable(name + "/bias", np.zeros(width)))


def _layer_norm(x: Any, name: str) -> Any:
    centred, width = x - tf.reduce_mean(x, -1, keepdims=True), int(x.shape[-1])
    normalized = centred * tf.rsqrt(tf.reduce_mean(tf.square(centred), -1, keepdims=True) + 1e-5)
    return normalized * _variable(name + "/gamma", np.ones(width)) + _variable(name + "/beta", np.zeros(width))


def _transformer(tokens: Any, name: str, projections: Sequence[str] = ("query", "key", "value")) -> Any:
    """With one of `projections`, a single product gives the queries, the keys and the values."""
    length, width = tokens.shape.as_list()[1:]
    x = tf.reshape(tokens, [-1, width])
    parts = [_linear(x, f"{name}/{role}", 3 * width // len(projections)) for role in projections]
    query, key, value = (
        tf.transpose(tf.reshape(part, [-1, length, width // HEAD_WIDTH, HEAD_WIDTH]), [0, 2, 1, 3])
        for part in (parts if len(parts) > 1 else tf.split(parts[0], 3, 1))
    )
    weights = tf.nn.softmax(tf.matmul(query * HEAD_WIDTH**-0.5, key, transpose_b=True))
    attended = tf.reshape(tf.transpose(tf.matmul(weights, value), [0, 2, 1, 3]), [-1, width])
    x = _layer_norm(x + _linear(attended, name + "/output", width), name + "/norm1")
    hidden = _linear(x, name + "/up", 4 * width)
    hidden = 0.5 * hidden * (1.0 + tf.erf(hidden * 0.5**0.5))
    return tf.reshape(_layer_norm(x + _linear(hidden, name + "/down", width), name + "/norm2"), tokens.shape)


def _convolution(x: Any, name: str) -> Any:
    x = tf.nn.conv2d(x, _variable(name, kernel(name, [3, 3, CHANNELS, CHANNELS])), 1, "SAME")
    gamma, beta = _variable(name + "/gamma", np.ones(CHANNELS)), _variable(name + "/beta", np.zeros(CHANNELS))
    x, mean, variance = tf.nn.fused_batch_norm(x, gamma, beta, epsilon=1.001e-5)
    for role, statistic, start in (("mean", mean, 0.0), ("variance", variance, 1.0)):
        average = _variable(f"{name}/{role}", np.full(CHANNELS, start), trainable=False)
        tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, average.assign_sub(0.1 * (average - statistic), read_value=False))
    return tf.nn.relu(x)


def _dense(x: Any, name: str) -> Any:
    return tf.nn.relu(_linear(x, name, int(x.shape[-1])))


_LAYERS: Dict[str, Callable[[Any, str], Any]] = {
    "transformer": _transformer,
    "large": partial(_transformer, projections=["qkv"]),
    "convolution": _convolution,
    "dense": _dense,
}


def _stage(workload: Workload, layers: range, x: Any, target: Any) -> Any:
    def whole(example: Any) -> Any:
        split = workload.tokens
        return example[:, :split, None] * example[:, None, split:] if workload.kind == "large" else example

    x = x if layers.start else whole(x)
    for layer in layers:
        x = _LAYERS[workload.kind](x, f"layer{layer}")
    if layers.stop < workload.layers:
        return x, target
    return (tf.reduce_mean(tf.squared_difference(x, whole(target))),)


def model(workload: Workload, mapping: Sequence[int]) -> Model:
    """SGD on a squared error. The rate is divided by the count, since the gradients are summed."""
    arguments = {
        "computational_stages": [partial(_stage, workload, span) for span in workload.stage_layers(len(mapping))],
        "optimizer_function": lambda loss: OptimizerFunctionOutput(
            tf.train.GradientDescentOptimizer(LEARNING_RATE / workload.count), loss
        ),
    }
    dataset = tf.data.Dataset.from_tensor_slices((workload.data("inputs"), workload.data("targets")))
    return Model(arguments, dataset.cache().repeat())
