"""The arithmetic of BERT's and GroupBERT's encoders, and the ops that they are made of."""
