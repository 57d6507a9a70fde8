"""Helpers for the (gradient, variable) pairs that optimizers and their wrappers pass around."""

from typing import Any, Callable, Iterable, List, Sequence, Union

from pipestages.core.wrapper import GradientPairs
from pipestages.tfcompat import tf


def name_matches(variable: tf.Variable, fragments: Sequence[str]) -> bool:
    return any(fragment in variable.name for fragment in fragments)


def wide_dtype(value: Any) -> tf.DType:
    """The dtype for a value's arithmetic: half precision would lose unscaled gradients and their squares."""
    return tf.float64 if value.dtype.base_dtype == tf.float64 else tf.float32


def wide(value: Any) -> tf.Tensor:
    """`value` as a dense tensor in its wide dtype. Repeated rows of a sparse gradient are added."""
    return tf.cast(tf.convert_to_tensor(value), wide_dtype(value))


def times(tensor: tf.Tensor, factor: Union[float, tf.Tensor]) -> tf.Tensor:
    if isinstance(factor, float):
        return tensor if factor == 1 else tensor * factor
    return tensor * tf.cast(factor, tensor.dtype)


def map_gradients(function: Callable[[tf.Tensor, tf.Variable], tf.Tensor], pairs: Iterable[Any]) -> GradientPairs:
    """Replace each gradient that is not None, working on its variable's device."""
    mapped: GradientPairs = []
    for gradient, variable in pairs:
        with tf.get_default_graph().colocate_with(variable):
            mapped.append((None if gradient is None else function(gradient, variable), variable))
    return mapped


def widened(pairs: Iterable[Any]) -> GradientPairs:
    return map_gradients(lambda gradient, _: wide(gradient), pairs)


def suited_to(optimizer: tf.train.Optimizer, pairs: GradientPairs) -> GradientPairs:
    """The pairs as `optimizer` takes them. TensorFlow's own optimizers need each gradient in its variable's dtype."""
    if getattr(optimizer, "takes_wide_gradients", False):
        return pairs
    return map_gradients(lambda gradient, variable: tf.cast(gradient, variable.dtype.base_dtype), pairs)


def optimizers_in(optimizer: tf.train.Optimizer) -> List[tf.train.Optimizer]:
    """`optimizer` and those that it wraps, from the outside in, whatever other people's wrappers call them."""
    found = [optimizer]
    for link in found:
        wrapped = [value for value in vars(link).values() if isinstance(value, tf.train.Optimizer)]
        found += [value for value in wrapped if value not in found]
    return found


def squared_norm(tensor: tf.Tensor) -> tf.Tensor:
    """One pass over the tensor and no temporary, unlike squaring and then summing."""
    return 2 * tf.nn.l2_loss(tensor)


def norm(tensor: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(squared_norm(tensor))


def squared_norms(pairs: GradientPairs) -> GradientPairs:
    """(float32 squared norm, variable) for each gradient that is not None."""
    present = [pair for pair in pairs if pair[0] is not None]
    if not present:
        raise ValueError(f"No gradients provided for any variable: {[variable.name for _, variable in pairs]}.")
    return map_gradients(lambda gradient, _: tf.cast(squared_norm(gradient), tf.float32), present)


def gradients_of(pairs: GradientPairs) -> List[tf.Tensor]:
    return [gradient for gradient, _ in pairs]


def trust_ratio(weight_norm: tf.Tensor, update_norm: tf.Tensor, ratio: tf.Tensor) -> tf.Tensor:
    """`ratio`, or 1 where either norm is 0, so that a weight that starts at zero can move."""
    return tf.where(tf.logical_and(weight_norm > 0, update_norm > 0), ratio, tf.ones_like(ratio))
