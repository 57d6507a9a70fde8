"""The estimator's own hooks. TensorFlow's expect a global step that rises by one, during the run."""

import math
import time
from typing import Mapping, Optional, Sequence

from estimators.loop import Loop
from estimators.model_dir import ModelDir, log
from estimators.position import Bookmark, Position
from estimators.run_config import RunConfig
from pipestages.optim import NON_FINITE, loss_scale_state
from pipestages.run.storage.saving import non_finite_variables
from pipestages.tfcompat import tf


class StepCounter(tf.train.SessionRunHook):
    """Moves the global step after each run, and stops at the last. It goes first, so other hooks see the new step."""

    def __init__(self, steps_per_run: int, steps: Optional[int] = None, max_steps: Optional[int] = None) -> None:
        self._steps_per_run, self._steps, self._last = steps_per_run, steps, max_steps
        self._amount = tf.placeholder(tf.int64, [])
        self._advanced = tf.assign_add(tf.train.get_global_step(), self._amount)
        self.first = self.step = 0

    @property
    def is_done(self) -> bool:
        return self._last is not None and self.step >= self._last

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        self.first = self.step = int(session.run(self._advanced, {self._amount: 0}))
        if self._steps is not None:
            self._last = self.first + self._steps

    def after_run(self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues) -> None:
        self.advance(run_context.session, self._steps_per_run)
        if self.is_done:
            run_context.request_stop()

    def advance(self, session: tf.Session, steps: int) -> None:
        self.step += steps
        if session.run(self._advanced, {self._amount: steps}) != self.step:
            raise ValueError(
                "Illegal increment of the `global_step` variable in the `model_fn`. The estimator counts the steps, "
                "so do not pass global_step to apply_gradients."
            )


class Reporter(tf.train.SessionRunHook):
    """Watches the training loss, and writes it, the speed and the graph's summaries to the log and to TensorBoard."""

    def __init__(
        self, loss: tf.Tensor, counter: StepCounter, config: RunConfig, summary_op: Optional[tf.Tensor]
    ) -> None:
        self._counter, self._config = counter, config
        summaries = tf.summary.merge_all() if summary_op is None else summary_op
        self._fetches = {"loss": loss, **({} if summaries is None else {"summaries": summaries})}
        self._skips_bad_steps = "skipped_steps" in loss_scale_state()

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        self._writer = tf.summary.FileWriterCache.get(self._config.model_dir)
        if self._config.save_summary_steps:
            self._writer.add_graph(session.graph)
        self._logged: Optional[int] = None
        self._written: Optional[int] = None

    def before_run(self, run_context: tf.train.SessionRunContext) -> tf.train.SessionRunArgs:
        self._began = (time.monotonic(), self._counter.step)
        return tf.train.SessionRunArgs(self._fetches)

    def after_run(self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues) -> None:
        step, loss = self._counter.step, float(run_values.results["loss"])
        if not (math.isfinite(loss) or self._skips_bad_steps):
            log.error("%s by step %d. The newest checkpoint is from before it.", NON_FINITE, step)
            raise tf.train.NanLossDuringTrainingError
        speed = (step - self._began[1]) / max(time.monotonic() - self._began[0], 1e-9)
        if _is_due(step, self._logged, self._config.log_step_count_steps):
            self._logged = step
            log.info("step %d: loss %.6g, %.4g steps/s", step, loss, speed)
        if _is_due(step, self._written, self._config.save_summary_steps):
            self._written = step
            self._writer.add_summary(scalars({"loss": loss, "global_step/sec": speed}), step)
            if "summaries" in run_values.results:
                self._writer.add_summary(run_values.results["summaries"], step)

    def end(self, session: tf.Session) -> None:
        self._writer.flush()


class Checkpointer(tf.train.SessionRunHook):
    """Saves at the start, as often as the config asks, and at the end; never a weight that is not finite."""

    def __init__(
        self,
        loop: Loop,
        counter: StepCounter,
        bookmark: Bookmark,
        config: RunConfig,
        listeners: Sequence[tf.train.CheckpointSaverListener],
    ) -> None:
        self._loop, self._counter, self._bookmark, self._listeners = loop, counter, bookmark, listeners
        self._model_dir = ModelDir(config.model_dir)
        self._timer = tf.train.SecondOrStepTimer(
            config.save_checkpoints_secs or None, config.save_checkpoints_steps or None
        )
        self._weights = {weight.name: weight for weight in tf.trainable_variables()}

    def begin(self) -> None:
        for listener in self._listeners:
            listener.begin()

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        self._saver = tf.get_collection(tf.GraphKeys.SAVERS)[0]
        self._save(session, write=self._model_dir.newest() is None)

    def after_run(self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues) -> None:
        if self._timer.should_trigger_for_step(self._counter.step) and self._save(run_context.session):
            run_context.request_stop()

    def end(self, session: tf.Session) -> None:
        if self._counter.step != self._timer.last_triggered_step():
            self._save(session)
        elif self._bookmark.data_ended:
            self._model_dir.save_position(self._counter.step, self._position(session))
        for listener in self._listeners:
            listener.end(session, self._counter.step)

    def _save(self, session: tf.Session, write: bool = True) -> bool:
        """Saves, and returns whether a listener asked to stop."""
        step = self._counter.step
        self._timer.update_last_triggered_step(step)
        spoilt = non_finite_variables(session, self._weights)
        if spoilt:
            raise FloatingPointError(f"{NON_FINITE}, and has spoilt {spoilt[0]}. Step {step} was not saved.")
        for listener in self._listeners:
            listener.before_save(session, step)
        if write:
            path = self._model_dir.save(session, self._saver, step, self._position(session))
            log.info("Saved %s", path)
        stops = [listener.after_save(session, step) for listener in self._listeners]
        return any(stops)

    def _position(self, session: tf.Session) -> Position:
        trained = self._loop.micro_batches(self._counter.step - self._counter.first)
        return self._bookmark.position(session, trained, self._counter.is_done)


def scalars(values: Mapping[str, float]) -> tf.Summary:
    return tf.Summary(value=[tf.Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()])


def _is_due(step: int, last: Optional[int], interval: Optional[int]) -> bool:
    return bool(interval) and (last is None or step >= last + (interval or 0))
