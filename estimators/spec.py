"""What a `model_fn` returns."""

from typing import Any, Callable, Dict, Iterable, NamedTuple, Optional, Sequence, Tuple

from estimators.stock import ModeKeys
from pipestages.base.values import whole_number
from pipestages.core.options import ReductionMethod
from pipestages.core.spec import checked_count
from pipestages.tfcompat import tf

_SET_BY_THE_ESTIMATOR = (
    "accumulate_outfeed",
    "accumulate_outfeed_dtype",
    "infeed_queue",
    "outfeed_loss",
    "outfeed_mask",
    "outfeed_queue",
    "repeat_count",
)


class _Fields(NamedTuple):
    mode: str
    computational_stages: Sequence[Any]
    gradient_accumulation_count: int
    eval_metrics_fn: Any
    optimizer_function: Any
    device_mapping: Optional[Sequence[Any]]
    loss_accumulator_dtype: Any
    training_hooks: Tuple[tf.train.SessionRunHook, ...]
    evaluation_hooks: Tuple[tf.train.SessionRunHook, ...]
    prediction_hooks: Tuple[tf.train.SessionRunHook, ...]
    reduction_method: Any
    count_gradient_accumulation_as_iterations: bool
    pipeline_op_kwargs: Dict[str, Any]
    scaffold: Any


class IPUPipelineEstimatorSpec(_Fields):
    """The pipeline that a `model_fn` returns for one mode.

    Args:
        mode: the member of `ModeKeys` that `model_fn` was given.
        computational_stages: as for `pipeline()`. The first gets the dataset's elements, labels included.
        gradient_accumulation_count: the micro-batches of one weight update, on each replica. Every mode needs it, or
            its older name `pipeline_depth`.
        eval_metrics_fn: needed to evaluate. It gets the last stage's outputs for one run, each `[micro-batches, ...]`,
            on the host. It returns a dict of `tf.metrics` pairs, with a plain tensor under "loss".
        optimizer_function: as for `pipeline()`. Needed to train.
        device_mapping: as for `pipeline()`. None gives each stage a device of its own.
        loss_accumulator_dtype: the dtype in which a step's losses are summed. None keeps their own.
        training_hooks: `SessionRunHook`s for `train`, beside those that it is given.
        evaluation_hooks: the same for `evaluate`.
        prediction_hooks: the same for `predict`.
        reduction_method: how the micro-batches' gradients are combined, as for `pipeline()`.
        count_gradient_accumulation_as_iterations: whether the estimator's steps are micro-batches, as from SDK 2.1,
            or weight updates, as before it.
        scaffold: a `tf.train.Scaffold`, or a function that returns one and is called once the stages have made their
            variables. None initialises and saves all variables as usual.
        **pipeline_op_kwargs: further keywords of `pipeline()`. The queues, the outfeed's settings, `repeat_count` and
            `backend` are the estimator's, and are refused.
    """

    __slots__ = ()

    def __new__(
        cls,
        mode: str,
        computational_stages: Sequence[Any],
        gradient_accumulation_count: Optional[int] = None,
        eval_metrics_fn: Optional[Callable[..., Any]] = None,
        optimizer_function: Optional[Callable[..., Any]] = None,
        device_mapping: Optional[Sequence[Any]] = None,
        loss_accumulator_dtype: Any = None,
        training_hooks: Optional[Iterable[tf.train.SessionRunHook]] = None,
        evaluation_hooks: Optional[Iterable[tf.train.SessionRunHook]] = None,
        prediction_hooks: Optional[Iterable[tf.train.SessionRunHook]] = None,
        reduction_method: Any = ReductionMethod.SUM,
        count_gradient_accumulation_as_iterations: bool = True,
        scaffold: Any = None,
        **pipeline_op_kwargs: Any,
    ) -> "IPUPipelineEstimatorSpec":
        if mode not in (ModeKeys.TRAIN, ModeKeys.EVAL, ModeKeys.PREDICT):
            raise ValueError(f"mode must be the one that model_fn was given, a member of ModeKeys, not {mode!r}.")
        if mode == ModeKeys.TRAIN and optimizer_function is None:
            raise ValueError("`IPUPipelineEstimatorSpec` must contain `optimizer_function` when training.")
        if mode == ModeKeys.EVAL and eval_metrics_fn is None:
            raise ValueError("`IPUPipelineEstimatorSpec` must contain `eval_metrics_fn` when evaluating.")
        for name in _SET_BY_THE_ESTIMATOR:
            if name in pipeline_op_kwargs:
                raise ValueError(f"The estimator sets `{name}` itself, so the spec must not contain it.")
        if "backend" in pipeline_op_kwargs:
            raise ValueError("The queues need `backend` too, so set it as the estimator's attribute, not in the spec.")
        depth = pipeline_op_kwargs.pop("pipeline_depth", None)
        if gradient_accumulation_count is None and depth is None:
            raise ValueError("`IPUPipelineEstimatorSpec` must contain `gradient_accumulation_count`, in every mode.")
        count = whole_number("gradient_accumulation_count", checked_count(gradient_accumulation_count, depth), 1)
        hooks = (checked_hooks(training_hooks), checked_hooks(evaluation_hooks), checked_hooks(prediction_hooks))
        model = (mode, computational_stages, count, eval_metrics_fn, optimizer_function, device_mapping)
        counting = (reduction_method, count_gradient_accumulation_as_iterations)
        return super().__new__(cls, *model, loss_accumulator_dtype, *hooks, *counting, pipeline_op_kwargs, scaffold)


def checked_hooks(hooks: Optional[Iterable[tf.train.SessionRunHook]]) -> Tuple[tf.train.SessionRunHook, ...]:
    checked = tuple(hooks or ())
    for hook in checked:
        if not isinstance(hook, tf.train.SessionRunHook):
            raise TypeError(f"Each hook must be a SessionRunHook, not {type(hook).__name__}.")
    return checked
