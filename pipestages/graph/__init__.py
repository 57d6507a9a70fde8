"""A toolkit for TensorFlow graphs that knows nothing of pipelines: walk, copy and edit ops, and find their effects."""
