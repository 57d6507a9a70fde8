"""The time and memory of each layer, measured in the engine or estimated from shapes."""
