"""The operations that BERT and GroupBERT are made of.

Activations are matrices with one row per token, [batch * length, width], so that every dense layer is one matmul.
"""

import zlib
from dataclasses import dataclass
from typing import Any, Callable, List, Optional, Sequence

from bert.architecture import formulas
from bert.config import BertConfig
from pipestages.tfcompat import tf


def shape_of(tensor: tf.Tensor) -> List[Any]:
    """Each dimension as a number where it is known, and as a tensor where it is not."""
    return [tf.shape(tensor)[axis] if size is None else size for axis, size in enumerate(tensor.shape.as_list())]


def width_of(tensor: tf.Tensor) -> int:
    return int(tensor.shape[-1])


def rows_at(x: tf.Tensor, mask: tf.Tensor, places: Optional[tf.Tensor]) -> tf.Tensor:
    """The rows of the tokens at `places`, which is [batch, count]. None stands for every token."""
    if places is None:
        return x
    batch, length = shape_of(mask)
    return tf.gather(x, tf.reshape(tf.range(batch)[:, None] * length + places, [-1]))


@dataclass(frozen=True)
class Ops:
    """Operations that make their variables under the current variable scope.

    They compute in `dtype`. Variables are kept in `weight_dtype`, and cast where they are used.
    """

    config: BertConfig
    is_training: bool
    seed: int
    dtype: tf.DType
    weight_dtype: tf.DType

    def table(self, name: str, shape: Sequence[int]) -> tf.Variable:
        """The variable itself: gathering from a cast of it would make its gradient dense."""
        initializer = tf.truncated_normal_initializer(stddev=self.config.initializer_range, seed=self._seed_of(name))
        return self._variable(name, shape, initializer)

    def weight(self, name: str, shape: Sequence[int]) -> tf.Tensor:
        return tf.cast(self.table(name, shape), self.dtype)

    def glorot(self, name: str, shape: Sequence[int]) -> tf.Tensor:
        return tf.cast(self._variable(name, shape, tf.glorot_uniform_initializer(seed=self._seed_of(name))), self.dtype)

    def zeros(self, name: str, size: int) -> tf.Tensor:
        return tf.cast(self._variable(name, [size], tf.zeros_initializer()), self.dtype)

    def dense(self, x: tf.Tensor, units: int, scope: str, bias: bool = True) -> tf.Tensor:
        y = tf.matmul(x, self.weight(f"{scope}/kernel", [width_of(x), units]))
        return tf.nn.bias_add(y, self.zeros(f"{scope}/bias", units)) if bias else y

    def logits(self, x: tf.Tensor, classes: int, prefix: str = "") -> tf.Tensor:
        """An output layer in Google's layout, [classes, width]. Losses are always taken in float32."""
        y = tf.matmul(x, self.weight(f"{prefix}output_weights", [classes, width_of(x)]), transpose_b=True)
        return tf.cast(tf.nn.bias_add(y, self.zeros(f"{prefix}output_bias", classes)), tf.float32)

    def layer_norm(self, x: tf.Tensor, scope: str) -> tf.Tensor:
        gamma = tf.cast(self._variable(f"{scope}/gamma", [width_of(x)], tf.ones_initializer()), self.dtype)
        beta = self.zeros(f"{scope}/beta", width_of(x))
        x = tf.cast(x, tf.float32)  # Half precision holds neither the usual epsilon nor a sum of squares.
        normal = self._apply(lambda rows: formulas.normalise(rows, self.config.layer_norm_eps), x)
        return tf.nn.bias_add(tf.cast(normal, self.dtype) * gamma, beta)

    def dropout(self, x: tf.Tensor, rate: Optional[float] = None) -> tf.Tensor:
        """Dropout while training, by default at the rate for hidden states."""
        rate = self.config.hidden_dropout_prob if rate is None else rate
        return tf.nn.dropout(x, rate=rate) if self.is_training and rate else x

    def activate(self, x: tf.Tensor, name: str) -> tf.Tensor:
        if name != "gelu":
            return {"relu": tf.nn.relu, "tanh": tf.tanh, "swish": swish, "linear": tf.identity}[name](x)
        if self.config.gelu_approximate:
            return self._apply(formulas.approximate_gelu, x)
        return self._apply(formulas.gelu, x) if self.is_training else formulas.fusable_gelu(x)

    def _apply(self, formula: Callable[[tf.Tensor], formulas.Result], x: tf.Tensor) -> tf.Tensor:
        return tf.custom_gradient(formula)(x) if self.is_training else formula(x)[0]

    def _variable(self, name: str, shape: Sequence[int], initializer: Any) -> tf.Variable:
        with tf.variable_scope(tf.get_variable_scope(), reuse=tf.AUTO_REUSE, auxiliary_name_scope=False):
            return tf.get_variable(name, shape, self.weight_dtype, initializer, use_resource=True)

    def _seed_of(self, name: str) -> int:
        """TensorFlow's own op seeds count the ops made so far, so they would change with the cuts."""
        return zlib.crc32(f"{self.seed}/{tf.get_variable_scope().name}/{name}".encode()) >> 1


def swish(x: tf.Tensor) -> tf.Tensor:
    return x * tf.sigmoid(x)
