"""The builder of `optimizer_function`."""

from dataclasses import dataclass
from typing import Callable, Dict, Optional, Sequence, Union

from pipestages.core.collectives import CrossReplicaOptimizer
from pipestages.core.options import OptimizerFunctionOutput
from pipestages.errors import UserError, suggest
from pipestages.optim.loss_scaling import LossScaleOptimizer
from pipestages.optim.scales import LossScale
from pipestages.tfcompat import tf


@dataclass(frozen=True)
class Training:
    """The settings of a network's weight update: the optimizer, the loss scale, and which outputs they use.

    The optimizer gets the rate divided by `lr_scale`, and the gradients of the scaled loss multiplied by
    `lr_scale / loss_scale`. The scale therefore cancels exactly once: on the gradients by default, and through the
    rate when the two are equal.

    Attributes:
        optimizer: makes a `tf.train.Optimizer` from the rate, or from nothing if `learning_rate` is None.
        loss_scale: multiplies the loss before the backward pass: a number, `optim.ScaleByStep` or `optim.DynamicScale`.
        lr_scale: divides the rate, and is left on the gradients. Only SGD and momentum allow a value other than 1.
        gradient_scale: a further factor on the accumulated gradients; 1/N makes a mean of N micro-batches.
        unscaled: parts of the names of variables whose custom gradient carries no loss scale.
        loss: the name of the output that is minimised.
        learning_rate: the name of the output that is the rate; None if the optimizer needs none.
        loss_weight: the name of the output that weights each micro-batch; None weights them equally.
        prescaled_rate: the network has already divided its `learning_rate` output by `lr_scale`.
        global_step: a variable that counts the updates; None counts nothing.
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

    def optimizer_function(self, outputs: Sequence[str]) -> Callable[..., OptimizerFunctionOutput]:
        """The `optimizer_function` of `pipeline()`. It averages the gradients over the replicas, if there are any.

        Args:
            outputs: the names of the values that the last stage returns, in order.
        """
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
            values: Dict[Optional[str], tf.Tensor] = dict(zip(names, tensors))
            return OptimizerFunctionOutput(
                CrossReplicaOptimizer(self._optimizer(values.get(self.learning_rate))),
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
