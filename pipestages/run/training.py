"""`pipestages train`: resume or begin, train, evaluate, report."""

import contextlib
import logging
from typing import Dict, Optional

from pipestages.base.failures import Stopped
from pipestages.run.inference import infer, score
from pipestages.run.job import Job
from pipestages.run.loop import TrainingLoop
from pipestages.run.model import Mode
from pipestages.run.reports import earlier_evaluation, write_results
from pipestages.run.resume import checkpoint_to_resume
from pipestages.run.runner import fresh_graph
from pipestages.run.saved_plan import ensure_plan
from pipestages.run.storage import folder
from pipestages.run.storage.checkpoints import Checkpoint, Checkpoints
from pipestages.run.storage.history import HISTORY, LOSS_CURVE, Scalars, draw_loss_curve, steps_per_scalars

_logger = logging.getLogger(__name__)


def train(job: Job, stop_after: Optional[int] = None) -> None:
    """Trains a model as `pipestages train` does: resumes or begins, saves checkpoints, and evaluates at the end.

    Args:
        job: the model and its output folder, where results.json is written.
        stop_after: save and return after this many more steps. None trains to the end of the run.
    """
    total = job.model.train_steps()
    validate = job.model.config["validation"] and _has_evaluation_data(job)
    with folder.claimed(job.output, folder.RESULTS, HISTORY, LOSS_CURVE, "checkpoint", "ckpt-*"):
        checkpoint = _prepare_folder(job)
        start = checkpoint.step if checkpoint else 0
        if checkpoint is None or start < total:
            if checkpoint is not None:
                _logger.info("Resuming from %s, at step %d of %d.", checkpoint.folder, start, total)
            ensure_plan(job.model, job.output, save=True)
            checkpoint = _train(job, checkpoint, min(total, start + (stop_after or total)), total)
        else:
            _logger.info("%s is already at step %d of %d, so there is nothing to train.", job.output, start, total)
        # Written before evaluation too, which may be long or fail.
        _report(job, checkpoint, total, earlier_evaluation(job, checkpoint))
        draw_loss_curve(job.output)
        if validate and checkpoint.step >= total:
            _report(job, checkpoint, total, _evaluate(job, checkpoint))
        _logger.info("Results: %s", job.output / folder.RESULTS)


def _has_evaluation_data(job: Job) -> bool:
    """Whether there are examples to evaluate. Asked first, so that a missing file is not found hours later."""
    with fresh_graph(job.model.config):
        return job.model.examples(Mode.EVAL) is not None


def _prepare_folder(job: Job) -> Optional[Checkpoint]:
    checkpoints = Checkpoints(job.output)
    checkpoints.refuse_foreign()
    checkpoint = checkpoint_to_resume(job)
    checkpoints.go_back_to(checkpoint.step if checkpoint else 0)
    return checkpoint


def _train(job: Job, resumed: Optional[Checkpoint], stop: int, total: int) -> Checkpoint:
    with fresh_graph(job.model.config):
        loop = TrainingLoop(job, resumed, stop, total)
        try:
            loop.run()
        except Stopped:
            if loop.saved is not None:
                _report(job, loop.saved, total, {})
            raise
    assert loop.saved is not None
    return loop.saved


def _evaluate(job: Job, checkpoint: Checkpoint) -> Dict[str, float]:
    metrics = score(job, infer(job.model, Mode.EVAL, checkpoint))
    if steps_per_scalars(job.model.config):
        with contextlib.closing(Scalars(job.output, checkpoint.step)) as scalars:
            scalars.add(checkpoint.step, metrics, prefix="eval/")
    return metrics


def _report(job: Job, checkpoint: Checkpoint, total: int, evaluation: Dict[str, float]) -> None:
    finished, skipped = checkpoint.step >= total, checkpoint.training["skipped_steps"]
    metrics = evaluation or checkpoint.training["metrics"]
    metrics = {"loss": checkpoint.training["metrics"]["loss"], **metrics}
    write_results(
        job, "train", checkpoint, checkpoint.training, metrics=metrics, evaluated=bool(evaluation), finished=finished
    )
    if skipped and not evaluation:
        _logger.warning("Dynamic loss scaling skipped %d of %d steps.", skipped, checkpoint.step)
    if not finished:
        _logger.info("Saved step %d of %d in %s. Train again to go on.", checkpoint.step, total, checkpoint.folder)
