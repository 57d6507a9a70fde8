"""How workers reach each other's servers, and how everyone else is kept out. Loads no TensorFlow."""
