"""BERT and GroupBERT: pre-training, SQuAD and GLUE. Importing the package loads no TensorFlow."""

from bert.config import BertConfig
from bert.network import build_network

__all__ = ["BertConfig", "build_network"]
