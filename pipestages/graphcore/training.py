"""The keywords that say how to train, and `optimizer_function` as the vendor gets it."""

from typing import Any, Dict, Iterable, Optional, Tuple

from pipestages.core.collectives import CrossReplicaOptimizer
from pipestages.core.options import OptimizerFunctionOutput, ReductionMethod
from pipestages.core.spec import PipelineSpec
from pipestages.core.wrapper import GradientPairs, OptimizerWrapper
from pipestages.errors import UserError
from pipestages.graphcore import sdk
from pipestages.graphcore.ops import Tracing
from pipestages.graphcore.stages import refusing_writes
from pipestages.optim.gradients import optimizers_in
from pipestages.optim.loss_scaling import LossScaleOptimizer
from pipestages.optim.scales import DynamicScale
from pipestages.portability.finding import refuse
from pipestages.portability.limits import LOSS_WEIGHT
from pipestages.tfcompat import tf


def training_keywords(spec: PipelineSpec, pipeline: Tracing) -> Dict[str, Any]:
    if spec.training is None or spec.training.optimizer_function is None:
        return {}
    function, method = spec.training.optimizer_function, spec.training.reduction_method
    keywords: Dict[str, Any] = {"gradient_accumulation_dtype": spec.training.accumulation_dtype}
    factor = None
    if sdk.takes("pipeline", "reduction_method"):
        keywords["reduction_method"] = sdk.get("GradientAccumulationReductionMethod")[method.name]
    elif method is ReductionMethod.MEAN and isinstance(spec.count, int):
        factor = 1 / spec.count
    elif method is not ReductionMethod.SUM:
        raise sdk.refusal(f"reduction_method {method.name}", "2.5", "Use SUM, or MEAN with a fixed count")

    def optimizer_function(*outputs: Any) -> Any:
        if spec.outputs.mask and len(spec.outputs.mask) != len(outputs):
            raise ValueError(
                f"The last stage's {len(outputs)} outputs and outfeed_mask's {len(spec.outputs.mask)} entries need to "
                "match in size."
            )
        with refusing_writes("the optimizer_function"):
            result = function(*outputs)
        if not isinstance(result, OptimizerFunctionOutput):
            raise TypeError(f"optimizer_function must return an OptimizerFunctionOutput, not {type(result).__name__}.")
        refuse([] if result.loss_weight is None else [LOSS_WEIGHT])
        return sdk.call("OptimizerFunctionOutput", opt=_Bound(result, factor, pipeline), loss=result.loss)

    return {**keywords, "optimizer_function": optimizer_function}


class _Bound(OptimizerWrapper):
    """The user's optimizer with its further arguments, which the vendor forwards only from 2.1 on.

    A `factor` goes on each micro-batch's gradients, which is just how later releases take the mean.
    """

    def __init__(self, result: OptimizerFunctionOutput, factor: Optional[float], pipeline: Tracing) -> None:
        super().__init__(result.opt)
        self._result, self._factor, self._pipeline = result, factor, pipeline

    def compute_gradients(self, loss: tf.Tensor, *args: Any, **kwargs: Any) -> GradientPairs:
        result = self._result
        self._pipeline.joined = False  # a cross-replica op in a stage does not make the gradients equal
        with refusing_writes("the optimizer's compute_gradients"):
            pairs = self.opt.compute_gradients(
                loss, *args, *result.compute_gradients_args, **kwargs, **result.compute_gradients_kwargs
            )
        return [(self._scaled(gradient), variable) for gradient, variable in pairs]

    def apply_gradients(self, grads_and_vars: Iterable[Any], *args: Any, **kwargs: Any) -> tf.Operation:
        result, first = self._result, len(tf.get_default_graph().get_operations())
        if self._pipeline.replicas > 1:
            _require_one_decision(self.opt)
        applied = self.opt.apply_gradients(
            grads_and_vars, *args, *result.apply_gradients_args, **kwargs, **result.apply_gradients_kwargs
        )
        if self._pipeline.replicas > 1 and not self._joins_replicas(tf.get_default_graph().get_operations()[first:]):
            raise UserError(
                f"With replicas={self._pipeline.replicas}, each replica would apply its own gradients and they would "
                "drift apart. Wrap the optimizer in CrossReplicaOptimizer."
            )
        return applied

    def _scaled(self, gradient: Any) -> Any:
        if gradient is None or self._factor is None:
            return gradient
        return tf.convert_to_tensor(gradient) * tf.cast(tf.constant(self._factor, tf.float32), gradient.dtype)

    def _joins_replicas(self, update: Iterable[tf.Operation]) -> bool:
        """Whether the optimizer used a cross-replica op: ours, or the vendor's own."""
        return (
            isinstance(self.opt, _averaging_kinds())
            or self._pipeline.joined
            or any("CrossReplica" in op.type for op in update)
        )


def _averaging_kinds() -> Tuple[type, ...]:
    return CrossReplicaOptimizer, sdk.get("CrossReplicaOptimizer")


def _require_one_decision(optimizer: tf.train.Optimizer) -> None:
    """A replica that skipped a step by itself would leave the others waiting in the mean."""
    may_skip = False
    for link in optimizers_in(optimizer):
        if isinstance(link, LossScaleOptimizer) and not link.averages_first:
            may_skip = may_skip or isinstance(link.scale, DynamicScale)
        elif isinstance(link, (LossScaleOptimizer, *_averaging_kinds())):
            if may_skip:
                raise UserError(
                    "Under a DynamicScale, all replicas must judge the same gradients. Make CrossReplicaOptimizer the "
                    "outermost wrapper."
                )
            return
