"""BERT-mini: four layers of width 256. It pre-trains with the full vocabulary, a tied word table, and AdamW."""

from typing import Dict, Sequence

import numpy as np

from benchmarks.workloads import TOKENS, Workload, normal

VOCABULARY, MASKED, POSITIONS, ENCODERS = 30522, 20, 512, 4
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
    random, leading = np.random.RandomState(0), (workload.count, workload.micro_batch)
    return {
        "input_ids": random.randint(VOCABULARY, size=leading + (TOKENS,)),
        "segment_ids": random.randint(2, size=leading + (TOKENS,)),
        "input_mask": (np.arange(TOKENS) < random.randint(TOKENS - 8, TOKENS + 1, size=leading + (1,))).astype(int),
        "masked_lm_positions": random.randint(TOKENS - 8, size=leading + (MASKED,)),
        "masked_lm_ids": random.randint(VOCABULARY, size=leading + (MASKED,)),
        "next_sentence_labels": random.randint(2, size=leading + (1,)),
    }
