"""Weights in and out: Google's, Graphcore's and Hugging Face's layouts. Imports no TensorFlow."""
