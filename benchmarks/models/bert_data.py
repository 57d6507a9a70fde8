"""BERT's settings and data. It pre-trains with the full vocabulary, a tied word table, and AdamW."""

from typing import Dict, Sequence

import numpy as np

from benchmarks.workloads import Workload, normal

VOCABULARY, MASKED, POSITIONS = 30522, 20, 512
LEARNING_RATE, WEIGHT_DECAY, EPSILON = 1e-4, 0.01, 1e-6
INPUTS = ("input_ids", "segment_ids", "input_mask")


def initial(name: str, shape: Sequence[int]) -> np.ndarray:
    """A matrix by its name in a checkpoint. Biases and norms start at 0 and 1 on both sides."""
    return 0.02 * normal(name, shape)


def fields(workload: Workload) -> Dict[str, np.ndarray]:
    """`data` as the `bert` package takes it."""
    arrays = {name: values.astype(np.int32) for name, values in data(workload).items()}
    return {**arrays, "masked_lm_weights": np.ones_like(arrays["masked_lm_ids"], np.float32)}


def data(workload: Workload) -> Dict[str, np.ndarray]:
    random, leading, tokens = np.random.RandomState(0), (workload.count, workload.micro_batch), workload.tokens
    return {
        "input_ids": random.randint(VOCABULARY, size=leading + (tokens,)),
        "segment_ids": random.randint(2, size=leading + (tokens,)),
        "input_mask": (np.arange(tokens) < random.randint(tokens - 8, tokens + 1, size=leading + (1,))).astype(int),
        "masked_lm_positions": random.randint(tokens - 8, size=leading + (MASKED,)),
        "masked_lm_ids": random.randint(VOCABULARY, size=leading + (MASKED,)),
        "next_sentence_labels": random.randint(2, size=leading + (1,)),
    }
