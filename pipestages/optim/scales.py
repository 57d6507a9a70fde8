"""The loss scales that change during a run. A static one is just a number. Imports no TensorFlow."""

from dataclasses import dataclass
from typing import Any, Mapping, Union

from pipestages.base.values import whole_number
from pipestages.errors import UserError
from pipestages.optim import settings

NON_FINITE = "The loss or a gradient is not finite"


@dataclass(frozen=True)
class ScaleByStep:
    """Each scale holds from its step, counted from 0, until the next one's."""

    scales: Mapping[Any, float]

    def __post_init__(self) -> None:
        steps, scales = settings.step_table("loss_scaling_by_step", self.scales, settings.positive)
        object.__setattr__(self, "scales", dict(zip(steps, scales)))


@dataclass(frozen=True)
class DynamicScale:
    """A scale that finds its own level (Micikevicius et al. 2018, arXiv:1710.03740).

    A step with a non-finite loss or gradient is skipped, and the scale is divided by `factor`. After
    `growth_interval` good steps in a row it is multiplied by `factor`. It stays between `minimum` and `maximum`.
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
