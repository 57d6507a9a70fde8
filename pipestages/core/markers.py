"""Calls by which a stage marks a recomputation checkpoint, and an optimizer a step to skip."""

from typing import Any, Optional

from pipestages.core.backends import load_backend
from pipestages.tfcompat import tf


def recomputation_checkpoint(tensors: Any, name: Optional[str] = None) -> Any:
    """Mark tensors in a stage as ones to stash, and return them unchanged.

    Under `RecomputeAndBackpropagateInterleaved`, a stage that recomputes keeps these and redoes the rest.

    Args:
        tensors: any nest of tensors.
        name: a name for the ops. None picks one.
    """
    return load_backend().recomputation_checkpoint(tensors, name)


def skip_step_if(condition: tf.Tensor) -> None:
    """Drop what the stages wrote to variables in this step if `condition` holds. Call it in `apply_gradients`.

    The optimizer skips its own writes. Only the engine lets stages write, so elsewhere there is nothing to drop.
    """
    load_backend().skip_step_if(condition)
