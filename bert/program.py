"""Layers, cuts, loss and optimizer, put together. `build_network` and the command line both run this."""

from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple, Union

from bert import layout, optimizer
from bert.architecture.ops import Ops
from bert.config import BertConfig
from bert.layers import Layers
from bert.losses import head_and_outputs
from pipestages import compose
from pipestages.base.notices import report_once
from pipestages.core.backends import GRAPHCORE, choose_backend
from pipestages.run import Config, Mode
from pipestages.tfcompat import tf, visible_gpus


def network(config: Config, mode: Mode) -> compose.Network:
    """The model of a resolved config, before it is cut."""
    is_training = mode is Mode.TRAIN
    ops = Ops(BertConfig.from_settings(config), is_training, config["seed"], *_types(config))
    layers = Layers(config, ops).in_order()
    head, outputs = head_and_outputs(config, mode)
    if is_training:
        return compose.Network(layers, outputs + ["learning_rate"], head, inputs=["learning_rate"])
    return compose.Network(layers, {name: name for name in outputs}, head)


def pipeline_parts(
    config: Config,
    mode: Mode,
    learning_rate: Union[float, tf.Tensor, None],
    automatic: Callable[[Sequence[compose.Layer]], Optional[compose.Assignment]] = lambda layers: None,
) -> Tuple[Dict[str, Any], List[str], compose.Assignment]:
    """The model's keywords of `pipeline()`, its outputs' names and its cuts. `automatic` may give the planner's."""
    if config["trim_padding"] and choose_backend() == GRAPHCORE:
        report_once("trim_padding has no effect on IPUs, which need fixed shapes.")
        config = config.replace(trim_padding=False)
    model = network(config, mode)
    configured = compose.Assignment(layout.layer_names(config["pipeline_stages"]), config["device_mapping"])
    assignment = automatic(model.layers) or configured
    stage_options = compose.stage_options(
        config["available_memory_proportion"],
        assignment.devices,
        per="device",
        partials_type=config["partials_type"],
        matmul_only=True,
    )
    training = optimizer.training(config) if mode is Mode.TRAIN else None
    arguments = compose.pipeline_arguments(model, assignment, training, options=stage_options)
    if training:
        arguments.update(
            inputs=[learning_rate],
            accumulate_outfeed=True,  # A step may have thousands of micro-batches.
            recomputation_mode=config["recomputation_mode"],
            offload_weight_update_variables=config["variable_offloading"],
            replicated_optimizer_state_sharding=bool(config["replicated_tensor_sharding"]) and config["replicas"] > 1,
        )
    return arguments, list(model.outputs), assignment


def _types(config: Config) -> Tuple[tf.DType, tf.DType]:
    """The type to compute in, and the type of the weights."""
    if config["precision"] == "32":
        return tf.float32, tf.float32
    if choose_backend() == GRAPHCORE:  # Stochastic rounding keeps float16 weights learning.
        return tf.float16, tf.float16
    if visible_gpus():
        report_once('precision "16" computes in float16 and keeps float32 weights.')
        return tf.float16, tf.float32
    report_once('precision "16" computes in float32 and keeps float32 weights: on a CPU, float16 is no faster.')
    return tf.float32, tf.float32
