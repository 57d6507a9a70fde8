"""The cross-replica ops and the recomputation checkpoint, on the vendor's build."""

from dataclasses import dataclass
from typing import Any, List, Optional

from pipestages import tfcompat
from pipestages.base.notices import report_once
from pipestages.core.trace_scope import TraceScope
from pipestages.graphcore import sdk
from pipestages.tfcompat import nest, tf


@dataclass
class Tracing:
    """The pipeline whose functions the vendor is calling. `joined` is set by each cross-replica op."""

    replicas: int
    joined: bool = False


_scope: TraceScope[Tracing] = TraceScope()
current_tracing, tracing = _scope.current, _scope.entered


def cross_replica_sum(x: tf.Tensor, group_size: Optional[int] = None, name: Optional[str] = None) -> tf.Tensor:
    pipeline = current_tracing()
    if pipeline and group_size and (group_size < 0 or pipeline.replicas % group_size) and pipeline.replicas > 1:
        raise ValueError(f"replica_group_size is {group_size}, which does not divide the {pipeline.replicas} replicas.")
    if group_size == 1 or not _joins():
        return tf.identity(x, name)
    if pipeline and group_size == pipeline.replicas:
        group_size = None  # which every release can do
    total = sdk.call("cross_replica_sum", x=tf.convert_to_tensor(x), replica_group_size=group_size, name=name)
    has_gradient = sdk.find("IPUConfig") is not None  # both came in 2.1
    return total if has_gradient or not total.dtype.is_floating else _refusing_gradient(total)


@tf.custom_gradient
def _refusing_gradient(total: tf.Tensor) -> Any:
    def gradient(upstream: tf.Tensor) -> tf.Tensor:
        raise sdk.refusal(
            "the gradient of cross_replica_sum, which cross_replica_mean and a ResNet's BN_span need too",
            "2.1",
            "Keep it off the way to the loss, with tf.stop_gradient on its argument",
        )

    return tf.identity(total), gradient


def cross_replica_mean(x: tf.Tensor, group_size: Optional[int] = None, name: Optional[str] = None) -> tf.Tensor:
    """Made from the sum, which every release has."""
    x, pipeline = tf.convert_to_tensor(x), current_tracing()
    if pipeline:
        size = (group_size or pipeline.replicas) if pipeline.replicas > 1 else 1
    else:
        size = cross_replica_sum(tf.ones([], x.dtype), group_size)
    if not x.dtype.is_floating:
        return cross_replica_sum(x, group_size, name) // size
    return cross_replica_sum(x / size, group_size, name)  # dividing first keeps a float16 sum from overflowing


def replica_index() -> tf.Tensor:
    return tf.cast(sdk.call("replication_index"), tf.int32) if _may_have_replicas() else tf.constant(0)


def apply_across_replicas(opt: tf.train.Optimizer, pairs: List[Any], *args: Any, **kwargs: Any) -> tf.Operation:
    return (sdk.call("CrossReplicaOptimizer", opt=opt) if _joins() else opt).apply_gradients(pairs, *args, **kwargs)


def recomputation_checkpoint(tensors: Any, name: Optional[str] = None) -> Any:
    if current_tracing() or tfcompat.in_xla_computation():
        if sdk.find("recomputation_checkpoint"):
            return sdk.call("recomputation_checkpoint", tensors=tensors, name=name)
        report_once("recomputation_checkpoint has no effect before Graphcore's SDK 1.4: stages are redone whole.")
    return nest.map_structure(lambda value: tf.identity(value, name), tensors)


def _may_have_replicas() -> bool:
    """In a compiled computation of the program's own, only the IPUs' configuration knows."""
    pipeline = current_tracing()
    return pipeline.replicas > 1 if pipeline else tfcompat.in_xla_computation()


def _joins() -> bool:
    """Whether a cross-replica op is called for here. The pipeline is told that there was one."""
    pipeline = current_tracing()
    if pipeline:
        pipeline.joined = True
    return _may_have_replicas()


def skip_step_if(condition: tf.Tensor) -> None:
    """Stages cannot write on an IPU, so a skipped step has nothing to take back."""
