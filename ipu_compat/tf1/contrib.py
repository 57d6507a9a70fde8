"""The parts of `tf.contrib` that Graphcore's applications use."""

from typing import Any, Callable, Optional

from pipestages.tfcompat import nest, tf

# contrib widens a truncated normal's variance by 1.3; the stock initializer by the exact 1 / 0.8796...^2.
_TRUNCATION = 1.3 * 0.87962566103423978**2
_MODES = ("FAN_IN", "FAN_OUT", "FAN_AVG")


def variance_scaling_initializer(
    factor: float = 2.0,
    mode: str = "FAN_IN",
    uniform: bool = False,
    seed: Optional[int] = None,
    dtype: Any = tf.float32,
) -> Any:
    if mode not in _MODES:
        raise TypeError(f"mode is {mode!r}. The choices are {', '.join(_MODES)}.")
    scale, distribution = (factor, "uniform") if uniform else (factor * _TRUNCATION, "truncated_normal")
    return tf.variance_scaling_initializer(scale, mode.lower(), distribution, seed, dtype)


def xavier_initializer(uniform: bool = True, seed: Optional[int] = None, dtype: Any = tf.float32) -> Any:
    return variance_scaling_initializer(1.0, "FAN_AVG", uniform, seed, dtype)


def l2_regularizer(scale: Any, scope: Optional[str] = None) -> Callable[[Any], tf.Tensor]:
    """Half the sum of squares, times `scale`. Keras's regularizer of that name lacks the half."""
    return lambda weights: tf.multiply(tf.cast(scale, weights.dtype.base_dtype), tf.nn.l2_loss(weights), scope)


_CHECKPOINTS = {
    name: getattr(tf.train, name)
    for name in ("init_from_checkpoint", "list_variables", "load_checkpoint", "load_variable")
}
MODULES = {
    "tensorflow.contrib.compiler.xla": {"compile": tf.xla.experimental.compile},
    "tensorflow.contrib.data": {"AUTOTUNE": tf.data.experimental.AUTOTUNE},
    "tensorflow.contrib.framework": {**_CHECKPOINTS, "nest": nest},
    "tensorflow.contrib.framework.python.framework.checkpoint_utils": _CHECKPOINTS,
    "tensorflow.contrib.layers": {
        "l2_regularizer": l2_regularizer,
        "variance_scaling_initializer": variance_scaling_initializer,
        "xavier_initializer": xavier_initializer,
        "xavier_initializer_conv2d": xavier_initializer,
    },
    "tensorflow.contrib.util": {"make_ndarray": tf.make_ndarray, "make_tensor_proto": tf.make_tensor_proto},
}
