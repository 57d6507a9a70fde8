"""A ResNet as a list of named tensor-to-tensor layers, between any two of which a pipeline may be cut."""

import functools
from typing import Any, Callable, Dict, List, Mapping, Optional

from pipestages import compose
from pipestages.base.notices import report_once
from pipestages.config.checked import Config, pipeline_settings
from pipestages.config.mapping import refuse_planning
from pipestages.core.backends import GRAPHCORE, choose_backend
from pipestages.tfcompat import tf
from resnet import settings
from resnet.architecture import Architecture, Unit
from resnet.keys import KEYS
from resnet.layers import Layers, weightless_shortcut
from resnet.norms import BatchNorm, GroupNorm, Norm

Function = Callable[[tf.Tensor], tf.Tensor]


class ResNet:
    """Takes float images, [examples, height, width, channels], to float32 logits."""

    def __init__(self, architecture: Architecture, norm: Norm, seed: int = 0, dtype: tf.DType = tf.float32) -> None:
        self._architecture = architecture
        self._norm = norm
        self._dtype = dtype
        self._layers = Layers(seed, symmetric=architecture.variant == "torchvision")

    @classmethod
    def from_config(cls, config: Mapping[str, Any], training: bool) -> "ResNet":
        """The network of a config that `settings.resolve` has completed."""
        norm: Norm = BatchNorm(training, config["BN_span"])
        if config["group_norm"]:
            norm = GroupNorm(config["groups"], interleaved=config["group_layout"] == "interleaved")
        return cls(settings.architecture(config), norm, config["seed"], _compute_dtype(config["precision"]))

    def named_layers(self) -> Dict[str, Function]:
        """The layers in order, under the names that `pipeline_splits` uses."""
        layers: Dict[str, Function] = {"stage0": self._stem}
        for unit in self._architecture.units():
            layers[unit.name] = functools.partial(self._unit, unit)
            layers[f"{unit.name}/relu"] = tf.nn.relu
        return {**layers, "reduce_mean": functools.partial(tf.reduce_mean, axis=[1, 2]), "fc1": self._classifier}

    def _stem(self, image: tf.Tensor) -> tf.Tensor:
        x, width = tf.cast(image, self._dtype), self._architecture.stem_width
        if self._architecture.family == "cifar":
            return tf.nn.relu(self._normed(x, "stage0", "0", 3, width))
        return self._layers.max_pool(tf.nn.relu(self._normed(x, "stage0", "0", 7, width, stride=2)))

    def _unit(self, unit: Unit, x: tf.Tensor) -> tf.Tensor:
        branch = self._bottleneck(unit, x) if unit.bottleneck else self._basic(unit, x)
        if not unit.projection:
            return branch + weightless_shortcut(x, unit.channels, unit.stride)
        shortcut = self._layers.convolution(x, f"{unit.name}/conv1sc", 1, unit.channels, unit.stride)
        return branch + self._norm(shortcut, unit.name, "sc")

    def _basic(self, unit: Unit, x: tf.Tensor) -> tf.Tensor:
        x = tf.nn.relu(self._normed(x, unit.name, "1", 3, unit.width, unit.stride))
        return self._normed(x, unit.name, "2", 3, unit.width)

    def _bottleneck(self, unit: Unit, x: tf.Tensor) -> tf.Tensor:
        x = tf.nn.relu(self._normed(x, unit.name, "1", 1, unit.width))
        x = tf.nn.relu(self._normed(x, unit.name, "2", 3, unit.width, unit.stride))  # The stride here makes it v1.5.
        x = self._layers.convolution(x, f"{unit.name}/conv3", 1, unit.channels)
        # A unit without a projection starts as its shortcut, which steadies large batches (arXiv 1706.02677).
        return self._norm(x, unit.name, "3", initial_gamma=1.0 if unit.projection else 0.0)

    def _normed(self, x: tf.Tensor, owner: str, suffix: str, size: int, channels: int, stride: int = 1) -> tf.Tensor:
        return self._norm(self._layers.convolution(x, f"{owner}/conv{suffix}", size, channels, stride), owner, suffix)

    def _classifier(self, x: tf.Tensor) -> tf.Tensor:
        return tf.cast(self._layers.dense(x, "fc1", self._architecture.classes), tf.float32)


def staged_model(opts: Mapping[str, Any], is_training: bool = True) -> List[Function]:
    """The ResNet that `opts` describes, cut at its `pipeline_splits`: one tensor-to-tensor callable per stage.

    Args:
        opts: config keys, of which `dataset` is required. Those that do not bear on a pipeline are reported once.
        is_training: false has batch norm use its moving statistics.
    """
    config = settings.resolve(Config.parse(KEYS, pipeline_settings(KEYS, opts)))
    refuse_planning(config)
    layers = ResNet.from_config(config, is_training).named_layers()
    assignment = compose.Assignment.split_before(compose.chain(layers), config["pipeline_splits"])
    return [functools.partial(_in_turn, [layers[name] for name in names]) for names in assignment.stages]


def _in_turn(functions: List[Function], x: tf.Tensor) -> tf.Tensor:
    for function in functions:
        x = function(x)
    return x


def _compute_dtype(precision: Optional[str]) -> tf.DType:
    if choose_backend() == GRAPHCORE:
        if precision == "16.16":
            report_once("precision is 16.16, but the weights are kept in float32, as with 16.32.")
        return tf.float32 if precision == "32.32" else tf.float16
    if precision not in (None, "32.32"):
        report_once(f"precision is {precision}, which selects float16 on an IPU only. Here, precision_policy does.")
    return tf.float32
