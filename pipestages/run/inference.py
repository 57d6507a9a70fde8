"""`pipestages eval` and `predict`: every example exactly once, in order."""

import contextlib
import logging
import math
from dataclasses import dataclass
from typing import Dict, List, Mapping, Optional

import numpy as np

from pipestages.base.filesystem.files import written_locally
from pipestages.core.backends import ENGINE, choose_backend
from pipestages.errors import UserError
from pipestages.run.data import padded_micro_batches
from pipestages.run.job import Job
from pipestages.run.model import Arrays, Mode, Model
from pipestages.run.progress import Progress, Stopwatch, format_metrics
from pipestages.run.reports import earlier_report, write_results
from pipestages.run.resume import as_trained, checkpoint_to_use
from pipestages.run.runner import Runner, fresh_graph
from pipestages.run.saved_plan import load_plan
from pipestages.run.storage import folder
from pipestages.run.storage.checkpoints import Checkpoint
from pipestages.tfcompat import tf

# Enough micro-batches in a call to keep the stages busy, and few enough for the progress bar to move.
_MICRO_BATCHES_PER_CALL = 32
_PREDICTIONS = "predictions.*"  # Some models write them in evaluation too.

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inference:
    """A model's outputs, with one row for each of `count` examples, and the speed at which they came."""

    outputs: Arrays
    count: int
    speed: Mapping[str, float]


def evaluate(job: Job) -> None:
    """Scores the weights on the evaluation data."""
    checkpoint = checkpoint_to_use(job)
    job = as_trained(job, checkpoint)
    load_plan(job.model, job.output)
    with folder.claimed(job.output, folder.RESULTS, _PREDICTIONS):
        inference = infer(job.model, Mode.EVAL, checkpoint)
        metrics = score(job, inference)
        write_results(
            job, "eval", checkpoint, inference.speed, metrics=metrics, evaluated=True, examples=inference.count
        )
    _logger.info("Results: %s", job.output / folder.RESULTS)


def predict(job: Job) -> None:
    """Writes the model's predictions."""
    checkpoint = checkpoint_to_use(job)
    job = as_trained(job, checkpoint)
    load_plan(job.model, job.output)
    with folder.claimed(job.output, folder.RESULTS, _PREDICTIONS):
        inference = infer(job.model, Mode.PREDICT, checkpoint)
        target = folder.write_with(lambda local: job.model.write_predictions(inference.outputs, local), job.output)
        # Prediction has no metrics of its own, and must not cost the user those of the same weights.
        kept = earlier_report(job, checkpoint)
        details = {"metrics": kept.get("metrics", {}), "evaluated": kept.get("evaluated", False)}
        write_results(job, "predict", checkpoint, inference.speed, examples=inference.count, **details)
    _logger.info("Predictions: %s", target)


def score(job: Job, inference: Inference) -> Dict[str, float]:
    """The model's metrics over all the examples."""
    with written_locally(job.output) as local:
        metrics = {name: float(value) for name, value in job.model.metrics(inference.outputs, local).items()}
    _logger.info("Evaluation: %s", format_metrics(metrics))
    return metrics


def infer(model: Model, mode: Mode, checkpoint: Optional[Checkpoint]) -> Inference:
    """Pipelines the model's examples for `mode`. The last call is filled up with copies, whose rows are dropped."""
    with fresh_graph(model.config):
        examples = model.examples(mode)
        if examples is None or examples.count < 1:
            raise UserError(f"The config names no examples to {'evaluate' if mode is Mode.EVAL else 'predict'}.")
        stopwatch, runner = Stopwatch(), Runner(model, mode)
        if choose_backend() == ENGINE:  # An IPU restricts the count, and the config's is known to fit.
            _fit_count(runner, examples.count + 1)
            runner.options["expected_steps"] = math.ceil(examples.count / runner.global_batch_size)
        runner.build(padded_micro_batches(examples, model.config["micro_batch_size"]))
        with stopwatch.paused():
            session = runner.open(checkpoint)
        with session:
            outputs = _collect(session, runner, examples.count, stopwatch)
    return Inference(outputs, examples.count, stopwatch.summary())


def _fit_count(runner: Runner, examples: int) -> None:
    """Sets the micro-batches per call so that next to no padding is needed. Training's count may be thousands."""
    runner.options["gradient_accumulation_count"] = 1
    rounds = math.ceil(examples / runner.global_batch_size)
    runner.options["gradient_accumulation_count"] = math.ceil(rounds / math.ceil(rounds / _MICRO_BATCHES_PER_CALL))


def _collect(session: tf.Session, runner: Runner, count: int, stopwatch: Stopwatch) -> Arrays:
    parts: Dict[str, List[np.ndarray]] = {name: [] for name in runner.outputs}
    with contextlib.closing(Progress("example", 0, count, runner.config["progress_bar"])) as progress:
        # Reading one row past the end finds out a dataset that is longer than the model says.
        for done in range(0, count + 1, runner.global_batch_size):
            real = min(runner.global_batch_size, count - done)
            for name, outfed in runner.call(session).items():
                parts[name].append(_rows(runner, name, outfed)[:real])
            stopwatch.lap(real)
            progress.update(done + real, {}, stopwatch)
    return {name: np.concatenate(arrays) for name, arrays in parts.items()}


def _rows(runner: Runner, name: str, outfed: np.ndarray) -> np.ndarray:
    """Replicas take micro-batches in turn, so [count, replicas, micro-batch, ...] flattens into the data's order."""
    leading = 2 if runner.options["replicas"] > 1 else 1
    shape, size = outfed.shape[leading:], runner.config["micro_batch_size"]
    if shape[:1] != (size,):
        raise UserError(
            f"The output {name} has the shape {list(shape)} for a micro-batch of {size}. "
            "Outside training, an output has one row for each example."
        )
    return outfed.reshape((runner.global_batch_size, *shape[1:]))
