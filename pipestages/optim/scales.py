"""The loss scales that change during a run. A static one is just a number. Imports no TensorFlow."""

from dataclasses import dataclass
from typing import Any, Mapping, Union

from pipestages.base.values import whole_number
from pipestages.errors import UserError
from pipestages.optim import settings

NON_FINITE = "The loss or a gradient is not finite"


@dataclass(frozen=True)
class ScaleByStep:
    """A loss scale that changes at given steps.

    Args:
        scales: from a step, counted from 0, to the scale that holds from then on. It must have step 0.
    """

    scales: Mapping[Any, float]

    def __post_init__(self) -> None:
        object.__setattr__(self, "scales", settings.step_table("loss_scaling_by_step", self.scales, settings.positive))


@dataclass(frozen=True)
class DynamicScale:
    """A loss scale that adapts to overflows (Micikevicius et al. 2018, arXiv:1710.03740).

    A step with a non-finite loss or gradient is skipped, and the scale falls. After enough good steps it rises.

    Args:
        initial: the first step's scale.
        growth_interval: the good steps in a row after which it rises.
        factor: what it is multiplied or divided by.
        minimum: the lowest scale.
        maximum: the highest scale.
    """

    initial: float = 2.0**15
    growth_interval: int = 2000
    factor: float = 2.0
    minimum: float = 1.0
    maximum: float = 2.0**24

    def __post_init__(self) -> None:
        for name in ("initial", "minimum", "maximum"):
            object.__setattr__(self, name, settings.positive(name, getattr(self, name)))
        object.__setattr__(self, "growth_interval", whole_number("growth_interval", self.growth_interval, 1))
        object.__setattr__(self, "factor", settings.number("factor", self.factor, "above 1", lambda x: x > 1))
        if not self.minimum <= self.initial <= self.maximum:
            raise UserError(f"The initial loss scale, {self.initial}, is not from {self.minimum} to {self.maximum}.")


LossScale = Union[ScaleByStep, DynamicScale]
