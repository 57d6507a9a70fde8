"""Pass 1: calls the user's functions once, and records the ops of one micro-batch and one update."""
