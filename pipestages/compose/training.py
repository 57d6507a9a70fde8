"""The builder of `optimizer_function`."""

from dataclasses import dataclass
from typing import Any, Callable, Optional, Sequence, Union

from pipestages.core.collectives import CrossReplicaOptimizer
from pipestages.core.options import OptimizerFunctionOutput
from pipestages.errors import UserError, suggest
from pipestages.optim.loss_scaling import LossScaleOptimizer
from pipestages.optim.scales import LossScale
from pipestages.tfcompat import tf


@dataclass(frozen=True)
class Training:
    """How a network's outputs become a weight update.

    The optimizer gets the rate divided by `lr_scale`, and the gradients of the scaled loss multiplied by
    `lr_scale / loss_scale`. The scale therefore cancels exactly once: on the gradients by default, and through the
    rate when the two are equal.

    Attributes:
        optimizer: makes a `tf.train.Optimizer` from the rate, or from nothing if `learning_rate` is None.
        loss_scale, lr_scale, gradient_scale, unscaled: as for `optim.LossScaleOptimizer`.
        loss, learning_rate, loss_weight: which of the network's outputs these are.
        prescaled_rate: the network has already divided its `learning_rate` output by `lr_scale`.
        global_step: a variable that counts the updates.
    """

    optimizer: Callable[..., tf.train.Optimizer]
    loss_scale: Union[float, LossScale] = 1.0
    lr_scale: float = 1.0
    gradient_scale: float = 1.0
    unscaled: Sequence[str] = ()
    loss: str = "loss"
    learning_rate: Optional[str] = "learning_rate"
    loss_weight: Optional[str] = None
    prescaled_rate: bool = False
    global_step: Optional[tf.Variable] = None

    def __post_init__(self) -> None:
        if not callable(self.optimizer):
            raise UserError(
                f"Training needs a function that makes an optimizer, not {type(self.optimizer).__name__}. "
                "Pass the class, or `lambda rate: ...`."
            )
        if self.learning_rate is None and self.lr_scale != 1:
            raise UserError(f"lr_scale is {self.lr_scale}, but there is no learning_rate to divide by it.")

    def optimizer_function(self, outputs: Sequence[str], replicas: int = 1) -> Callable[..., OptimizerFunctionOutput]:
        """The `optimizer_function` for a last stage that returns the values named in `outputs`."""
        if not isinstance(outputs, (str, list, tuple)):
            raise UserError(f"To train, a network's outputs must be a list of names, not {type(outputs).__name__}.")
        names = [outputs] if isinstance(outputs, str) else list(outputs)
        for role in ("loss", "learning_rate", "loss_weight"):
            name = getattr(self, role)
            if name is not None and name not in names:
                raise UserError(
                    f"Training takes its {role} from the output {name!r}, but the outputs are {names}."
                    + suggest(name, names)
                )

        def optimizer_function(*tensors: tf.Tensor) -> OptimizerFunctionOutput:
            if len(tensors) != len(names):
                raise UserError(f"The last stage returned {len(tensors)} values, but {len(names)} are named: {names}.")
            values: Any = dict(zip(names, tensors))
            optimizer = self._optimizer(values.get(self.learning_rate))
            return OptimizerFunctionOutput(
                CrossReplicaOptimizer(optimizer) if replicas > 1 else optimizer,
                values[self.loss],
                apply_gradients_kwargs=None if self.global_step is None else {"global_step": self.global_step},
                loss_weight=values.get(self.loss_weight),
            )

        return optimizer_function

    def _optimizer(self, rate: Optional[tf.Tensor]) -> tf.train.Optimizer:
        if rate is None:
            optimizer = self.optimizer()
        else:
            optimizer = self.optimizer(rate if self.prescaled_rate or self.lr_scale == 1 else rate / self.lr_scale)
        return LossScaleOptimizer(optimizer, self.loss_scale, self.gradient_scale, self.unscaled, self.lr_scale)
