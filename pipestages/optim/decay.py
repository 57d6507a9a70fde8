"""Weight decay that goes through the optimizer: an L2 penalty that is absent from the reported loss."""

from typing import Any, Iterable, Optional, Sequence

from pipestages.core.wrapper import OptimizerWrapper
from pipestages.optim import settings
from pipestages.optim.gradients import map_gradients, name_matches, suited_to, wide, widened
from pipestages.tfcompat import tf


class WeightDecay(OptimizerWrapper):
    """An optimizer wrapper that adds `rate * w` to each gradient, once per step: an L2 penalty outside the loss.

    Args:
        optimizer: the optimizer that applies the gradients.
        rate: the factor on each weight.
        exclude: variables whose names contain one of these are not decayed.
        lr_scale: how much of a loss scale the gradients still carry, to cancel through the learning rate. The decay is
            multiplied by it too. None is 1.
    """

    takes_wide_gradients = True

    def __init__(
        self, optimizer: tf.train.Optimizer, rate: float, exclude: Sequence[str] = (), lr_scale: Optional[float] = None
    ) -> None:
        super().__init__(optimizer)
        self._rate = settings.non_negative("weight_decay", rate)
        self._exclude = settings.fragments(exclude)
        self._lr_scale = None if lr_scale is None else settings.positive("lr_scale", lr_scale)

    def apply_gradients(self, grads_and_vars: Iterable[Any], *args: Any, **kwargs: Any) -> tf.Operation:
        pairs = map_gradients(self._decayed, widened(grads_and_vars))
        return super().apply_gradients(suited_to(self.opt, pairs), *args, **kwargs)

    def _decayed(self, gradient: tf.Tensor, variable: tf.Variable) -> tf.Tensor:
        if not self._rate or name_matches(variable, self._exclude):
            return gradient
        return gradient + self._rate * (self._lr_scale or 1.0) * tf.cast(wide(variable), gradient.dtype)
