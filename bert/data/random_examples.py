"""Random examples of the right form, for benchmarks and for trying a config without its data."""

from dataclasses import replace

import numpy as np

from bert.data.pretraining.layouts import PretrainingArrays, to_static
from bert.data.pretraining.masking import Pair, Symbols, mask_pairs, seeded
from bert.data.shape import SPECIAL_SLOTS, Shape
from bert.data.source import Arrays, ArraySource, Source
from bert.data.squad.windows import FIRST_UNIQUE_ID
from pipestages.errors import UserError, suggest

_TASKS = ("pretraining", "squad", "glue")
_CLS, _SEP, _MASK, _FIRST_WORD = range(1, 5)


def generated(task: str, shape: Shape, seed: int = 0, count: int = 1024, num_labels: int = 2) -> Source:
    """A source of random examples, from half the sequence length to all of it.

    Args:
        task: "pretraining", "squad" or "glue", in any letter case.
        shape: the sizes that the examples must fit.
        seed: fixes the examples. Pre-training examples are the same in both layouts.
        count: how many examples to make.
        num_labels: GLUE's number of classes; 1 means regression.
    """
    name = task.lower()
    if name not in _TASKS:
        raise UserError(f"There is no task {task!r}; the tasks are {', '.join(_TASKS)}.{suggest(task, _TASKS)}")
    if shape.vocab_size <= _FIRST_WORD:
        raise UserError(f"vocab_size is {shape.vocab_size}, but generated data needs at least {_FIRST_WORD + 1}.")
    random = seeded(seed)
    lengths = random.randint(max(SPECIAL_SLOTS + 2, shape.seq_length // 2), shape.seq_length + 1, count)
    cuts = random.randint(1, lengths - SPECIAL_SLOTS)  # How many tokens the first text has.
    ids = random.randint(_FIRST_WORD, shape.vocab_size, (count, shape.seq_length))
    if name == "pretraining":
        return PretrainingArrays(_pretraining(ids, cuts, lengths, shape, random))

    slots = np.arange(shape.seq_length)
    used = slots < lengths[:, None]
    ids[:, 0] = _CLS
    ids[np.arange(count), cuts + 1] = ids[np.arange(count), lengths - 1] = _SEP
    in_second = used & (slots > cuts[:, None] + 1) & (shape.type_vocab_size > 1)
    columns: Arrays = {"input_ids": ids * used, "input_mask": used, "segment_ids": in_second}
    if name == "squad":
        columns["unique_ids"] = FIRST_UNIQUE_ID + np.arange(count)
        columns["start_positions"] = random.randint(cuts + 2, lengths - 1)
        columns["end_positions"] = random.randint(columns["start_positions"], lengths - 1)
    else:
        columns["label_ids"] = random.uniform(0, 5, count) if num_labels == 1 else random.randint(0, num_labels, count)
    return ArraySource({k: v.astype(np.float32 if v.dtype.kind == "f" else np.int32) for k, v in columns.items()})


def _pretraining(
    ids: np.ndarray, cuts: np.ndarray, lengths: np.ndarray, shape: Shape, random: np.random.RandomState
) -> Arrays:
    shape.check_pretraining()
    shape.check_pairs()
    pairs = [
        Pair(row[:cut], row[cut : length - SPECIAL_SLOTS], random.random_sample() < 0.5)
        for row, cut, length in zip(ids, cuts, lengths)
    ]
    symbols = Symbols(_CLS, _SEP, _MASK, np.arange(_FIRST_WORD, shape.vocab_size))
    # This fraction leaves at most L - P tokens unmasked, so the examples fit the static layout too.
    fraction = shape.max_predictions_per_seq / shape.seq_length
    plain = mask_pairs(pairs, symbols, replace(shape, static_mask=False), fraction, random)
    return to_static(plain) if shape.static_mask else plain
