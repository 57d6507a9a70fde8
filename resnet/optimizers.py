"""The optimizer that a config, or a script's `opts`, asks for."""

from typing import Any, Callable, Mapping

from pipestages import compose, optim
from pipestages.errors import UserError
from pipestages.tfcompat import tf
from resnet import moving
from resnet.keys import KEYS

_KEYS = {key.name: key for key in KEYS}


def get_optimizer(opts: Mapping[str, Any]) -> Callable[[tf.Tensor], tf.train.Optimizer]:
    """A function from the rate to `opts["optimiser"]`, with weight decay and the update of the moving statistics.

    The optimizer expects the rate divided by `lr_scale`, and mean gradients multiplied by it.
    """
    decay = _setting(opts, "weight_decay")

    def build(rate: tf.Tensor) -> tf.train.Optimizer:
        optimizer = _update_rule(opts, rate)
        if decay:
            optimizer = optim.WeightDecay(optimizer, decay, _setting(opts, "wd_exclude") or (), lr_scale=lr_scale(opts))
        return moving.MovingStatistics(optimizer, _setting(opts, "BN_decay"))

    return build


def lr_scale(opts: Mapping[str, Any]) -> float:
    """What the rate is divided by. SGD and momentum are linear in the gradient, so the loss scale can cancel there."""
    if opts.get("lr_scale") is not None:
        return float(opts["lr_scale"])
    scale = _loss_scale(opts)
    return scale if scale != "dynamic" and _setting(opts, "optimiser") in ("SGD", "momentum") else 1.0


def training(opts: Mapping[str, Any], micro_batches: int) -> compose.Training:
    """How to train on the mean gradient of a step, from a last stage that has already divided the rate."""
    scale = _loss_scale(opts)
    return compose.Training(
        get_optimizer(opts),
        loss_scale=optim.DynamicScale() if scale == "dynamic" else scale,
        lr_scale=lr_scale(opts),
        gradient_scale=1 / micro_batches,
        unscaled=moving.NAMES,
        learning_rate="scaled_rate",
        prescaled_rate=True,
    )


def _update_rule(opts: Mapping[str, Any], rate: tf.Tensor) -> tf.train.Optimizer:
    name, momentum = _setting(opts, "optimiser"), _setting(opts, "momentum")
    if name == "SGD":
        return tf.train.GradientDescentOptimizer(rate)
    if name == "momentum":
        return tf.train.MomentumOptimizer(rate, momentum)
    if name == "RMSprop":
        decay, epsilon = _setting(opts, "rmsprop_decay"), _setting(opts, "rmsprop_epsilon")
        return tf.train.RMSPropOptimizer(rate, decay, momentum, epsilon)
    decay, eta, epsilon = (_setting(opts, key) for key in ("lars_weight_decay", "lars_eeta", "lars_epsilon"))
    return optim.LARS(rate, momentum, decay, eta, epsilon, exclude=("beta", "gamma", "bias"))


def _loss_scale(opts: Mapping[str, Any]) -> Any:
    return 1.0 if opts.get("loss_scaling") is None else _setting(opts, "loss_scaling")


def _setting(opts: Mapping[str, Any], name: str) -> Any:
    """A key's checked value, since a script's `opts` has not been through the config reader."""
    if opts.get(name) is None:
        return _KEYS[name].default
    try:
        return _KEYS[name].type(opts[name])
    except ValueError as error:
        raise UserError(f"{name} is {opts[name]!r}: {error}") from None
