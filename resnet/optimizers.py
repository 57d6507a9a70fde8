"""The optimizer that a config, or a script's `opts`, asks for."""

from typing import Any, Callable, Mapping

from pipestages import compose, optim
from pipestages.run import Config
from pipestages.tfcompat import tf
from resnet import moving
from resnet.settings import training_config


def get_optimizer(opts: Mapping[str, Any]) -> Callable[[tf.Tensor], tf.train.Optimizer]:
    """A function that makes the optimizer from the rate, with weight decay and the update of the moving statistics.

    The optimizer expects the rate divided by `lr_scale`, and mean gradients multiplied by it.

    Args:
        opts: config keys: `optimiser` and its own keys, `weight_decay`, `wd_exclude`, `BN_decay`, `loss_scaling` and
            `lr_scale`. A `dataset` or `model_family` sets the default decay, which is otherwise 0.
    """
    config = training_config(opts)

    def build(rate: tf.Tensor) -> tf.train.Optimizer:
        optimizer, decay = _update_rule(config, rate), config["weight_decay"]
        if decay:
            optimizer = optim.WeightDecay(optimizer, decay, config["wd_exclude"] or (), lr_scale=lr_scale(config))
        return moving.MovingStatistics(optimizer, config["BN_decay"])

    return build


def lr_scale(config: Config) -> float:
    """What the rate is divided by. SGD and momentum are linear in the gradient, so the loss scale can cancel there."""
    cancels = config["loss_scaling"] != "dynamic" and config["optimiser"] in ("SGD", "momentum")
    return config["lr_scale"] or (config["loss_scaling"] if cancels else 1.0)


def training(config: Config) -> compose.Training:
    """How to train on the mean gradient of a step, from a last stage that has already divided the rate."""
    return compose.Training(
        get_optimizer(config),
        loss_scale=optim.DynamicScale() if config["loss_scaling"] == "dynamic" else config["loss_scaling"],
        lr_scale=lr_scale(config),
        gradient_scale=1 / config["gradient_accumulation_count"],
        unscaled=moving.NAMES,
        learning_rate="scaled_rate",
        prescaled_rate=True,
    )


def _update_rule(config: Config, rate: tf.Tensor) -> tf.train.Optimizer:
    name, momentum = config["optimiser"], config["momentum"]
    if name == "SGD":
        return tf.train.GradientDescentOptimizer(rate)
    if name == "momentum":
        return tf.train.MomentumOptimizer(rate, momentum)
    if name == "RMSprop":
        return tf.train.RMSPropOptimizer(rate, config["rmsprop_decay"], momentum, config["rmsprop_epsilon"])
    decay, eta, epsilon = config["lars_weight_decay"], config["lars_eeta"], config["lars_epsilon"]
    return optim.LARS(rate, momentum, decay, eta, epsilon, exclude=("beta", "gamma", "bias"))
