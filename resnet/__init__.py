"""ResNets for pipestages. `resnet.model:MODEL` is what the command line runs; the names here are for scripts."""

import pipestages  # noqa: F401  (it must come before TensorFlow)
from resnet.loss import calculate_loss
from resnet.network import staged_model
from resnet.optimizers import get_optimizer
from resnet.training import basic_pipelined_training_step

__all__ = ["basic_pipelined_training_step", "calculate_loss", "get_optimizer", "staged_model"]
