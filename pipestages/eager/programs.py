"""Builds a task's pipeline for each layout of its batches, and runs it."""

import contextlib
import functools
import itertools
from typing import Any, Dict, Optional, Tuple

from pipestages import cluster, tfcompat
from pipestages.core.pipeline import pipeline
from pipestages.eager.batches import Batch, Fields, Layout
from pipestages.eager.calls import FunctionCall, SessionCall
from pipestages.eager.options import Options
from pipestages.eager.task import Result, Task
from pipestages.eager.tracing import MadeVariables, Tracer
from pipestages.eager.whole_batch import NeedsAllMicroBatches
from pipestages.errors import UserError
from pipestages.tfcompat import nest, tf
from pipestages.tfcompat.tracing_graph import TracingGraph

_MOST_FIXED = 3  # pipelines for one exact layout each, which are the fastest; all further layouts share one
_numbers = itertools.count()


class Program:
    """A task's pipeline for one layout. Make it outside every function.

    Attributes:
        op: what `pipeline()` returned, in `graph`.
        variables: those that it trains.
    """

    def __init__(self, task: Task, options: Options, structure: Any, layout: Layout, side_by_side: bool) -> None:
        self.graph = TracingGraph(_variable_device())
        with self.graph.as_default():
            self.fields = Fields(layout)
            tracer = Tracer(task, self.fields, structure, options.sums, side_by_side)
            keywords = options.for_pipeline(self.fields.count, task.training is not None, side_by_side)
            # The eager runtime finds a pipeline's buffers by their names.
            name = f"{keywords.get('name') or 'pipeline'}_{next(_numbers)}"
            self.op = pipeline(**{**keywords, **tracer.arguments(name)})
            self._result, self._end, self.variables = tracer.result(self.op), tracer.end, tracer.variables
        self._tensors = [t for t in nest.flatten(self._result, expand_composites=True) if t is not None]
        self._call: Any = None

    def __call__(self, *arguments: Any) -> Result:
        """Run a step on the `arguments` of a `Batch`."""
        if self._call is None:
            kind = SessionCall if cluster.current() else FunctionCall
            with tf.init_scope():
                self._call = kind(self.graph, self.fields.arguments, self._tensors, self._end)
        values = iter(self._call(*arguments))
        leaves = [None if leaf is None else next(values) for leaf in nest.flatten(self._result, expand_composites=True)]
        return nest.pack_sequence_as(self._result, leaves, expand_composites=True)


class Programs:
    """A task's pipelines. Building one takes seconds, so batches of unusual sizes share one that takes any size."""

    def __init__(self, task: Task, options: Options) -> None:
        options.require_engine()
        require_devices(options)
        self._task, self.options = task, options
        self._built: Dict[Tuple[str, Layout], Optional[Program]] = {}
        self._seen: Dict[str, Layout] = {}

    def __call__(self, batch: Batch) -> Result:
        """Make one step, eagerly or in the caller's graph."""
        program = self.program(batch)
        count = program.fields.layout.count
        if batch.layout.count is not None or count is None:
            return program(*batch.arguments)
        message = f"This step needs all of its {count} micro-batches, so a batch must have at least as many examples."
        with tf.control_dependencies([tf.Assert(tf.equal(tf.shape(batch.shapes[0])[0], count), [message])]):
            return program(*map(tf.identity, batch.arguments))

    def has_built(self, batch: Batch) -> bool:
        """Whether there is a pipeline for exactly this layout."""
        return self._built.get((batch.kind, batch.layout)) is not None

    def program(self, batch: Batch) -> Program:
        kind, layout = batch.kind, self._layout(batch)
        if (kind, layout) not in self._built:
            try:
                self._built[kind, layout] = self._build(batch, layout, side_by_side=False)
            except NeedsAllMicroBatches:
                self._built[kind, layout] = None
        program = self._built[kind, layout]
        if program is None:
            key = kind + " side by side", layout._replace(count=batch.layout.count or self.options.step_size)
            program = self._built[key] = self._built.get(key) or self._build(batch, key[1], side_by_side=True)
        return program

    def _layout(self, batch: Batch) -> Layout:
        kind, layout, full = batch.kind, batch.layout, self.options.step_size
        if (kind, layout) in self._built:
            return layout
        self._seen[kind] = layout.including(self._seen.get(kind, layout))
        fixed = {one for _, one in self._built if one.is_fixed}
        if layout.is_fixed and layout.count == full and len(fixed) < _MOST_FIXED:
            return layout
        is_counted = layout.count in (full, None) and not self.options.takes_any_count
        return self._seen[kind]._replace(count=full if is_counted else None)

    def _build(self, batch: Batch, layout: Layout, side_by_side: bool) -> Program:
        task = self._task._replace(whole_batch=self._task.whole_batch and self.options.step_size > 1)
        build = functools.partial(Program, task, self.options, batch.structure, layout, side_by_side)
        with tf.init_scope():
            with contextlib.suppress(MadeVariables):
                return build()
            try:
                return build()
            except MadeVariables as name:
                raise UserError(
                    f"The variable {name} is made anew in each call. As for a tf.function, make variables and layers "
                    "outside the stages and the loss, or in the first call only."
                ) from None


def _variable_device() -> Optional[str]:
    """Where the engine is to expect the user's variables. None is where each of them is."""
    if cluster.current():
        return cluster.host_device()
    return None if tfcompat.is_eager_outside() and len(tf.config.experimental.list_logical_devices()) > 1 else ""


def require_devices(options: Options) -> None:
    """The eager runtime has one CPU device, unless it was given more before it started."""
    wanted = [
        tf.DeviceSpec.from_string(name) for name in options.keywords.get("devices") or () if isinstance(name, str)
    ]
    cpus = 1 + max((device.device_index or 0 for device in wanted if device.device_type == "CPU"), default=0)
    if cpus == 1 or cluster.current() or not tfcompat.is_eager_outside():
        return
    settings = tf.config.experimental
    (cpu,) = settings.list_physical_devices("CPU")
    if len(settings.get_virtual_device_configuration(cpu) or ()) >= cpus:
        return
    try:
        settings.set_virtual_device_configuration(cpu, [settings.VirtualDeviceConfiguration()] * cpus)
    except RuntimeError:
        raise UserError(
            f"devices names {cpus} CPUs, but TensorFlow has started with fewer. Leave it out, and each stage has a "
            "thread of the one CPU. Or, before any tensor or variable is made, call tf.config."
            "set_logical_device_configuration(tf.config.list_physical_devices('CPU')[0], "
            f"[tf.config.LogicalDeviceConfiguration()] * {cpus})."
        ) from None
