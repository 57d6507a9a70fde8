"""Optimizers, the wrappers that chain around them, loss scales and learning-rate schedules.

The names load on first use, so that `rates` and the loss scales need no TensorFlow.
"""

import importlib
import sys
import types
from typing import TYPE_CHECKING, Any

from pipestages.optim import rates
from pipestages.optim.scales import NON_FINITE, DynamicScale, ScaleByStep

if TYPE_CHECKING:
    from pipestages.optim.adamw import AdamW
    from pipestages.optim.clipping import ClipByGlobalNorm
    from pipestages.optim.decay import WeightDecay
    from pipestages.optim.guards import loss_scale_state
    from pipestages.optim.lamb import LAMB
    from pipestages.optim.lars import LARS
    from pipestages.optim.loss_scaling import LossScaleOptimizer

_HOMES = {
    "AdamW": "adamw",
    "ClipByGlobalNorm": "clipping",
    "LAMB": "lamb",
    "LARS": "lars",
    "LossScaleOptimizer": "loss_scaling",
    "WeightDecay": "decay",
    "loss_scale_state": "guards",
}
__all__ = [
    "AdamW",
    "ClipByGlobalNorm",
    "DynamicScale",
    "LAMB",
    "LARS",
    "LossScaleOptimizer",
    "NON_FINITE",
    "ScaleByStep",
    "WeightDecay",
    "loss_scale_state",
    "rates",
]


class _LazyModule(types.ModuleType):
    """Python 3.6 has no module-level `__getattr__`."""

    def __getattr__(self, name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


sys.modules[__name__].__class__ = _LazyModule
