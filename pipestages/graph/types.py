"""Names for the unions of TensorFlow's types that graph code passes around."""

from typing import Union

from pipestages.tfcompat import tf

Integer = Union[int, tf.Tensor]  # known now, or an int32 scalar that only a run knows
Dependency = Union[tf.Operation, tf.Tensor]  # for `tf.control_dependencies`
Shaped = Union[tf.Tensor, tf.TensorSpec]
