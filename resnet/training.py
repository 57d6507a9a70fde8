"""Pipelined training of an image classifier."""

from typing import Any, Callable, Dict, Mapping, Sequence

import pipestages as ps
from pipestages import compose
from pipestages.errors import UserError
from pipestages.tfcompat import tf
from resnet import optimizers
from resnet.loss import calculate_loss

OUTPUTS = ["loss", "cross_entropy", "accuracy", "scaled_rate"]
FIELDS = ["image", "label"]


def basic_pipelined_training_step(
    model: Callable[[Mapping[str, Any]], Sequence[Callable[[tf.Tensor], tf.Tensor]]],
    opts: Mapping[str, Any],
    learning_rate: Any,
    infeed: Any,
    outfeed: Any,
    iterations_per_step: int = 1,
) -> tf.Operation:
    """An op that makes `iterations_per_step` weight updates, each from the mean gradient of its micro-batches.

    Args:
        model: takes `opts` and returns one tensor-to-tensor callable per stage, from images to logits;
            `staged_model` is one.
        opts: `pipeline_depth` (or `gradient_accumulation_count`) is the number of micro-batches in a step. The others
            are optional: `pipeline_schedule`, `loss_scaling`, `lr_scale`, `disable_variable_offloading`,
            `available_memory_proportion` (one value, or two per stage), `enable_half_partials`, `replicas`,
            `device_mapping`, `enable_recomputation`, `merge_weight_gradients`, `precision_policy`, and what
            `get_optimizer` and `calculate_loss` read.
        learning_rate: a number or a scalar tensor, without any scaling.
        infeed: yields `(image, label)`, or a dict with those two keys.
        outfeed: receives, for each micro-batch, the loss, the cross-entropy, the accuracy, and the rate that the
            optimizer is given, which is `learning_rate / lr_scale`.
        iterations_per_step: the number of weight updates in one run of the op.
    """
    layers = compose.chain(model(opts), value="image")
    assignment = compose.Assignment.one_per_stage(layers, opts.get("device_mapping"))
    return ps.pipeline(
        **training_arguments(layers, assignment, opts),
        inputs=[learning_rate],
        repeat_count=iterations_per_step,
        infeed_queue=infeed,
        outfeed_queue=outfeed,
        pipeline_schedule=opts.get("pipeline_schedule") or "Interleaved",
        recompute=bool(opts.get("enable_recomputation")),
        merge_weight_gradients=opts.get("merge_weight_gradients") or 1,
        precision=ps.PrecisionPolicy.parse(opts.get("precision_policy")),
    )


def training_arguments(
    layers: Sequence[compose.Layer], assignment: compose.Assignment, opts: Mapping[str, Any]
) -> Dict[str, Any]:
    """The keywords of `pipeline()` that train these layers. Its one input is the learning rate."""

    def head(image: tf.Tensor, label: tf.Tensor, learning_rate: tf.Tensor) -> Dict[str, tf.Tensor]:
        return dict(zip(OUTPUTS, (*calculate_loss(image, label, opts), learning_rate / optimizers.lr_scale(opts))))

    count = _micro_batches(opts)
    network = compose.Network(layers, OUTPUTS, head, inputs=["learning_rate"], fields=FIELDS)
    partials = "half" if opts.get("enable_half_partials") else None
    options = compose.stage_options(opts.get("available_memory_proportion"), assignment.devices, "operation", partials)
    arguments = compose.pipeline_arguments(
        network, assignment, optimizers.training(opts, count), opts.get("replicas") or 1, options
    )
    if opts.get("disable_variable_offloading") is not None:
        arguments["offload_weight_update_variables"] = not opts["disable_variable_offloading"]
    return {**arguments, "gradient_accumulation_count": count}


def _micro_batches(opts: Mapping[str, Any]) -> int:
    counts = {int(opts[key]) for key in ("pipeline_depth", "gradient_accumulation_count") if opts.get(key) is not None}
    if len(counts) != 1 or min(counts) < 1:
        raise UserError(
            "opts must give one positive number of micro-batches, as pipeline_depth or gradient_accumulation_count; "
            f"it gives {' and '.join(map(str, sorted(counts))) or 'none'}."
        )
    return counts.pop()
