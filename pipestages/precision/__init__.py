"""The precision policy: autocast, and the switches for fused updates and dynamic shapes.

Importing this package loads no TensorFlow, so a mistake in a policy is reported at once.
"""

from pipestages.precision.policy import PrecisionPolicy, config_value

__all__ = ["PrecisionPolicy", "config_value"]
