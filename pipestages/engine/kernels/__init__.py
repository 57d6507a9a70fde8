"""Pass 3: finds the ops that XLA may compile. It also turns their lowered copies into functions."""
