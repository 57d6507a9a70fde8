"""Pre-training data: plain text, masked sentence pairs, and TFRecord files of those."""
