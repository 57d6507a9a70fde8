"""Optimizers, the wrappers that chain around them, loss scales and learning-rate schedules.

The names load on first use, so that `rates` and the loss scales need no TensorFlow.
"""

from typing import TYPE_CHECKING

from pipestages.base.exports import export_lazily
from pipestages.optim import rates
from pipestages.optim.scales import NON_FINITE, DynamicScale, ScaleByStep

if TYPE_CHECKING:
    from pipestages.optim.adamw import AdamW
    from pipestages.optim.clipping import ClipByGlobalNorm
    from pipestages.optim.decay import WeightDecay
    from pipestages.optim.lamb import LAMB
    from pipestages.optim.lars import LARS
    from pipestages.optim.loss_scaling import LossScaleOptimizer
    from pipestages.optim.scalers import loss_scale_state

__all__ = ["NON_FINITE", "DynamicScale", "ScaleByStep", "rates"]
__all__ += export_lazily(
    __name__,
    {
        "pipestages.optim.adamw": "AdamW",
        "pipestages.optim.clipping": "ClipByGlobalNorm",
        "pipestages.optim.decay": "WeightDecay",
        "pipestages.optim.scalers": "loss_scale_state",
        "pipestages.optim.lamb": "LAMB",
        "pipestages.optim.lars": "LARS",
        "pipestages.optim.loss_scaling": "LossScaleOptimizer",
    },
)
