"""TensorFlow without pipestages, whose import would switch oneDNN on for the default loop too."""

import tensorflow

tf = tensorflow.compat.v1
