"""Helpers that every room shares: files, documents, value checks, notices and the machine. No TensorFlow."""
