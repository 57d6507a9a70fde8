"""Which ops XLA compiles, and how they become functions. `engine/tuning` chooses among the ways."""
