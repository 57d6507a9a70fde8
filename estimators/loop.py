"""A spec and a dataset as one pipeline in the default graph, and the session that runs it."""

import functools
from typing import Any, Callable, Dict, Optional, Sequence

import pipestages as ps
from estimators.padding import Padding
from estimators.run_config import IPURunConfig, RunConfig
from estimators.spec import IPUPipelineEstimatorSpec
from estimators.stock import ModeKeys
from estimators.variables import require_saved, set_variables, with_saver
from pipestages import graphcore
from pipestages.base.filesystem.paths import AnyPath
from pipestages.core.backends import GRAPHCORE, choose_backend
from pipestages.core.spec import checked_stages
from pipestages.driver import Driver
from pipestages.graphcore.config import summarise
from pipestages.tfcompat import nest, tf


class Loop:
    """An estimator's pipeline and its session. One call, or run, does `steps` of the estimator's steps.

    Args:
        limit: the steps to evaluate. None is all the data.

    Attributes:
        steps_per_update: how many of the estimator's steps one weight update is.
        micro_batches_per_update: for each replica.
        outputs: what the run outfed. Fetching them runs the pipeline.
        content: the `RunContent` of the run, if the data is read to its end; None if every run is whole.
        session: after `open`, the session without hooks.
        monitored: after `open`, the same with them.
    """

    def __init__(
        self,
        spec: IPUPipelineEstimatorSpec,
        dataset: tf.data.Dataset,
        config: RunConfig,
        backend: Optional[str],
        limit: Optional[int] = None,
    ) -> None:
        settings = config.ipu_run_config
        self._config, self._is_training = config, spec.mode == ModeKeys.TRAIN
        self.steps = settings.iterations_per_loop
        self.steps_per_update = (
            spec.gradient_accumulation_count if spec.count_gradient_accumulation_as_iterations else 1
        )
        self.micro_batches_per_update = spec.gradient_accumulation_count * _serialization(spec)
        self._check(spec, settings)
        _configure(settings.ipu_options, backend)
        updates, self.replicas = self.steps // self.steps_per_update, settings.num_replicas
        padding = None if self._is_training else self._padding(dataset, limit, backend)
        dataset = padding.dataset if padding else dataset
        infeed = ps.InfeedQueue(
            dataset, device_ordinal=settings.ordinal, prefetch_depth=settings.prefetch_depth, backend=backend
        )
        keywords = dict(_keywords(spec, settings), repeat_count=updates, backend=backend)
        self._driver = Driver(functools.partial(self._pipeline, spec, **keywords), infeed, settings.ordinal)
        self.outputs = self._driver.outputs
        self.content = padding.content(self.outputs) if padding else None

    def open(
        self,
        scaffold: tf.train.Scaffold,
        checkpoint: Optional[AnyPath],
        warm_start: Any,
        hooks: Sequence[tf.train.SessionRunHook],
    ) -> None:
        """Opens the session, with the variables set as `set_variables` says, and the dataset at its start."""
        create = functools.partial(self._new_session, scaffold, checkpoint, warm_start)
        self.monitored = tf.train.MonitoredSession(_Creator(create), hooks)

    def micro_batches(self, steps: int) -> int:
        """How many elements of the dataset so many steps take."""
        return steps // self.steps_per_update * self.micro_batches_per_update * self.replicas

    def call(self, fetches: Any) -> Any:
        """One run with its hooks, for `fetches`, which are computed from `outputs`."""
        return self._driver.call(self.session, fetches=fetches, run=self.monitored.run)

    def _check(self, spec: IPUPipelineEstimatorSpec, settings: IPURunConfig) -> None:
        _check_devices(spec, settings)
        _check_length(self.steps, self.steps_per_update)

    def _padding(self, dataset: tf.data.Dataset, limit: Optional[int], backend: Optional[str]) -> Optional[Padding]:
        """None where every run is known to be whole, so that the metrics get static shapes."""
        varying = [spec.shape for spec in nest.flatten(dataset.element_spec) if not spec.shape.is_fully_defined()]
        if varying and choose_backend(backend) == GRAPHCORE:
            raise ValueError(
                f"Output shape {varying[0]} of `input_fn` is not fully defined, which an IPU needs. Batch with "
                "drop_remainder=True, and a size that divides the number of examples."
            )
        if limit is not None and not varying:
            return None
        limited = dataset if limit is None else dataset.take(self.micro_batches(limit))
        return Padding(limited, self.micro_batches(self.steps))

    def _pipeline(self, spec: IPUPipelineEstimatorSpec, **keywords: Any) -> tf.Operation:
        stages, count = spec.computational_stages, spec.gradient_accumulation_count
        return ps.pipeline(stages, count, device_mapping=spec.device_mapping, **keywords)

    def _new_session(self, scaffold: tf.train.Scaffold, checkpoint: Optional[AnyPath], warm_start: Any) -> ps.Session:
        scaffold = with_saver(scaffold, self._config)  # only now, since hooks may have added variables
        if self._is_training:
            require_saved(scaffold.saver, tf.global_variables())

        def restore(session: tf.Session) -> int:
            set_variables(session, scaffold, checkpoint, warm_start)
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


def _configure(ipu_options: Any, backend: Optional[str]) -> None:
    """Before the pipeline, which would otherwise configure the IPUs itself. Old SDKs allow that only once."""
    if ipu_options is None:
        return
    if choose_backend(backend) == GRAPHCORE:
        graphcore.configure(ipu_options)
    elif hasattr(ipu_options, "configure_ipu_system"):
        ipu_options.configure_ipu_system()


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
