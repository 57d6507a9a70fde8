"""Batch norm (arXiv 1502.03167) and group norm (arXiv 1803.08494)."""

from dataclasses import dataclass
from typing import Tuple, Union

import pipestages as ps
from pipestages.errors import UserError
from pipestages.tfcompat import tf
from resnet import moving
from resnet.layers import channels_of, variable


@dataclass(frozen=True)
class BatchNorm:
    """In training, normalises by the micro-batch's statistics, pooled over `span` replicas; else by the moving ones."""

    training: bool
    span: int = 1
    epsilon: float = 1e-5

    def __call__(self, x: tf.Tensor, owner: str, suffix: str, initial_gamma: float = 1.0) -> tf.Tensor:
        scope = f"{owner}/bn{suffix}/batch_norm"
        gamma, beta = _gamma_and_beta(x, scope, initial_gamma)
        mean = variable(f"{scope}/moving_mean", [channels_of(x)], tf.zeros_initializer())
        variance = variable(f"{scope}/moving_variance", [channels_of(x)], tf.ones_initializer())
        if not self.training:
            return tf.nn.fused_batch_norm(x, gamma, beta, mean, variance, self.epsilon, is_training=False)[0]
        if self.span == 1:
            y, *observed = self._fused(x, gamma, beta)
        else:
            y, *observed = self._pooled(x, gamma, beta)
        return moving.report(y, [mean, variance], observed)

    def _fused(self, x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> Tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The op itself, since Graphcore's tf.nn.fused_batch_norm fails in training on float16 activations."""
        empty = tf.constant([], tf.float32)
        return tf.raw_ops.FusedBatchNormV3(
            x=x, scale=gamma, offset=beta, mean=empty, variance=empty, epsilon=self.epsilon, is_training=True
        )[:3]

    def _pooled(self, x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> Tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """What the fused op would return for the replicas' micro-batches joined into one."""
        wide = tf.cast(x, tf.float32)
        own_mean, own_variance = tf.nn.moments(wide, [0, 1, 2])
        # Replicas wait for each other at every collective, so one carries all three moments.
        moments = ps.cross_replica_mean(tf.stack([own_mean, tf.square(own_mean), own_variance]), self.span)
        mean, square_of_means, variance_within = tf.unstack(moments)
        variance = variance_within + tf.nn.relu(square_of_means - tf.square(mean))  # Rounding can make it negative.
        y = tf.nn.bias_add((wide - mean) * (gamma * tf.rsqrt(variance + self.epsilon)), beta)
        count = tf.cast(tf.size(x) // channels_of(x), tf.float32) * self.span
        return tf.cast(y, x.dtype), mean, variance * (count / (count - 1))


@dataclass(frozen=True)
class GroupNorm:
    """Normalises each example by groups of channels. With `interleaved`, channel c is in group c mod `groups`."""

    groups: int
    interleaved: bool = False
    epsilon: float = 1.53e-5

    def __call__(self, x: tf.Tensor, owner: str, suffix: str, initial_gamma: float = 1.0) -> tf.Tensor:
        if channels_of(x) % self.groups:
            raise UserError(f"groups is {self.groups}, which does not divide the {channels_of(x)} channels of {owner}.")
        gamma, beta = _gamma_and_beta(x, f"{owner}/gn{suffix}/GroupNorm", initial_gamma)
        wide = tf.cast(x, tf.float32)
        centred = wide - self._group_mean(wide)
        scale = gamma * tf.rsqrt(self._group_mean(tf.square(centred)) + self.epsilon)
        return tf.cast(tf.nn.bias_add(centred * scale, beta), x.dtype)

    def _group_mean(self, x: tf.Tensor) -> tf.Tensor:
        """For each channel the mean of its group, as [examples, 1, 1, channels]."""
        channels = channels_of(x)
        size = channels // self.groups
        shape, axis = ([-1, size, self.groups], 1) if self.interleaved else ([-1, self.groups, size], 2)
        # Summing over the image first leaves only a small tensor to regroup and to divide.
        by_channel = tf.reshape(tf.reduce_sum(x, [1, 2]), shape)
        by_group = tf.reduce_sum(by_channel, axis, keepdims=True) / (int(x.shape[1]) * int(x.shape[2]) * size)
        copies = [1, size, 1] if self.interleaved else [1, 1, size]
        return tf.reshape(tf.tile(by_group, copies), [-1, 1, 1, channels])


Norm = Union[BatchNorm, GroupNorm]


def _gamma_and_beta(x: tf.Tensor, scope: str, initial_gamma: float) -> Tuple[tf.Tensor, tf.Tensor]:
    gamma = variable(f"{scope}/gamma", [channels_of(x)], tf.constant_initializer(initial_gamma))
    return gamma, variable(f"{scope}/beta", [channels_of(x)], tf.zeros_initializer())
