"""What an IPU and its compiler do for a program, done on stock TensorFlow: devices, replicas, checks at run time."""
