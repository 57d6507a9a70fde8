"""The estimator. It runs its own loops on every TensorFlow, so that `tf.estimator`'s presence changes no result."""

import contextlib
import inspect
import os
import re
import uuid
from typing import Any, Callable, ContextManager, Dict, Iterator, List, Mapping, Optional, Sequence, Tuple

import numpy as np

from estimators import export, modes
from estimators.hooks import Checkpointer, Reporter, StepCounter, scalars
from estimators.loop import Loop
from estimators.model_dir import ModelDir, log, named_checkpoint, read_position
from estimators.position import Bookmark
from estimators.run_config import RunConfig, checked_folder
from estimators.spec import IPUPipelineEstimatorSpec, checked_hooks
from estimators.stock import BaseEstimator, ModeKeys
from estimators.variables import given_scaffold, require_saved, restore, with_saver
from pipestages.base.filesystem.paths import AnyPath, as_path
from pipestages.base.values import whole_number
from pipestages.errors import UserError
from pipestages.run.storage.reading import checkpoint_reader, has_index
from pipestages.tfcompat import tf

Hooks = Optional[Sequence[tf.train.SessionRunHook]]


class IPUPipelineEstimator(BaseEstimator):
    """Trains, evaluates and exports a pipelined model. Where `tf.estimator` exists, this is one of its estimators.

    A step is one micro-batch on each replica, unless the spec says otherwise.

    Args:
        model_fn: may take `mode`, `params` and `config`, and returns an `IPUPipelineEstimatorSpec`. The data goes
            to its first stage.
        model_dir: the folder for checkpoints and summaries, local or an address such as `gs://bucket/run`. Training
            resumes from the newest checkpoint there. None takes the config's, or else a temporary one.
        config: an `estimators.RunConfig`. It is required.
        params: a dict for the `params` argument of `model_fn` and of each `input_fn`. None is an empty one.
        warm_start_from: where the weights come from while `model_dir` has no checkpoint: a checkpoint, its folder, a
            `WarmStartSettings`, or a dict of the keywords of `tf.train.warm_start`. None leaves them to the
            initializers.

    Attributes:
        backend: as for `pipeline()`.

    Example:
        >>> import estimators
        >>> import tensorflow.compat.v1 as tf
        >>> def scale(x):
        ...     return x * tf.get_variable("a", initializer=1.0)
        >>> def shift(x):
        ...     return x + tf.get_variable("b", initializer=0.0)
        >>> model_fn = estimators.make_model_fn(
        ...     [scale, shift],
        ...     loss=lambda y, labels: tf.reduce_mean(tf.square(y - labels)),
        ...     optimizer=tf.train.GradientDescentOptimizer,
        ...     learning_rate=0.1,
        ...     gradient_accumulation_count=4,
        ... )
        >>> def input_fn():
        ...     return tf.data.Dataset.from_tensors(([1.0], [3.0])).repeat()
        >>> config = estimators.RunConfig(estimators.IPURunConfig(iterations_per_loop=40, num_shards=2))
        >>> estimator = estimators.IPUPipelineEstimator(model_fn, "model", config)
        >>> estimator = estimator.train(input_fn, steps=80)
        >>> round(float(estimator.get_variable_value("a")), 2)
        2.0
    """

    backend: Optional[str] = None

    def __init__(
        self,
        model_fn: Callable[..., IPUPipelineEstimatorSpec],
        model_dir: Any = None,
        config: Optional[RunConfig] = None,
        params: Optional[Dict[str, Any]] = None,
        warm_start_from: Any = None,
    ) -> None:
        if not isinstance(config, RunConfig):
            raise ValueError(f"`config` must be provided with type `estimators.RunConfig`, not {type(config)}.")
        if params is not None and (not isinstance(params, dict) or "input_fn" in params):
            raise ValueError(f"`params` must be a dict without the reserved key 'input_fn', not {params!r}.")
        if {"features", "labels"} & set(inspect.signature(model_fn).parameters):
            raise ValueError(
                "The `model_fn` must not have `features` or `labels` arguments: the first stage gets them."
            )
        self._pipeline_model_fn = model_fn
        self._warm_start = warm_start_from
        # tf.estimator's `params` is a deep copy, and its `config` has a session_config of its own making.
        self._given_params, self._given_config = dict(params or {}), config

        def serving_model_fn(features: Any, mode: str, params: Any) -> Any:
            """What the export methods that are inherited from `tf.estimator` call."""
            return tf.estimator.EstimatorSpec(mode, export.plain_predictions(self._spec(mode), features))

        super().__init__(serving_model_fn, model_dir and checked_folder(model_dir), config, params)

    def train(
        self,
        input_fn: Callable[..., Any],
        hooks: Hooks = None,
        steps: Optional[int] = None,
        max_steps: Optional[int] = None,
        saving_listeners: Optional[Sequence[tf.train.CheckpointSaverListener]] = None,
    ) -> "IPUPipelineEstimator":
        """Train the model from its newest checkpoint, and return the estimator. It carries on in the dataset too.

        Args:
            input_fn: returns a `tf.data.Dataset` of micro-batches. It may take `mode`, `params` and `config`. If it
                takes `first_micro_batch`, it starts there itself; otherwise the micro-batches before it are skipped.
            hooks: `SessionRunHook`s, which fire once in each `Session.run`.
            steps: how many more steps to train, a multiple of `iterations_per_loop`. Give this or `max_steps`.
            max_steps: train until the global step is this or more.
            saving_listeners: `CheckpointSaverListener`s, which are called around each checkpoint.
        """
        if (steps is None) == (max_steps is None):
            raise ValueError("Training needs either `steps` or `max_steps`, and not both.")
        if steps is not None:
            steps = self._checked_steps(steps)
        else:
            max_steps = whole_number("max_steps", max_steps, 1)
        saves = self.config.save_checkpoints_steps or self.config.save_checkpoints_secs
        if saving_listeners and not saves:
            raise ValueError("saving_listeners need checkpoints: set save_checkpoints_steps or save_checkpoints_secs.")
        model_dir = ModelDir(self.model_dir)
        with model_dir.locked(), self._graph():
            checkpoint = model_dir.newest()
            if checkpoint and max_steps and max_steps <= self.get_variable_value("global_step"):
                log.info("There is nothing to train: the checkpoint has reached max_steps.")
                return self
            bookmark = self._bookmark(checkpoint)
            spec, loop = self._loop(self._training_data(input_fn, bookmark), ModeKeys.TRAIN)
            loss, counter = modes.mean_loss(loop), StepCounter(loop.steps, steps, max_steps)
            tf.add_to_collection(tf.GraphKeys.LOSSES, loss)  # where hooks look for it
            scaffold = given_scaffold(spec.scaffold)
            reporter = Reporter(loss, counter, self.config, scaffold.summary_op)
            every = [counter, reporter, *checked_hooks(hooks), *spec.training_hooks]
            every += [Checkpointer(loop, counter, bookmark, self.config, saving_listeners or ())] if saves else []
            loop.open(scaffold, checkpoint, self._warm_start, every)
            signals = modes.train(loop, loss, counter, bookmark)
        if signals:
            os.kill(os.getpid(), signals[0])
        return self

    def evaluate(
        self,
        input_fn: Callable[..., Any],
        steps: Optional[int] = None,
        hooks: Hooks = None,
        checkpoint_path: Optional[str] = None,
        name: Optional[str] = None,
    ) -> Dict[str, Any]:
        """Evaluate the model, and return a dict of its metrics and the checkpoint's `global_step`.

        Args:
            input_fn: as for `train`. Its dataset is read from the top.
            steps: how many steps to evaluate, a multiple of `iterations_per_loop`. None goes on until the data ends,
                and counts each example once, those of a short last batch too.
            hooks: `SessionRunHook`s, which fire once in each `Session.run`.
            checkpoint_path: a checkpoint, or a folder of them. None takes the newest in `model_dir`.
            name: tells several evaluations apart. The metrics are written to `eval_dir(name)`.
        """
        steps = None if steps is None else self._checked_steps(steps)
        with self._graph():
            spec, loop = self._loop(self._dataset(input_fn, ModeKeys.EVAL), ModeKeys.EVAL, steps)
            values, update = modes.metric_ops(spec.eval_metrics_fn, loop)
            counter, final = StepCounter(loop.steps, None if loop.content else steps), tf.train.FinalOpsHook(values)
            every = [counter, *checked_hooks(hooks), *spec.evaluation_hooks, final]
            self._open_trained(loop, spec, checkpoint_path, every)
            modes.evaluate(loop, update, counter, steps)
            metrics = final.final_ops_values
            numbers = {key: float(value) for key, value in metrics.items() if isinstance(value, np.number)}
            # A file's name has only the second in it, so a quick next evaluation would write over this one.
            with tf.summary.FileWriter(self.eval_dir(name), filename_suffix="." + uuid.uuid4().hex) as writer:
                writer.add_summary(scalars(numbers), counter.first)
        return dict(metrics, global_step=counter.first)

    def predict(
        self,
        input_fn: Callable[..., Any],
        predict_keys: Optional[Sequence[str]] = None,
        hooks: Hooks = None,
        checkpoint_path: Optional[str] = None,
        yield_single_examples: bool = True,
        num_predictions: Optional[int] = None,
    ) -> Iterator[Any]:
        """Yield the model's predictions, in the data's order.

        Args:
            input_fn: as for `evaluate`.
            predict_keys: which entries to keep, if the last stage returns a dict. None keeps all.
            hooks: `SessionRunHook`s, which fire once in each `Session.run`.
            checkpoint_path: a checkpoint, or a folder of them. None takes the newest in `model_dir`.
            yield_single_examples: whether each prediction is for one example, or else for one micro-batch. With
                replicas each is a level higher: for one micro-batch, or for one on every replica.
            num_predictions: stop after so many. None goes on until the data ends.
        """
        if num_predictions is not None:
            num_predictions = whole_number("num_predictions", num_predictions, 0)
        with self._graph():
            spec, loop = self._loop(self._dataset(input_fn, ModeKeys.PREDICT), ModeKeys.PREDICT)
            outputs = modes.predictions(loop.outputs, predict_keys)
            self._open_trained(loop, spec, checkpoint_path, [*checked_hooks(hooks), *spec.prediction_hooks])
        yield from modes.predict(loop, outputs, yield_single_examples, num_predictions)

    def export_saved_model(
        self,
        export_dir_base: Any,
        serving_input_receiver_fn: Callable[[], Any],
        assets_extra: Optional[Mapping[str, str]] = None,
        as_text: bool = False,
        checkpoint_path: Optional[str] = None,
    ) -> bytes:
        """Export the prediction stages as an unpipelined SavedModel, and return its folder.

        Args:
            export_dir_base: the folder in which each export gets a folder, named by the time.
            serving_input_receiver_fn: returns a placeholder, a dict of them, or a `ServingInputReceiver`.
            assets_extra: files to copy into `assets.extra`, as a dict from the new name to the present path.
            as_text: whether to write the graph as text.
            checkpoint_path: a checkpoint, or a folder of them. None takes the newest in `model_dir`.
        """
        base, checkpoint = as_path(export_dir_base), self._checkpoint(checkpoint_path)
        if not checkpoint:
            raise ValueError(f"There is no trained model to export in {self.model_dir}.")
        with self._graph(), tf.Session() as session:
            receiver, spec = serving_input_receiver_fn(), self._spec(ModeKeys.PREDICT)
            outputs = export.plain_predictions(spec, getattr(receiver, "features", receiver))
            scaffold = with_saver(given_scaffold(spec.scaffold), self.config)
            require_saved(scaffold.saver, tf.trainable_variables())
            restore(session, scaffold.saver, checkpoint)
            if scaffold.local_init_op is not None:  # a SavedModel runs these as it is loaded
                tf.add_to_collection(tf.GraphKeys.TABLE_INITIALIZERS, scaffold.local_init_op)
            inputs = getattr(receiver, "receiver_tensors", receiver)
            return export.write_version(session, base, inputs, outputs, assets_extra or {}, as_text)

    def latest_checkpoint(self) -> Optional[str]:
        """The prefix of the newest checkpoint in `model_dir`, or None."""
        prefix = ModelDir(self.model_dir).newest()
        return None if prefix is None else str(prefix)

    def get_variable_names(self) -> List[str]:
        """The names of the variables in the newest checkpoint."""
        with self._reader() as reader:
            return sorted(reader.get_variable_to_shape_map())

    def get_variable_value(self, name: str) -> Any:
        """A variable's value in the newest checkpoint.

        Args:
            name: one of `get_variable_names()`.
        """
        with self._reader() as reader:
            return reader.get_tensor(re.sub(":0$", "", name))

    def _reader(self) -> ContextManager[Any]:
        checkpoint = self.latest_checkpoint()
        if checkpoint is None:
            raise UserError(f"There is no checkpoint in {self.model_dir}. Train first.")
        return checkpoint_reader(checkpoint)

    def _assert_members_are_not_overridden(self) -> None:
        """Switches off the check by which `tf.estimator` forbids overriding `train`, `evaluate` and `predict`."""

    @contextlib.contextmanager
    def _graph(self) -> Iterator[None]:
        with tf.Graph().as_default():
            tf.set_random_seed(self.config.tf_random_seed)
            tf.get_variable_scope().set_use_resource(True)
            tf.train.create_global_step()
            yield

    def _loop(self, dataset: Any, mode: str, limit: Optional[int] = None) -> Tuple[IPUPipelineEstimatorSpec, Loop]:
        spec = self._spec(mode)
        return spec, Loop(spec, dataset, self._given_config, self.backend, limit)

    def _bookmark(self, checkpoint: Optional[AnyPath]) -> Bookmark:
        return Bookmark(read_position(checkpoint))

    def _training_data(self, input_fn: Callable[..., Any], bookmark: Bookmark) -> tf.data.Dataset:
        dataset = self._dataset(input_fn, ModeKeys.TRAIN, bookmark.first)
        if "first_micro_batch" in inspect.signature(input_fn).parameters:
            return dataset
        if bookmark.first:
            log.info("Skipping %d micro-batches. An input_fn that takes first_micro_batch spares this.", bookmark.first)
        return bookmark.skipped(dataset)

    def _params_for(self, mode: str) -> Dict[str, Any]:
        return dict(self._given_params)

    def _call(self, function: Callable[..., Any], mode: str, **more: Any) -> Any:
        offered = {"mode": mode, "params": self._params_for(mode), "config": self.config, **more}
        return function(**{name: offered[name] for name in inspect.signature(function).parameters if name in offered})

    def _spec(self, mode: str) -> IPUPipelineEstimatorSpec:
        spec = self._call(self._pipeline_model_fn, mode)
        if not isinstance(spec, IPUPipelineEstimatorSpec):
            raise TypeError(f"`model_fn` must return `IPUPipelineEstimatorSpec`, not {type(spec).__name__}.")
        if spec.mode != mode:
            raise ValueError(f"`model_fn` was called for the mode {mode!r}, but returned a spec for {spec.mode!r}.")
        return spec

    def _dataset(self, input_fn: Callable[..., Any], mode: str, first: int = 0) -> tf.data.Dataset:
        dataset = self._call(input_fn, mode, first_micro_batch=first)
        if not hasattr(dataset, "prefetch"):
            raise ValueError(f"`input_fn` must return Dataset, not {type(dataset).__name__}.")
        if isinstance(dataset.element_spec, tuple) and len(dataset.element_spec) != 2:
            raise ValueError(
                f"A tuple from `input_fn` must be (features, labels), not {len(dataset.element_spec)} long."
            )
        return dataset

    def _checked_steps(self, steps: int) -> int:
        steps, length = whole_number("steps", steps, 1), self.config.ipu_run_config.iterations_per_loop
        if steps % length:
            raise ValueError(f"steps ({steps}) must be a multiple of iterations_per_loop ({length}).")
        return steps

    def _checkpoint(self, checkpoint_path: Any) -> Optional[AnyPath]:
        """The checkpoint named, or the newest in the folder named, or the newest in `model_dir`."""
        if not checkpoint_path:
            return ModelDir(self.model_dir).newest()
        found = named_checkpoint(checkpoint_path)
        if not (found and has_index(found)):
            path = str(as_path(checkpoint_path))
            raise ValueError(f"checkpoint_path is {path!r}, which is no checkpoint's prefix and no folder with one.")
        return found

    def _open_trained(self, loop: Loop, spec: IPUPipelineEstimatorSpec, checkpoint_path: Any, hooks: List[Any]) -> None:
        scaffold, checkpoint = given_scaffold(spec.scaffold), self._checkpoint(checkpoint_path)
        origins = (checkpoint, self._warm_start, scaffold.init_fn, scaffold.init_op)
        if all(origin is None for origin in origins) and tf.trainable_variables():
            self._on_untrained_weights()
        loop.open(scaffold, checkpoint, self._warm_start, hooks)

    def _on_untrained_weights(self) -> None:
        raise UserError(
            f"There is no checkpoint in {self.model_dir}. Train first, or give checkpoint_path or warm_start_from. To "
            "use the initial weights, give the spec scaffold=tf.train.Scaffold(init_op=tf.no_op())."
        )
