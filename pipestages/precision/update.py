"""A policy's part in training: the fused switches, float16's loss scale, and the backward pass of autocast."""

import copy
import functools
from typing import Any, Callable, List

from pipestages.base.notices import report_once
from pipestages.core.collectives import CrossReplicaOptimizer
from pipestages.core.options import OptimizerFunctionOutput
from pipestages.core.wrapper import GradientPairs, OptimizerWrapper
from pipestages.errors import UserError
from pipestages.optim.adamw import AdamW
from pipestages.optim.clipping import ClipByGlobalNorm
from pipestages.optim.gradients import optimizers_in
from pipestages.optim.loss_scaling import LossScaleOptimizer
from pipestages.optim.scales import DynamicScale
from pipestages.precision import backward
from pipestages.precision.autocast import conversions
from pipestages.precision.settings import Settings
from pipestages.tfcompat import is_tensor, tf


def adapted(policy: Settings, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, an optimizer_function, under `policy`."""

    @functools.wraps(function)
    def optimizer_function(*outputs: Any) -> Any:
        result = function(*outputs)
        if not isinstance(result, OptimizerFunctionOutput):
            return result  # the back end refuses it
        result = copy.copy(result)
        if policy.autocast == "float16":
            result.opt = _with_loss_scale(result.opt)
        if policy.fused_adam is not None:
            _fuse_adam(optimizers_in(result.opt), policy.fused_adam)
        if policy.fused_clip_norm is not None:
            _fuse_clipping(optimizers_in(result.opt), policy.fused_clip_norm)
        if conversions(tf.get_default_graph()):
            result.opt = _Mending(result.opt)
        return result

    return optimizer_function


class _Mending(OptimizerWrapper):
    def compute_gradients(self, loss: tf.Tensor, *args: Any, **kwargs: Any) -> GradientPairs:
        graph = tf.get_default_graph()
        first = len(graph.get_operations())
        pairs = list(super().compute_gradients(loss, *args, **kwargs))
        ops = graph.get_operations()[first:]
        for autocast in conversions(graph):
            backward.mend(autocast, ops)
            pairs = [(autocast.converted(one) if is_tensor(one) else one, variable) for one, variable in pairs]
        return pairs


def _with_loss_scale(optimizer: tf.train.Optimizer) -> tf.train.Optimizer:
    """Unscaled, small float16 gradients silently become zero. A scale that the user chose is kept."""
    for link in optimizers_in(optimizer):
        if isinstance(link, LossScaleOptimizer) and link.scale == 1:
            _check_gradients_untouched(link.opt)
            link.use_scale(DynamicScale())
        if isinstance(link, (LossScaleOptimizer, tf.train.experimental.MixedPrecisionLossScaleOptimizer)):
            return optimizer
    if isinstance(optimizer, CrossReplicaOptimizer):  # it stays outside, so that all replicas skip the same steps
        optimizer = copy.copy(optimizer)
        optimizer.opt = _with_loss_scale(optimizer.opt)
        return optimizer
    if any(isinstance(link, CrossReplicaOptimizer) for link in optimizers_in(optimizer)):
        raise UserError("float16 needs loss scaling, and that needs CrossReplicaOptimizer to be the outermost wrapper.")
    _check_gradients_untouched(optimizer)
    return LossScaleOptimizer(optimizer, DynamicScale())


def _check_gradients_untouched(optimizer: tf.train.Optimizer) -> None:
    inherited = (tf.train.Optimizer.compute_gradients, OptimizerWrapper.compute_gradients)
    for link in optimizers_in(optimizer):
        if type(link).compute_gradients not in inherited:
            raise UserError(
                f"float16 needs loss scaling, but {type(link).__name__} has a compute_gradients of its own, which "
                "would see scaled gradients. Move that work to apply_gradients; or, if the scale does it no harm, "
                "wrap it in optim.LossScaleOptimizer(optimizer, optim.DynamicScale())."
            )


def _fuse_adam(chain: List[tf.train.Optimizer], fused: bool) -> None:
    rule = chain[-1]
    if isinstance(rule, AdamW):
        rule.fused = fused
    elif isinstance(rule, tf.train.AdamOptimizer):
        if not fused:
            report_once("fused_adam is false, but TensorFlow's AdamOptimizer is always fused.")
    elif fused:
        report_once(f"fused_adam has no effect: the optimizer is {type(rule).__name__}.")


def _fuse_clipping(chain: List[tf.train.Optimizer], fused: bool) -> None:
    clips = [link for link in chain if isinstance(link, ClipByGlobalNorm)]
    scalers = [link for link in chain if isinstance(link, LossScaleOptimizer)]
    for clip in clips:
        clip.fused = fused
    if fused and not clips:
        report_once("fused_clip_norm has no effect: the optimizer has no optim.ClipByGlobalNorm.")
    elif fused and not any(scaler.fuses_clipping for scaler in scalers):
        report_once(
            "fused_clip_norm has nothing to fuse the clipping with: that takes a LossScaleOptimizer directly around "
            "it, with no unscaled variables."
        )
