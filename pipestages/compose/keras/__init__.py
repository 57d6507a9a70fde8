"""Pipelines for Keras models: `tf.keras` on TensorFlow 1.15, and `tf-keras` and Keras 3 on current TensorFlow.

The model's own layers, loss, metrics and optimizer are run once and recorded (`recording`, `passes`). Each layer's
share of the recording is a layer of a `compose.Network`, which plays it back on copies of the variables (`mirror`).
"""

from pipestages.compose.keras.model import PipelinedModel
from pipestages.compose.keras.stages import LayerAssignment

__all__ = ["LayerAssignment", "PipelinedModel"]
