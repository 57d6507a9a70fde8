"""Pipelines for Keras models: Keras 3 and `tf-keras` on current TensorFlow, and `tf.keras` on TensorFlow 1.15.

Keras' own `fit`, `evaluate` and `predict` run, with a pipelined step in place of theirs (`driving`). That step is the
model's own call, loss and metrics (`tasks`), on the eager door. Its ops go to stages by the layers that made them.
"""

from pipestages.compose.keras.model import PipelinedModel
from pipestages.compose.keras.stages import LayerAssignment

__all__ = ["LayerAssignment", "PipelinedModel"]
