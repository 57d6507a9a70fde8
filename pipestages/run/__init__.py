"""A model's run: training, evaluation, prediction and checkpoints. A model plugs in by subclassing `Model`.

Importing this package loads no TensorFlow, so a mistake in a config is reported at once.
"""

from pipestages.base import values
from pipestages.config.checked import Config
from pipestages.config.keys import PLANNER_KEYS, Key, Role
from pipestages.run.model import Examples, Mode, Model, Program

__all__ = ["PLANNER_KEYS", "Config", "Examples", "Key", "Mode", "Model", "Program", "Role", "values"]
