"""A `model_fn` for all three modes from a list of model stages."""

from typing import Any, Callable, Dict, Mapping, Optional, Sequence, Union

import numpy as np

from estimators.run_config import RunConfig
from estimators.spec import IPUPipelineEstimatorSpec
from estimators.stock import ModeKeys
from pipestages import compose
from pipestages.base.values import whole_number
from pipestages.errors import UserError
from pipestages.optim import settings
from pipestages.optim.rates import Schedule
from pipestages.optim.scales import LossScale
from pipestages.tfcompat import nest, tf

Stages = Sequence[Callable[[Any], Any]]


def make_model_fn(
    stages: Union[Stages, Callable[[bool], Stages]],
    loss: Callable[[Any, Any], tf.Tensor],
    optimizer: Callable[[tf.Tensor], tf.train.Optimizer],
    learning_rate: Union[float, Schedule],
    gradient_accumulation_count: int,
    metrics: Optional[Callable[[Any, Any], Mapping[str, Any]]] = None,
    loss_scale: Union[float, LossScale] = 1.0,
    **spec_keywords: Any,
) -> Callable[..., IPUPipelineEstimatorSpec]:
    """Make a `model_fn` for datasets of (features, labels). To predict, the labels may be left out.

    Args:
        stages: tensor-to-tensor functions, one for each stage; or a function from `is_training` to such a list, which
            is called in each new graph. The last one's result is the prediction.
        loss: from that result and the labels to the micro-batch's mean loss. An update follows the mean over its
            micro-batches and replicas, unless `reduction_method` is given.
        optimizer: makes a `tf.train.Optimizer` from the rate.
        learning_rate: a number, or a schedule from `optim.rates`, which counts weight updates and is read once per run.
        gradient_accumulation_count: the micro-batches of one weight update, on each replica.
        metrics: from results and labels, with one row for each example, to a dict of `tf.metrics` pairs. With None,
            evaluation gives only the loss.
        loss_scale: a number or a scale from `optim`, as for `compose.Training`.
        **spec_keywords: further keywords of `IPUPipelineEstimatorSpec`, such as `device_mapping`.
    """
    for name in ("inputs", "optimizer_function", "eval_metrics_fn"):
        if name in spec_keywords:
            raise UserError(f"make_model_fn makes `{name}` itself. To choose it, write a model_fn of your own.")
    if not callable(learning_rate):
        learning_rate = settings.non_negative("learning_rate", learning_rate)
    count = whole_number("gradient_accumulation_count", gradient_accumulation_count, 1)
    steps_per_update = count if spec_keywords.get("count_gradient_accumulation_as_iterations", True) else 1
    summed = (
        1 if "reduction_method" in spec_keywords else count * spec_keywords.get("batch_serialization_iterations", 1)
    )
    training = compose.Training(optimizer, loss_scale, gradient_scale=1 / summed)
    head = compose.Layer("loss", loss, reads=["features", "labels"], writes="loss")

    def model_fn(mode: str, config: RunConfig) -> IPUPipelineEstimatorSpec:
        layers = compose.chain(stages(mode == ModeKeys.TRAIN) if callable(stages) else stages, value="features")
        assignment, fields = compose.Assignment.one_per_stage(layers), ["features", "labels"]
        replicas, keywords = config.ipu_run_config.num_replicas, dict(spec_keywords)
        if mode == ModeKeys.TRAIN:
            network = compose.Network(layers, ["loss", "learning_rate"], head, "learning_rate", fields)
            keywords["inputs"] = [_rate(learning_rate, steps_per_update)]
            keywords["optimizer_function"] = training.optimizer_function(network.outputs)
        elif mode == ModeKeys.EVAL:
            network = compose.Network(layers, {name: name for name in ["loss", *fields]}, head, fields=fields)
            keywords["eval_metrics_fn"] = _eval_metrics_fn(metrics, stacked_axes=1 if replicas == 1 else 2)
        else:
            network = compose.Network(layers, "features", fields="features")
        built = network.stages(assignment)
        if mode == ModeKeys.PREDICT:
            built[0] = _ignoring_labels(built[0])
        return IPUPipelineEstimatorSpec(mode, built, count, **keywords)

    return model_fn


def _rate(learning_rate: Union[float, Schedule], steps_per_update: int) -> tf.Tensor:
    if callable(learning_rate):
        schedule, updates = learning_rate, tf.train.get_global_step() // steps_per_update
        rate = tf.reshape(tf.numpy_function(lambda done: np.float32(schedule(int(done))), [updates], tf.float32), [])
    else:
        rate = tf.constant(learning_rate, tf.float32)
    tf.summary.scalar("learning_rate", rate)
    return rate


def _eval_metrics_fn(metrics: Optional[Callable[..., Any]], stacked_axes: int) -> Callable[..., Dict[str, Any]]:
    def by_example(tensor: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tensor, tf.concat([[-1], tf.shape(tensor)[stacked_axes + 1 :]], axis=0))

    def eval_metrics_fn(loss: tf.Tensor, features: Any, labels: Any) -> Dict[str, Any]:
        return dict(metrics(*nest.map_structure(by_example, (features, labels))) if metrics else {}, loss=loss)

    return eval_metrics_fn


def _ignoring_labels(stage: Callable[..., Any]) -> Callable[..., Any]:
    def first_stage(features: Any = None, labels: Any = None, **fields: Any) -> Any:
        return stage(fields if features is None else features)

    return first_stage
