"""BERT's optimizers, put together from the parts in `pipestages.optim`."""

import functools
from typing import Any

from pipestages import compose, optim
from pipestages.run import Config
from pipestages.tfcompat import tf


def training(config: Config) -> compose.Training:
    """The pipeline sums gradients over micro-batches and averages replicas; `reduction_type` undoes one of the two."""
    mean = config["reduction_type"] == "mean"
    return compose.Training(
        functools.partial(_clipped_optimizer, config),
        loss_scale=_loss_scale(config),
        gradient_scale=1 / config["gradient_accumulation_count"] if mean else config["replicas"],
    )


def _loss_scale(config: Config) -> Any:
    if config["loss_scaling_by_step"]:
        return optim.ScaleByStep(config["loss_scaling_by_step"])
    return optim.DynamicScale() if config["loss_scaling"] == "dynamic" else config["loss_scaling"]


def _clipped_optimizer(config: Config, rate: tf.Tensor) -> tf.train.Optimizer:
    optimizer = _optimizer(config, rate)
    return optim.ClipByGlobalNorm(optimizer, config["max_grad_norm"]) if config["max_grad_norm"] else optimizer


def _optimizer(config: Config, rate: tf.Tensor) -> tf.train.Optimizer:
    if config["optimizer"] == "sgd":
        return tf.train.GradientDescentOptimizer(rate)
    if config["optimizer"] == "momentum":
        return tf.train.MomentumOptimizer(rate, config["momentum"])
    shared = {name: config[name] for name in ("beta1", "beta2", "epsilon")}
    shared.update(weight_decay=config["weight_decay_rate"], debias=config["use_debiasing"])
    if config["optimizer"] == "lamb":
        return optim.LAMB(
            rate,
            no_decay=("bias", "beta") if config["lamb_decays_gamma"] else ("bias", "beta", "gamma"),
            no_adaptation=("bias", "beta", "gamma"),
            blocks={"qkv_weight": 3},
            **shared,
        )
    # mpadamw differs from adamw only in how it stores its first moment.
    return optim.AdamW(
        rate,
        no_decay=("bias", "LayerNorm"),
        first_step=config["adam_first_step"],
        debias_decay=config["debias_weight_decay"],
        **shared,
    )
