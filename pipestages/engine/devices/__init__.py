"""Before the passes: which TensorFlow device has each stage, variable and dataset, and the transfers between them."""
