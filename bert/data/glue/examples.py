"""GLUE rows as examples, and logits as metrics and predictions."""

from typing import Dict

import numpy as np

from bert.data.glue.file import GlueRows
from bert.data.glue.tasks import TOP_SCORE
from bert.data.pretraining.masking import trimmed_lengths
from bert.data.shape import SPECIAL_SLOTS, Shape
from bert.data.source import PairSource, Source
from bert.data.tokenizer import Tokenizer
from pipestages.base.filesystem.files import atomic_write
from pipestages.base.filesystem.paths import AnyPath, PathLike, as_path
from pipestages.base.notices import report_once
from pipestages.base.optional import require
from pipestages.errors import UserError


def glue_examples(rows: GlueRows, tokenizer: Tokenizer, shape: Shape) -> Source:
    """A source with an example for each row. Of a pair that is too long, the longer text is cut first.

    Args:
        rows: one split of a task, from `read_glue`.
        tokenizer: turns text into ids.
        shape: the sizes that the examples must fit.
    """
    columns = [tokenizer.encode(texts) for texts in rows.texts]
    whole = np.array([[len(ids) for ids in column] for column in columns]).T
    if len(columns) == 1:
        lengths = np.minimum(whole, shape.seq_length - 2)
    else:
        room = shape.seq_length - SPECIAL_SLOTS
        lengths = np.array([trimmed_lengths(first, second, room) for first, second in whole.tolist()])
    cut = (lengths < whole).any(1).sum()
    if cut:
        report_once(f"{rows.path}: {cut:,} of {len(rows):,} examples are cut to the seq_length of {shape.seq_length}.")
    starts = (whole - lengths) * tokenizer.truncates_left
    numbers = np.arange(len(rows))
    spans = [np.stack([n * len(rows) + numbers, starts[:, n], lengths[:, n]], 1) for n in range(len(columns))]
    blank = np.zeros(len(rows), np.float32 if rows.task.is_regression else np.int32)
    labels = {"label_ids": blank if rows.labels is None else rows.labels}
    texts = [ids for column in columns for ids in column]
    return PairSource(texts, spans[0], spans[1] if len(spans) > 1 else None, labels, tokenizer, shape)


def glue_metrics(rows: GlueRows, logits: np.ndarray) -> Dict[str, float]:
    """The task's official metrics over all the rows, as fractions; empty for the test split.

    Args:
        rows: one split of a task, from `read_glue`.
        logits: the model's logits, with a row for each of the rows.
    """
    if rows.labels is None:
        return {}
    predictions = _predictions(rows, logits)
    if rows.task.is_regression:
        if np.ptp(predictions) == 0 or np.ptp(rows.labels) == 0:
            report_once(f"The predictions or the scores of {rows.path} are all the same, so they have no correlation.")
            return {}
        stats = require("scipy.stats")
        truth = rows.labels.astype(np.float64)
        return {name: float(getattr(stats, f"{name}r")(truth, predictions)[0]) for name in rows.task.metrics}
    library = require("sklearn.metrics", "scikit-learn")
    functions = {
        "accuracy": library.accuracy_score,
        "f1": lambda truth, predicted: library.f1_score(truth, predicted, zero_division=0),
        "matthews_correlation": library.matthews_corrcoef,
    }
    with np.errstate(invalid="ignore"):  # Matthews correlation is 0 by convention when one class is predicted.
        return {name: float(functions[name](rows.labels, predictions)) for name in rows.task.metrics}


def write_glue_predictions(rows: GlueRows, logits: np.ndarray, path: PathLike) -> AnyPath:
    """Write a TSV of `index` and `prediction`, as GLUE's server takes it: label words, or scores from 0 to 5.

    Args:
        rows: one split of a task, from `read_glue`.
        logits: the model's logits, with a row for each of the rows.
        path: the file to write, which is also returned.
    """
    path, predictions = as_path(path), _predictions(rows, logits)
    if rows.task.is_regression:
        # Adding 0.0 turns -0.0 into 0.0.
        words = [f"{score + 0.0:.3f}" for score in np.clip(predictions, 0, TOP_SCORE)]
    else:
        words = [rows.task.labels[number] for number in predictions]
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write("index\tprediction\n")
        file.writelines(f"{index}\t{word}\n" for index, word in zip(rows.indices, words))
    return path


def _predictions(rows: GlueRows, logits: np.ndarray) -> np.ndarray:
    logits, expected = np.asarray(logits, np.float64), (len(rows), rows.task.num_labels)
    logits = logits[:, None] if logits.ndim == 1 else logits
    if logits.shape != expected:
        raise ValueError(f"The logits have shape {logits.shape}, not {expected}.")
    if not np.isfinite(logits).all():
        number = np.nonzero(~np.isfinite(logits))[0][0] + 1
        raise UserError(f"The logits for example {number} of {rows.path} are not finite. Check weights and precision.")
    return logits[:, 0] if rows.task.is_regression else logits.argmax(1)
