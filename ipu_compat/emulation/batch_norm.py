"""Fused batch norm with its statistics pooled over replicas, as an IPU's compiler makes it under one setting."""

import collections
import functools
import importlib
import inspect
from typing import Any, Callable

from ipu_compat.emulation import replication, system
from ipu_compat.emulation.computation import Computation, current, fail
from ipu_compat.patches import Patches
from pipestages.engine import BuiltPipeline
from pipestages.tfcompat import tf

SETTING = "distributed_batch_norm_replica_group_size"
_OPS = {
    "FusedBatchNorm": "_fused_batch_norm",
    "FusedBatchNormV2": "fused_batch_norm_v2",
    "FusedBatchNormV3": "fused_batch_norm_v3",
}
_OUTPUTS = ("y", "batch_mean", "batch_variance", "reserve_space_1", "reserve_space_2", "reserve_space_3")


def pool_batch_norm(patches: Patches) -> None:
    """Replace the op as it is made, so that TensorFlow differentiates the pooled form."""
    generated = importlib.import_module("tensorflow.python.ops.gen_nn_ops")
    for op_type, name in _OPS.items():
        outputs = collections.namedtuple(op_type, _OUTPUTS[: 6 if op_type.endswith("3") else 5])  # type: ignore[misc]
        pooling = _pooling(getattr(generated, name), outputs)
        for owner, attribute in [(generated, name), (tf.raw_ops, op_type)]:
            patches.set(owner, attribute, pooling)


def check_pooled(building: Computation, built: BuiltPipeline) -> None:
    """Refuse to run batch norm with other statistics than the configuration asks for: it would train another model."""
    stock = [op.name for op in built.flow.ops if op.type.startswith("FusedBatchNorm") and op.get_attr("is_training")]
    if stock and built.spec.replicas > 1:
        building.checks.append(functools.partial(_check_size, 1, stock[0]))


def _check_size(built: int, name: str) -> None:
    size = system.batch_norm_replicas()
    if size != built:
        fail(
            tf.errors.FailedPreconditionError,
            f"{SETTING} is {size}, but {name} was built for {built}. Call configure_ipu_system() before building the "
            f"graph, or announce the setting: `python -m ipu_compat --batch-norm-replicas {size}`, or "
            f"install(batch_norm_replicas={size}). An op from an imported graph is never pooled.",
        )


def _pooling(stock: Callable[..., Any], outputs: Any) -> Callable[..., Any]:
    @functools.wraps(stock)
    def fused_batch_norm(*args: Any, **kwargs: Any) -> Any:
        size, building = system.batch_norm_replicas(), current()
        if size == 1 or building is None:
            return stock(*args, **kwargs)
        bound = inspect.signature(stock).bind(*args, **kwargs)
        bound.apply_defaults()
        given = dict(bound.arguments)
        if not given.pop("is_training") or replication.replica_count() == 1:
            return stock(*args, **kwargs)
        with tf.name_scope(given.pop("name"), "PooledBatchNorm") as scope:
            building.checks.append(functools.partial(_check_size, size, scope.rstrip("/")))
            return outputs(*_pooled(size, **given)[: len(outputs._fields)])

    return fused_batch_norm


def _pooled(
    size: int,
    x: Any,
    scale: Any,
    offset: Any,
    mean: Any,
    variance: Any,
    epsilon: float,
    data_format: Any,
    exponential_avg_factor: float = 1.0,
) -> Any:
    """The op's outputs, as if it had been given the batches of `size` replicas at once."""
    x, scale, offset = map(tf.convert_to_tensor, (x, scale, offset))
    layout = tf.compat.as_str(data_format)
    axes, shape = [axis for axis, name in enumerate(layout) if name != "C"], [-1 if n == "C" else 1 for n in layout]

    def average(values: tf.Tensor) -> tf.Tensor:
        return replication.cross_replica_mean(tf.ensure_shape(tf.reduce_mean(values, axes), scale.shape), size)

    wide = tf.cast(x, scale.dtype)
    batch_mean = average(wide)
    centred = wide - tf.reshape(batch_mean, shape)
    biased = average(tf.square(centred))
    y = centred * tf.reshape(scale * tf.rsqrt(biased + epsilon), shape) + tf.reshape(offset, shape)
    count = tf.cast(size * (tf.size(x) // tf.size(scale)), scale.dtype)
    moments = [batch_mean, biased * count / tf.maximum(count - 1, 1)]
    if exponential_avg_factor != 1:
        moments = [old + exponential_avg_factor * (new - old) for old, new in zip((mean, variance), moments)]
    return [tf.cast(y, x.dtype), *map(tf.stop_gradient, [*moments, batch_mean, biased]), tf.zeros([0])]
