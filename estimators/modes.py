"""Training, evaluation and prediction, each over a `Loop` in the default graph."""

import itertools
import signal
from typing import Any, Callable, Dict, Iterator, List, Mapping, Optional, Sequence, Tuple

import numpy as np

from estimators.hooks import StepCounter
from estimators.loop import Loop
from estimators.model_dir import log
from estimators.padding import RunContent, without_padding
from estimators.position import Bookmark
from pipestages.base.signals import deferred_signals
from pipestages.driver import EndOfData
from pipestages.errors import UserError
from pipestages.tfcompat import nest, tf


def mean_loss(loop: Loop) -> tf.Tensor:
    """The mean over the run's micro-batches and replicas; the outfeed has one sum for each update."""
    return tf.reduce_mean(tf.cast(loop.outputs, tf.float32)) / loop.micro_batches_per_update


def train(loop: Loop, loss: tf.Tensor, counter: StepCounter, bookmark: Bookmark) -> List[int]:
    """Trains, and returns the signals that it has held back until after the last save."""
    numbers = [signal.SIGTERM] if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL else []
    with deferred_signals(numbers) as signals, loop.monitored:
        try:
            while not (loop.monitored.should_stop() or signals):
                loop.call(loss)
        except EndOfData as end:
            bookmark.data_ended = True
            counter.advance(loop.session, len(nest.flatten(end.outputs)[0]) * loop.steps_per_update)
            log.warning("The data ended, so training stopped early, at step %d. Use dataset.repeat().", counter.step)
    return signals


def metric_ops(eval_metrics_fn: Callable[..., Any], loop: Loop) -> Tuple[Dict[str, tf.Tensor], tf.Operation]:
    """Each metric's value, and the op that adds one run to them all."""
    outputs, examples = loop.outputs, 1
    if loop.content:
        outputs = without_padding(outputs, loop.content, loop.replicas)
        examples = loop.content.micro_batches * loop.content.batch_size
    metrics = eval_metrics_fn(**outputs) if isinstance(outputs, Mapping) else eval_metrics_fn(*outputs)
    if not isinstance(metrics, Mapping):
        raise TypeError(f"The `eval_metrics_fn` must return a dict, not {type(metrics).__name__}.")
    if "loss" not in metrics:
        raise KeyError(f"The dict that `eval_metrics_fn` returns must contain 'loss', but has only {sorted(metrics)}.")
    if isinstance(metrics["loss"], tuple):
        raise TypeError("The 'loss' of `eval_metrics_fn` must be a plain tensor, which the estimator averages.")
    pairs = dict(metrics, loss=tf.metrics.mean(tf.reduce_mean(tf.cast(metrics["loss"], tf.float32)), examples))
    for name, pair in pairs.items():
        if not (isinstance(pair, tuple) and len(pair) == 2):
            raise TypeError(f"The metric {name!r} must be a (value, update) pair, such as tf.metrics.mean returns.")
    # The outputs are in the group so that the pipeline runs, and is drained, even for metrics that ignore them.
    update = tf.group([update for _, update in pairs.values()], nest.flatten(outputs))
    return {name: value for name, (value, _) in pairs.items()}, update


def evaluate(loop: Loop, update: tf.Operation, counter: StepCounter, steps: Optional[int]) -> None:
    with loop.monitored:
        if loop.content:
            if not sum(content.micro_batches for _, content in _runs_to_the_end(loop, update)):
                raise UserError("There is nothing to evaluate: the dataset of `input_fn` is empty.")
            return
        try:
            while not loop.monitored.should_stop():
                loop.call(update)
        except EndOfData:
            raise UserError(
                f"The data ended within the run after step {counter.step - counter.first}, of the {steps} to evaluate. "
                "To evaluate all of it, give steps=None."
            ) from None


def _runs_to_the_end(loop: Loop, fetches: Any) -> Iterator[Tuple[Any, RunContent]]:
    has_next = True
    while has_next and not loop.monitored.should_stop():
        fetched, content = loop.call((fetches, loop.content))
        has_next = content.has_next
        yield fetched, content


def predictions(outputs: Any, keys: Optional[Sequence[str]]) -> Any:
    if not isinstance(outputs, Mapping):
        if len(outputs) != 1:
            raise ValueError(
                f"The last stage must return exactly one prediction tensor, or a dict of them, not {len(outputs)}."
            )
        outputs = outputs[0]
    if keys is None:
        return outputs
    keys = [keys] if isinstance(keys, str) else keys
    available = list(outputs) if isinstance(outputs, Mapping) else []
    if not keys or not set(keys) <= set(available):
        raise ValueError(f"predict_keys is {keys}, but the keys that the last stage returns are {available}.")
    return {key: outputs[key] for key in keys}


def predict(loop: Loop, outputs: Any, single: bool, limit: Optional[int]) -> Iterator[Any]:
    with loop.monitored:
        entries = _real_entries(loop, outputs)
        yield from itertools.islice((row for entry in entries for row in _rows(entry)) if single else entries, limit)


def _real_entries(loop: Loop, outputs: Any) -> Iterator[Any]:
    """One micro-batch's outputs at a time or, with replicas, one for each of them that had real data."""
    for run, content in _runs_to_the_end(loop, outputs):
        for left, entry in zip(range(content.micro_batches, 0, -loop.replicas), _rows(run)):
            yield entry if loop.replicas == 1 else _sliced(entry, slice(left))


def _rows(arrays: Any) -> Iterator[Any]:
    shapes = [np.shape(array) for array in nest.flatten(arrays)]
    if () in shapes or len({shape[0] for shape in shapes}) > 1:
        raise ValueError(
            f"Predictions of shapes {shapes} share no first axis to split into examples. "
            "Use yield_single_examples=False."
        )
    return (_sliced(arrays, row) for row in range(shapes[0][0]))


def _sliced(arrays: Any, index: Any) -> Any:
    return nest.map_structure(lambda array: array[index], arrays)
