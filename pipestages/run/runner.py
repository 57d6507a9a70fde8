"""A model's program as one pipeline in the default graph, with its feeds."""

import contextlib
import functools
import re
from dataclasses import replace
from typing import Any, Dict, Iterator, Mapping, Optional

import numpy as np

import pipestages as ps
from pipestages.base.failures import RunFailed
from pipestages.config.checked import Config
from pipestages.config.mapping import pipeline_keywords, prepare_backend
from pipestages.core.backends import ENGINE, choose_backend
from pipestages.driver import Driver
from pipestages.errors import UserError
from pipestages.run.model import Mode, Model, Program
from pipestages.run.storage.checkpoints import Checkpoint
from pipestages.run.weights import initialise
from pipestages.session import failed_stage
from pipestages.tfcompat import nest, tf

# How a fault in the user's data is worded, once TensorFlow has wrapped it on its way out of the input pipeline.
_DATA_FAULT = re.compile(r"\[(Bad data: .*?)\]\s*$|UserError: (.*)$", re.MULTILINE)


@contextlib.contextmanager
def fresh_graph(config: Config) -> Iterator[None]:
    """A new, seeded default graph, in which `get_variable` makes resource variables on every TensorFlow.

    Every command does all its work in one, so this is also where a lack of memory becomes one short message.
    """
    with tf.Graph().as_default():
        tf.set_random_seed(config["seed"])
        tf.get_variable_scope().set_use_resource(True)
        try:
            yield
        except (tf.errors.ResourceExhaustedError, MemoryError) as error:
            request = re.search(r"(OOM when allocating|Unable to allocate|Out of memory while) .*", str(error))
            if request is None:
                raise
            stage = failed_stage(error) if isinstance(error, tf.errors.OpError) else None
            raise RunFailed(
                f"Out of memory{'' if stage is None else f' in stage {stage}'} ({request.group(0)}). "
                "Lower micro_batch_size, or set enable_recomputation."
            ) from None


@contextlib.contextmanager
def data_faults_explained() -> Iterator[None]:
    """Turns TensorFlow's report of bad or missing data into one short message."""
    try:
        yield
    except tf.errors.OpError as error:
        fault = _DATA_FAULT.search(error.message)
        if fault:
            raise UserError(fault.group(1) or fault.group(2)) from None
        if isinstance(error, tf.errors.OutOfRangeError):
            raise UserError("The model's data ended too soon; train_data must be endless.") from None
        if isinstance(error, tf.errors.DataLossError):
            lines = [line for line in error.message.splitlines() if line.strip() and "[[" not in line]
            raise UserError(f"A data file is damaged: {' '.join(lines[:2])}") from None
        raise


def name_outputs(program: Program, outputs: Any) -> Dict[str, Any]:
    """What the last stage returned, or what was outfed of it, by name."""
    if isinstance(outputs, (list, tuple)) and len(outputs) == 1:
        outputs = outputs[0]
    if isinstance(outputs, Mapping):
        return dict(outputs)
    flat = nest.flatten(outputs)
    if len(flat) != len(program.outputs):
        raise UserError(f"The model's program outfeeds {len(flat)} tensors, but names {len(program.outputs)} outputs.")
    return dict(zip(program.outputs, flat))


def _planned_options(model: Model, mode: Mode, kernels: Any) -> Dict[str, Any]:
    """The keywords of `pipeline()` that the model's plan sets. `kernels` is the choice so far."""
    if model.plan is None:
        return {}
    options = dict(model.plan.options) if mode is Mode.TRAIN else {}
    if model.config["device_memory"] is not None and choose_backend() == ENGINE:
        # The plan has no room for further micro-batches in flight, unless the user says so.
        given = ps.Kernels.parse(kernels or {})
        options["kernels"] = replace(given, in_flight=given.in_flight or 1)
    return options


class Runner:
    """One mode of a model. Making it traces nothing; `build` does.

    Attributes:
        options: the keywords of `pipeline()` beside the stages and the feeds. They may be changed before `build`.
        kernels: the engine's choice, after `build`.
    """

    def __init__(self, model: Model, mode: Mode, expected_steps: int = 0) -> None:
        self._model, self._mode = model, mode
        self.config, self.is_planned = model.config, model.plan is not None
        self.learning_rate = tf.placeholder(tf.float32, [], "learning_rate") if mode is Mode.TRAIN else None
        self.program = model.program(mode, self.learning_rate)
        if mode is Mode.TRAIN and self.program.optimizer_function is None:
            raise UserError("The model's program for training has no optimizer_function.")
        stages, devices = self.program.stages, self.program.device_mapping
        if devices is not None and len(devices) != len(stages):
            raise UserError(f"There are {len(stages)} stages, but device_mapping has {len(devices)} entries.")
        self.options: Dict[str, Any] = {
            **pipeline_keywords(self.config, mode is Mode.TRAIN),
            **({"expected_steps": expected_steps} if choose_backend() == ENGINE else {}),
            **self.program.options,
        }
        self.options.update(_planned_options(model, mode, self.options["kernels"]))
        self.kernels: Optional[ps.Kernels] = None
        prepare_backend(self.config)

    @property
    def micro_batches_per_replica(self) -> int:
        """How many micro-batches each replica takes in one step."""
        return self.options["gradient_accumulation_count"] * self.options.get("batch_serialization_iterations", 1)

    @property
    def micro_batches_per_step(self) -> int:
        return self.micro_batches_per_replica * self.options["replicas"]

    @property
    def global_batch_size(self) -> int:
        return self.micro_batches_per_step * self.config["micro_batch_size"]

    def build(self, micro_batches: Any, steps_per_call: int = 1) -> None:
        """Traces the pipeline, which reads the dataset `micro_batches`."""
        dataset = micro_batches.prefetch(min(self.micro_batches_per_step, 64))
        build = functools.partial(
            ps.pipeline,
            list(self.program.stages),
            repeat_count=steps_per_call,
            inputs=list(self.program.inputs),
            optimizer_function=self.program.optimizer_function,
            device_mapping=self.program.device_mapping,
            **self.options,
        )
        self._driver = Driver(build, ps.InfeedQueue(dataset, read_on_workers=self.config["read_on_workers"]))
        self.initializer, self.kernels = self._driver.initializer, ps.kernels_of(self._driver.op)
        self.outputs = name_outputs(self.program, self._driver.outputs)

    def open(self, checkpoint: Optional[Checkpoint] = None) -> tf.Session:
        """A session with the weights in `checkpoint`, or else with those that a new run starts from."""

        def restore(session: tf.Session) -> int:
            initialise(session, self._model, self._mode, checkpoint)
            return checkpoint.step if checkpoint and self._mode is Mode.TRAIN else 0

        return self._driver.open(restore)

    def call(self, session: tf.Session, learning_rate: Optional[float] = None) -> Dict[str, np.ndarray]:
        """Runs `steps_per_call` steps and returns what they outfed."""
        feed = None if learning_rate is None else {self.learning_rate: learning_rate}
        with data_faults_explained():
            return self._driver.call(session, feed, self.outputs)
