"""TensorFlow, which a plain loop has to load before pipestages can switch oneDNN on for it."""

import tensorflow

tf = tensorflow.compat.v1
