"""`pipestages launch`: a cluster of processes on this machine, restarted if one is lost. Loads no TensorFlow."""
