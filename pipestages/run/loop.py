"""The training loop of the command line: logging, checkpoints and signals around the calls of a pipeline."""

import contextlib
import logging
import math
from typing import Any, Dict, Iterator, List, Mapping, Optional

import numpy as np

from pipestages import optim
from pipestages.base.failures import RunFailed, Stopped
from pipestages.base.signals import deferred_signals
from pipestages.base.text import shorten
from pipestages.errors import UserError
from pipestages.run.job import Job
from pipestages.run.model import Mode
from pipestages.run.progress import Progress, Stopwatch
from pipestages.run.reports import describe
from pipestages.run.resume import keep_kernels, kernel_record
from pipestages.run.runner import Runner
from pipestages.run.storage.checkpoints import Checkpoint, Checkpoints
from pipestages.run.storage.folder import strict_json
from pipestages.run.storage.history import History, Scalars, steps_per_scalars
from pipestages.run.storage.saving import CheckpointWriter, non_finite_variables
from pipestages.run.weights import variables_by_name
from pipestages.tfcompat import tf

_logger = logging.getLogger(__name__)


class TrainingLoop:
    """Trains in the default graph, from a checkpoint or from the beginning, up to step `stop`.

    The step alone fixes the position in the data, the learning rate and every random draw. So the variables and the
    step are the whole state of a run, and resume is exact.

    Attributes:
        saved: the newest checkpoint.
        samples_per_call: the examples that one call into TensorFlow trains on.
    """

    def __init__(self, job: Job, resumed: Optional[Checkpoint], stop: int, total: int) -> None:
        """`total` is the step at which the whole run ends."""
        self.saved = resumed
        self._model, self._config, self._folder = job.model, job.model.config, job.output
        self._step = self._start = resumed.step if resumed else 0
        self._stop = stop
        # The pipeline's repeat count is fixed, so it has to divide both the first step and the last.
        self._steps_per_call = math.gcd(self._config["device_iterations"], math.gcd(self._start, stop))
        self._metrics: Dict[str, float] = {}
        self._stopwatch = Stopwatch()
        self._runner = Runner(self._model, Mode.TRAIN, total - self._start)
        keep_kernels(self._runner, resumed)
        self.samples_per_call = self._steps_per_call * self._runner.global_batch_size
        data = self._model.train_data(self._start * self._runner.micro_batches_per_step)
        self._runner.build(data, self._steps_per_call)
        _logger.info("%s", describe(self._runner))
        if "loss" not in self._runner.outputs:
            raise UserError(f"Training outputs {', '.join(self._runner.outputs)}; one of them must be called loss.")
        self._skipped_steps = optim.loss_scale_state().get("skipped_steps")
        self._writer = CheckpointWriter(variables_by_name())

    def run(self) -> None:
        """Trains and saves. Raises Stopped, after saving, if a signal came."""
        with self._session() as session, deferred_signals() as signals:
            try:
                self._train(session, signals)
            except UserError:
                # Bad data stops a step before it changes anything, so the steps before it can be kept.
                if self._steps_per_call == 1:
                    self._save(session)
                raise
            self._save(session)
        if signals:
            raise Stopped(signals[0])

    def calls(self) -> Iterator[Mapping[str, float]]:
        """Trains without writing anything, and yields the metrics of each call into TensorFlow."""
        with self._session() as session:
            while self._step < self._stop:
                self._advance(session)
                yield self._metrics

    @contextlib.contextmanager
    def _session(self) -> Iterator[tf.Session]:
        with self._failures_explained():
            with self._stopwatch.paused():
                session = self._runner.open(self.saved)
            with session:
                yield session

    def _train(self, session: tf.Session, signals: List[int]) -> None:
        per_checkpoint = self._model.steps_per_checkpoint()
        per_log, per_scalars = self._config["steps_per_logs"], steps_per_scalars(self._config)
        with contextlib.ExitStack() as stack:
            history = stack.enter_context(contextlib.closing(History(self._folder, self._start)))
            if per_scalars:
                scalars = stack.enter_context(contextlib.closing(Scalars(self._folder, self._start)))
            progress = Progress("step", self._start, self._stop, self._config["progress_bar"])
            stack.enter_context(contextlib.closing(progress))
            while self._step < self._stop and not signals:
                self._advance(session)
                progress.update(self._step, self._metrics, self._stopwatch)
                if self._is_due(per_log):
                    history.add(self._step, self._metrics)
                if per_scalars and self._is_due(per_scalars):
                    scalars.add(self._step, self._metrics)
                if self._is_due(per_checkpoint):
                    with self._stopwatch.paused():
                        history.flush()
                        self._save(session)

    def _advance(self, session: tf.Session) -> None:
        rate = float(self._model.learning_rate(self._step - self._step % self._config["device_iterations"]))
        outputs = self._runner.call(session, rate)
        summed = self._runner.micro_batches_per_replica if self._runner.options.get("accumulate_outfeed") else 1
        self._metrics = {name: float(np.mean(rows, dtype=np.float64)) / summed for name, rows in outputs.items()}
        self._metrics["learning_rate"] = rate
        if self._skipped_steps is None and not math.isfinite(self._metrics["loss"]):
            raise self._diverged(f"the loss is {self._metrics['loss']}", self._step + self._steps_per_call)
        self._step += self._steps_per_call
        self._stopwatch.lap(self.samples_per_call)

    def _is_due(self, interval: int) -> bool:
        """Whether the last call reached a multiple of `interval`, or the end."""
        return self._step == self._stop or (interval > 0 and self._step % interval < self._steps_per_call)

    def _save(self, session: tf.Session) -> None:
        if self._step == (self.saved.step if self.saved else 0):
            return
        broken = non_finite_variables(session, variables_by_name())
        if broken:
            raise self._diverged(f"there are values that are not finite in {shorten(broken, 4)}", self._step)
        training: Mapping[str, Any] = {
            **self._stopwatch.summary(),
            "skipped_steps": 0 if self._skipped_steps is None else int(session.run(self._skipped_steps)),
            "metrics": self._metrics,
            **kernel_record(self._runner),
        }
        self.saved = Checkpoints(self._folder).save(
            self._step, self._config, strict_json(training), lambda prefix: self._writer.write(session, prefix)
        )

    @contextlib.contextmanager
    def _failures_explained(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.InvalidArgumentError as error:
            if optim.NON_FINITE not in error.message:
                raise
            raise self._diverged("the loss or a gradient is not finite", self._step + self._steps_per_call) from None
        except OSError as error:
            raise RunFailed(
                f"Cannot write to {self._folder} at step {self._step}: {error.strerror or error}. "
                f"{self._what_is_kept()} Once that is mended, the same command goes on from there."
            ) from None

    def _diverged(self, symptom: str, step: int) -> RunFailed:
        return RunFailed(
            f"Training diverged by step {step}: {symptom}. {self._what_is_kept()} "
            "Try a lower learning rate, or a lower or dynamic loss scale."
        )

    def _what_is_kept(self) -> str:
        return f"The last good checkpoint is {self.saved.folder}." if self.saved else "No checkpoint was saved."
