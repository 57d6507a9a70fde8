"""Finds the cuts, schedule and recomputation with the lowest simulated step time. No TensorFlow."""
