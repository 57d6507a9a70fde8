"""A spec and a dataset as one pipeline in the default graph, and the session that runs it."""

import functools
import logging
import os
from typing import Any, Callable, Dict, Mapping, Optional, Sequence, Tuple

import pipestages as ps
from estimators.run_config import IPURunConfig, RunConfig
from estimators.spec import IPUPipelineEstimatorSpec
from estimators.stock import ModeKeys
from pipestages import graphcore
from pipestages.core.backends import GRAPHCORE, choose_backend
from pipestages.core.spec import checked_stages
from pipestages.driver import Driver
from pipestages.graphcore.config import summarise
from pipestages.run.storage.saving import host_saver
from pipestages.tfcompat import nest, tf

log = logging.getLogger("pipestages.estimators")


class Loop:
    """An estimator's pipeline and its session. One call, or run, does `steps` of the estimator's steps.

    Attributes:
        steps_per_update: how many of the estimator's steps one weight update is.
        micro_batches_per_update: for each replica.
        outputs: what the run outfed. Fetching them runs the pipeline.
        elements_read: in prediction, a variable that tells real outputs from padding; see `_padded`.
        session: after `open`, the session without hooks.
        monitored: after `open`, the same with them.
    """

    def __init__(
        self, spec: IPUPipelineEstimatorSpec, dataset: tf.data.Dataset, config: RunConfig, backend: Optional[str]
    ) -> None:
        settings = config.ipu_run_config
        self._config = config
        self.steps = settings.iterations_per_loop
        self.steps_per_update = (
            spec.gradient_accumulation_count if spec.count_gradient_accumulation_as_iterations else 1
        )
        self.micro_batches_per_update = spec.gradient_accumulation_count * _serialization(spec)
        self._check(spec, settings)
        _configure(settings.ipu_options, backend)
        updates, self.replicas = self.steps // self.steps_per_update, settings.num_replicas
        if spec.mode == ModeKeys.PREDICT:
            dataset, self.elements_read = _padded(dataset, updates * self.micro_batches_per_update * self.replicas)
        infeed = ps.InfeedQueue(
            dataset, device_ordinal=settings.ordinal, prefetch_depth=settings.prefetch_depth, backend=backend
        )
        keywords = dict(_keywords(spec, settings), repeat_count=updates, backend=backend)
        self._driver = Driver(functools.partial(self._pipeline, spec, **keywords), infeed, settings.ordinal)
        self.outputs = self._driver.outputs

    def open(self, checkpoint: Optional[str], warm_start: Any, hooks: Sequence[tf.train.SessionRunHook]) -> None:
        """Opens the session, with the variables set as `_variable_setter` says, and the dataset at its start."""
        self.monitored = tf.train.MonitoredSession(_Creator(lambda: self._new_session(checkpoint, warm_start)), hooks)

    def call(self, fetches: Any) -> Any:
        """One run with its hooks, for `fetches`, which are computed from `outputs`."""
        return self._driver.call(self.session, fetches=fetches, run=self.monitored.run)

    def run(self, fetches: Any) -> None:
        """Calls until a hook asks to stop."""
        while not self.monitored.should_stop():
            self.call(fetches)

    def _check(self, spec: IPUPipelineEstimatorSpec, settings: IPURunConfig) -> None:
        _check_devices(spec, settings)
        _check_length(self.steps, self.steps_per_update)

    def _pipeline(self, spec: IPUPipelineEstimatorSpec, **keywords: Any) -> tf.Operation:
        stages, count = spec.computational_stages, spec.gradient_accumulation_count
        return ps.pipeline(stages, count, device_mapping=spec.device_mapping, **keywords)

    def _new_session(self, checkpoint: Optional[str], warm_start: Any) -> ps.Session:
        set_variables = _variable_setter(self._config, checkpoint, warm_start)

        def restore(session: tf.Session) -> int:
            set_variables(session)
            session.run([tf.local_variables_initializer(), tf.tables_initializer()])
            return int(session.run(tf.train.get_global_step())) // self.steps_per_update

        self.session = self._driver.open(restore, self._config.master, self._config.session_config)
        return self.session


class _Creator(tf.train.SessionCreator):
    def __init__(self, create: Callable[[], ps.Session]) -> None:
        self._create, self._created = create, False

    def create_session(self) -> ps.Session:
        if self._created:  # A monitored session tries this after a lost connection, and would go back to its start.
            raise ConnectionError("The session lost a worker. Run again to go on from the newest checkpoint.")
        self._created = True
        return self._create()


def checkpoint_keys() -> Optional[Dict[str, tf.Variable]]:
    """The default graph's variables by their keys in a checkpoint, or None if each key is the variable's name.

    Keras 3 numbers its random state through the whole process, so each new graph has new names for it.
    """
    variables = tf.global_variables()
    seeds = [variable for variable in variables if variable.op.name.endswith("seed_generator_state")]
    if not seeds:
        return None
    keys = {variable.op.name: f"seed_generator_state/{index}" for index, variable in enumerate(seeds)}
    return {keys.get(variable.op.name, variable.op.name): variable for variable in variables}


def _variable_setter(config: RunConfig, checkpoint: Optional[str], warm_start: Any) -> Callable[[tf.Session], Any]:
    """A function that restores `checkpoint`, or without one runs the initializers, after a warm start if there is one.

    Build it once the hooks have added their variables. The saver is left where hooks look for it.
    """
    savers = tf.get_collection_ref(tf.GraphKeys.SAVERS)
    if not savers:
        kept, hours = config.keep_checkpoint_max, config.keep_checkpoint_every_n_hours
        savers.append(host_saver(checkpoint_keys(), max_to_keep=kept, keep_checkpoint_every_n_hours=hours))
    if checkpoint:
        return lambda session: savers[0].restore(session, checkpoint)
    if isinstance(warm_start, Mapping):
        tf.train.warm_start(**warm_start)
    elif isinstance(warm_start, tuple):
        tf.train.warm_start(*warm_start)
    elif warm_start is not None:
        tf.train.warm_start(os.fsdecode(warm_start))
    initializer = tf.global_variables_initializer()
    return lambda session: session.run(initializer)


def _configure(ipu_options: Any, backend: Optional[str]) -> None:
    """Before the pipeline, which would otherwise configure the IPUs itself. Old SDKs allow that only once."""
    if ipu_options is None:
        return
    if choose_backend(backend) == GRAPHCORE:
        graphcore.configure(ipu_options)
    elif hasattr(ipu_options, "configure_ipu_system"):
        ipu_options.configure_ipu_system()


def _padded(dataset: tf.data.Dataset, run_length: int) -> Tuple[tf.data.Dataset, tf.Variable]:
    """`dataset` with its last run filled up by copies, and the number of its own elements that have been read.

    A run's elements, and the one after them, are counted before any is fed. So an output is real exactly when its
    position is below the count, and no run need find out that the data has ended, which on an IPU aborts the process.
    Only the first run starts unseen: for an empty dataset, it gets the zeros that follow the data.
    """
    with tf.device("/device:CPU:0"):
        count = tf.Variable(0, dtype=tf.int64, name="elements_read", collections=[tf.GraphKeys.LOCAL_VARIABLES])

    def counted(position: tf.Tensor, element: Any) -> Any:
        return count.assign(position + 1), element

    def filled(*window: Any) -> Any:
        run = tf.data.Dataset.zip(window).map(lambda _, element: element)
        return run.concatenate(run.take(1).repeat()).take(run_length)

    runs = dataset.enumerate().map(counted).window(run_length + 1, shift=run_length).flat_map(filled)
    zeros = nest.map_structure(lambda spec: tf.zeros(spec.shape, spec.dtype), runs.element_spec)
    return runs.concatenate(tf.data.Dataset.from_tensors(zeros).repeat()), count


def _keywords(spec: IPUPipelineEstimatorSpec, settings: IPURunConfig) -> Dict[str, Any]:
    keywords = dict(spec.pipeline_op_kwargs)
    if keywords.setdefault("replicas", settings.num_replicas) != settings.num_replicas:
        raise ValueError(
            f"The spec has replicas={keywords['replicas']}, but `IPURunConfig.num_replicas` is {settings.num_replicas}."
        )
    if settings.ipu_options is not None and summarise(settings.ipu_options).recompute:
        keywords.setdefault("recompute", True)
    if spec.mode == ModeKeys.TRAIN:
        keywords.update(
            optimizer_function=spec.optimizer_function,
            reduction_method=spec.reduction_method,
            outfeed_loss=True,
            accumulate_outfeed=True,
            accumulate_outfeed_dtype=spec.loss_accumulator_dtype,
        )
    else:
        keywords.pop("merge_weight_gradients", None)  # one spec serves all modes, and inference would refuse it
    return keywords


def _serialization(spec: IPUPipelineEstimatorSpec) -> int:
    return spec.pipeline_op_kwargs.get("batch_serialization_iterations", 1)


def _check_devices(spec: IPUPipelineEstimatorSpec, settings: IPURunConfig) -> None:
    stages = checked_stages(spec.computational_stages, spec.device_mapping, one_device=_serialization(spec) > 1)
    count = len({max(device, 0) for stage in stages for device in stage.devices})
    if not settings.num_shards / 2 < count <= settings.num_shards:
        raise ValueError(
            f"This pipeline requires {count} devices, but `IPURunConfig.num_shards` was set to {settings.num_shards}. "
            "Set it to that number, which on IPUs is rounded up to a power of two."
        )


def _check_length(steps: int, count: int) -> None:
    if steps % count:
        relation = "cannot be less than" if steps < count else "must be divisible by"
        raise ValueError(
            f"`IPURunConfig.iterations_per_loop` (got {steps}) {relation} `gradient_accumulation_count` (got {count})."
        )
