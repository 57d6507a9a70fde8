"""Each workload's model, in TensorFlow and in PyTorch, from the same weights and data."""
