"""Configs: their files, their keys, and the one mapping from a config to a pipeline. No TensorFlow on import."""
