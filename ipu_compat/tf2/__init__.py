"""Graphcore's TensorFlow 2 and Keras, translated onto the eager door and the Keras door.

Importing this loads no TensorFlow. `names` declares what there is, and `setup` puts it in place.
"""
