"""`ipu_tensorflow_addons.keras.layers`. Most are Keras' own, without the arguments that steer an IPU's kernels."""

from typing import Any, Dict, Optional, Sequence

from ipu_compat.tf2.keras import keras
from ipu_compat.vendor.operations import normalization, ops
from pipestages import engine
from pipestages.tfcompat import nest, tf

# Under their own names they would be loaded as Keras' classes.
_registered = keras.utils.register_keras_serializable("ipu_tensorflow_addons")
_Layer: Any = keras.layers.Layer
_RECURRENT_HINTS = (
    "partials_dtype", "options", "options_bwd", "available_memory_proportion_fwd", "available_memory_proportion_bwd",
    "seed", "dropout_seed",
)  # fmt: skip

LayerNormalization, Dense = keras.layers.LayerNormalization, keras.layers.Dense


def _without_hints(base: type, hints: Sequence[str]) -> Any:
    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        base.__init__(self, *args, **{name: value for name, value in kwargs.items() if name not in hints})  # type: ignore[misc]

    return _registered(type(base.__name__, (base,), {"__init__": initialise, "__module__": __name__}))


LSTM = _without_hints(keras.layers.LSTM, _RECURRENT_HINTS)
GRU = _without_hints(keras.layers.GRU, _RECURRENT_HINTS)


@_registered
class SerialDense(Dense):  # type: ignore[misc, valid-type]
    def __init__(
        self, units: int, serialization_factor: int = 1, serialization_dimension: str = "", *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(units, *args, **kwargs)


@_registered
class Dropout(keras.layers.Dropout):
    def __init__(self, rate: float, noise_shape: Any = None, seed: Any = None, ref: bool = True, **kwargs: Any) -> None:
        """The vendor's seed is a pair of numbers."""
        words = None if seed is None else [int(word) for word in tf.reshape(seed, [-1])]
        super().__init__(rate, noise_shape, words and (words[0] + 65537 * sum(words[1:])) % 2**31, **kwargs)


@_registered
class Embedding(keras.layers.Embedding):
    def __init__(self, *args: Any, serialization_factor: int = 1, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.serialization_factor = serialization_factor

    def call(self, inputs: tf.Tensor, training: Optional[bool] = None) -> tf.Tensor:
        ids = inputs if inputs.dtype in (tf.int32, tf.int64) else tf.cast(inputs, tf.int32)
        return tf.cast(ops.embedding_lookup(self.embeddings, ids, None, self.serialization_factor), self.compute_dtype)


@_registered
class GroupNormalization(_Layer):
    """With `groups=None` each channel is a group."""

    def __init__(
        self,
        groups: Optional[int] = 2,
        channels_axis: int = -1,
        center: bool = True,
        scale: bool = True,
        epsilon: float = 1e-3,
        beta_initializer: Any = "zeros",
        gamma_initializer: Any = "ones",
        strided_channel_grouping: bool = True,
        trainable: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(trainable=trainable, **kwargs)
        self.groups, self.channels_axis, self.center, self.scale = groups, channels_axis, center, scale
        self.epsilon, self.strided_channel_grouping = epsilon, strided_channel_grouping
        self.beta_initializer, self.gamma_initializer = map(
            keras.initializers.get, (beta_initializer, gamma_initializer)
        )

    def build(self, input_shape: tf.TensorShape) -> None:
        shape = [input_shape[self.channels_axis]]
        if not shape[0] or shape[0] % (self.groups or 1):
            raise ValueError(f"{self.name} has {self.groups} groups, which must divide its {shape[0]} channels.")
        self.gamma = self.add_weight("gamma", shape, initializer=self.gamma_initializer) if self.scale else None
        self.beta = self.add_weight("beta", shape, initializer=self.beta_initializer) if self.center else None

    def call(self, inputs: tf.Tensor, training: Optional[bool] = None) -> tf.Tensor:
        axis = normalization.channels_axis_of(inputs, self.channels_axis, None)
        groups = inputs.shape[axis] if self.groups is None else self.groups
        y = normalization.standardise(inputs, axis, groups, self.epsilon, self.strided_channel_grouping)
        along = [-1] + [1] * (inputs.shape.rank - axis - 1)
        y = y * tf.reshape(tf.cast(self.gamma, y.dtype), along) if self.scale else y
        y = y + tf.reshape(tf.cast(self.beta, y.dtype), along) if self.center else y
        y.set_shape(inputs.shape)
        return tf.cast(y, inputs.dtype)

    def get_config(self) -> Dict[str, Any]:
        plain = ("groups", "channels_axis", "center", "scale", "epsilon", "strided_channel_grouping")
        initializers = ("beta_initializer", "gamma_initializer")
        config = {name: keras.initializers.serialize(getattr(self, name)) for name in initializers}
        return {**super().get_config(), **config, **{name: getattr(self, name) for name in plain}}


@_registered
class InstanceNormalization(GroupNormalization):
    def __init__(self, *args: Any, groups: None = None, **kwargs: Any) -> None:
        super().__init__(None, *args, **kwargs)


@_registered
class RecomputationCheckpoint(_Layer):
    def call(self, inputs: Any, **kwargs: Any) -> Any:
        return (
            nest.map_structure(tf.identity, inputs)
            if tf.executing_eagerly()
            else engine.recomputation_checkpoint(inputs)
        )


@_registered
class AssumeEqualAcrossReplicas(_Layer):
    def __init__(self, inplace: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)

    def call(self, inputs: Any, **kwargs: Any) -> Any:
        return nest.map_structure(tf.identity, inputs)
