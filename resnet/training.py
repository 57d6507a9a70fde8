"""Pipelined training of an image classifier."""

from typing import Any, Callable, Dict, Mapping, Sequence, Union

import pipestages as ps
from pipestages import compose
from pipestages.config.mapping import build_for_script
from pipestages.run import Config
from pipestages.tfcompat import tf
from resnet import optimizers, settings
from resnet.loss import calculate_loss

OUTPUTS = ["loss", "cross_entropy", "accuracy", "scaled_rate"]
FIELDS = ["image", "label"]


def basic_pipelined_training_step(
    model: Callable[[Mapping[str, Any]], Sequence[Callable[[tf.Tensor], tf.Tensor]]],
    opts: Mapping[str, Any],
    learning_rate: Union[float, tf.Tensor],
    infeed: ps.InfeedQueue,
    outfeed: ps.OutfeedQueue,
    iterations_per_step: int = 1,
) -> tf.Operation:
    """An op that makes `iterations_per_step` weight updates, each from the mean gradient of its micro-batches.

    Args:
        model: takes `opts` and returns one tensor-to-tensor callable per stage, from images to logits;
            `staged_model` is one.
        opts: ResNet's config keys, such as `pipeline_depth`, the number of micro-batches in a step. They mean what
            they do on the command line. Those for the data, the rate and the loop, and the script's own, are reported
            once and left alone.
        learning_rate: a number or a scalar tensor, without any scaling.
        infeed: yields `(image, label)`, or a dict with those two keys.
        outfeed: receives, for each micro-batch, the loss, the cross-entropy, the accuracy, and the rate that the
            optimizer is given, which is `learning_rate / lr_scale`.
        iterations_per_step: the number of weight updates in one run of the op.

    Example:
        >>> import pipestages as ps
        >>> import resnet
        >>> import tensorflow.compat.v1 as tf
        >>> def model(opts):
        ...     return [tf.nn.relu, lambda x: x * tf.get_variable("scale", [10], use_resource=True)]
        >>> dataset = tf.data.Dataset.from_tensors((tf.ones([2, 10]), tf.constant([3, 7]))).repeat()
        >>> infeed, outfeed = ps.InfeedQueue(dataset), ps.OutfeedQueue()
        >>> opts = {"pipeline_depth": 4, "optimiser": "momentum"}
        >>> step = resnet.basic_pipelined_training_step(model, opts, 0.1, infeed, outfeed)
        >>> loss, cross_entropy, accuracy, rate = outfeed.dequeue()
    """
    config, layers = settings.training_config(opts), compose.chain(model(opts), value="image")
    assignment = compose.Assignment.unsplit(layers)
    if config["pipeline"]:
        assignment = compose.Assignment.one_per_stage(layers, settings.stage_devices(config, len(layers)))
    keywords = training_arguments(layers, assignment, config, learning_rate)
    return build_for_script(
        config, **keywords, repeat_count=iterations_per_step, infeed_queue=infeed, outfeed_queue=outfeed
    )


def training_arguments(
    layers: Sequence[compose.Layer], assignment: compose.Assignment, config: Config, rate: Union[float, tf.Tensor]
) -> Dict[str, Any]:
    """The model's keywords of `pipeline()`, to train these layers."""

    def head(image: tf.Tensor, label: tf.Tensor, learning_rate: tf.Tensor) -> Dict[str, tf.Tensor]:
        return dict(zip(OUTPUTS, (*calculate_loss(image, label, config), learning_rate / optimizers.lr_scale(config))))

    network = compose.Network(layers, OUTPUTS, head, inputs=["learning_rate"], fields=FIELDS)
    partials, on_chip = "half" if config["enable_half_partials"] else None, config["disable_variable_offloading"]
    options = compose.stage_options(config["available_memory_proportion"], assignment.devices, "operation", partials)
    arguments = compose.pipeline_arguments(network, assignment, optimizers.training(config), options=options)
    return {**arguments, "inputs": [rate], "offload_weight_update_variables": None if on_chip is None else not on_chip}
