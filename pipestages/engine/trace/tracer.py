"""Calls the user's functions once, for one micro-batch and one update.

The ops that they make stay in the graph but never run. They are the pattern that the lowering copies from, which is why
anything that works in a plain graph (collections, Keras layers, outer tensors) works in a stage.
"""

import contextlib
from dataclasses import dataclass, field
from typing import Any, Dict, Iterator, List, Mapping, Optional, Sequence, Tuple

from pipestages import tfcompat
from pipestages.core.options import OptimizerFunctionOutput
from pipestages.core.spec import Outputs, PipelineSpec, StageFunction, chosen_dtype
from pipestages.engine.devices.placement import Placement
from pipestages.engine.devices.variables import place_variables
from pipestages.engine.trace import marks
from pipestages.engine.trace.gradients import Gradient, trace_gradients
from pipestages.engine.trace.recorder import Origin, Phase, Recorder
from pipestages.tfcompat import nest, redirected, tf


@dataclass
class Trace:
    """
    Attributes:
        titles: what messages call each stage. Each function of a concurrent stage is a stage here.
        devices: the device that each stage's ops have unless they ask for another.
        calls: each stage's (arguments, keywords), and its outputs.
        collections: the graph's collections as the user's code left them.
        inputs: the pipeline's `inputs`, evaluated once per run.
        elements: placeholders for the tensors of one infeed element.
        results: ops that must run although nothing uses them, such as what `apply_gradients` returned.
    """

    recorder: Recorder
    context: marks.TraceContext
    titles: List[str] = field(default_factory=list)
    devices: List[str] = field(default_factory=list)
    calls: List[Tuple[Any, Any]] = field(default_factory=list)
    collections: Dict[Any, List[Any]] = field(default_factory=dict)
    inputs: List[tf.Tensor] = field(default_factory=list)
    elements: List[tf.Tensor] = field(default_factory=list)
    gradients: List[Gradient] = field(default_factory=list)
    loss_weight: Optional[tf.Tensor] = None
    results: List[tf.Operation] = field(default_factory=list)

    @property
    def origins(self) -> Dict[tf.Operation, Origin]:
        return self.recorder.origins

    @property
    def last_stage(self) -> int:
        return len(self.titles) - 1

    @contextlib.contextmanager
    def in_stage(self, stage: int) -> Iterator[None]:
        """The ops made inside belong to this stage, which has been traced already."""
        with self.recorder.scope(Origin(Phase.FORWARD, stage)), tf.device(self.devices[stage]):
            yield

    def move(self, op: tf.Operation, stage: int) -> None:
        """Give a traced op to another stage. It keeps a device that the user's code asked for."""
        if op.device == self.devices[self.origins[op].stage]:
            tfcompat.set_device(op, self.devices[stage])
        self.origins[op] = Origin(Phase.FORWARD, stage)


def trace_pipeline(spec: PipelineSpec, placement: Placement) -> Trace:
    graph = tf.get_default_graph()
    trace = Trace(Recorder(graph), marks.TraceContext(graph, spec.replicas))
    with marks.tracing(trace.context), tf.control_dependencies(None):
        outputs = _trace_stages(trace, spec, placement)
        if trace.context.after_stages:
            trace.context.after_stages(trace)
        if spec.rewrite_forward:
            replacements, outputs = spec.rewrite_forward(list(trace.origins), outputs)
            trace.origins.update({new: trace.origins[old] for new, old in replacements.items()})
        stages = {op: origin.stage for op, origin in trace.origins.items()}
        place_variables(stages, trace.inputs, placement, spec.divides_optimizer_state)
        last = Origin(Phase.FORWARD, trace.last_stage)
        if spec.training and spec.training.optimizer_stage:
            _trace_optimizer_stage(trace, spec.training.optimizer_stage, outputs, spec.outputs)
        elif spec.training and spec.training.optimizer_function:
            with trace.recorder.scope(last, "optimizer_function"), tf.device(placement.name(last.stage)):
                optimization = _trace_optimizer_function(trace, spec.training.optimizer_function, outputs)
            with trace.recorder.scope(last):
                _enqueue(_training_outfeed(outputs, optimization, spec.outputs), spec.outputs)
            _mark_arrivals(trace)
            _trace_update(trace, optimization, spec.training.accumulation_dtype)
        else:
            with trace.recorder.scope(last):
                _enqueue(outputs if isinstance(outputs, Mapping) else _take_ops(trace, _spread(outputs)), spec.outputs)
    trace.collections = {key: graph.get_collection(key) for key in graph.get_all_collection_keys()}
    return trace


def _trace_stages(trace: Trace, spec: PipelineSpec, placement: Placement) -> Any:
    arguments, keywords = _first_arguments(trace, spec)
    outputs: Any = None
    for number, stage in enumerate(spec.stages):
        joined: List[Any] = []
        for branch, function in enumerate(stage.functions):
            trace.titles.append(_title(number, branch if stage.concurrent else None, function))
            origin = Origin(Phase.FORWARD, trace.last_stage)
            with trace.recorder.scope(origin, trace.titles[-1]), tf.device(placement.name(origin.stage)):
                with _tracing_ahead(trace, spec, placement, number):
                    outputs = nest.map_structure(_as_tensor, function(*arguments, **keywords))
                trace.devices.append(tfcompat.current_device())
            trace.calls.append(((arguments, keywords), outputs))
            joined += _spread(outputs)
        outputs = joined if stage.concurrent else outputs
        arguments, keywords = joined, {}
    return outputs


@contextlib.contextmanager
def _tracing_ahead(trace: Trace, spec: PipelineSpec, placement: Placement, number: int) -> Iterator[None]:
    """A model's single call spans several stages, and says where each starts. Their own functions still follow."""
    later = enumerate(range(number + 1, len(spec.stages)), trace.last_stage + 1)

    def start_next_stage() -> None:
        stage, entry = next(later, (0, 0))
        if not stage:
            raise ValueError("the model has more stages than the pipeline was given.")
        trace.recorder.cut(_title(entry, None, spec.stages[entry].functions[0]))
        scopes.enter_context(tf.device(placement.name(stage)))

    with contextlib.ExitStack() as scopes:
        trace.context.start_next_stage = start_next_stage
        yield
    trace.context.start_next_stage = None


def _first_arguments(trace: Trace, spec: PipelineSpec) -> Tuple[List[Any], Dict[str, Any]]:
    with tf.name_scope(spec.name + "_inputs"):
        arguments = [_snapshot(value) for value in spec.inputs]
        trace.inputs = list(arguments)
        if spec.infeed is None:
            return arguments, {}
        element = nest.map_structure(
            lambda s: tf.placeholder(s.dtype, s.shape, "element"), spec.infeed.native.element_spec
        )
    trace.elements = nest.flatten(element)
    trace.origins.update((tensor.op, Origin(Phase.FORWARD, 0)) for tensor in trace.elements)
    if isinstance(element, tuple) and len(element) == 1:
        element = element[0] if isinstance(element[0], Mapping) else element
    return (arguments, dict(element)) if isinstance(element, Mapping) else (arguments + _spread(element), {})


def _snapshot(value: Any) -> tf.Tensor:
    try:
        tensor = tf.convert_to_tensor(value)
    except (TypeError, ValueError):
        raise TypeError(f"Each of `inputs` must be one tensor, number, array or variable, not {value!r}.") from None
    if tensor.op.type == "Const":
        return tensor
    if any(tfcompat.is_ref(source) for source in [tensor, *tensor.op.inputs]):
        tensor = tf.raw_ops.DeepCopy(x=tensor)  # a read of an old-style variable shares its buffer
    return tf.stop_gradient(tensor)


def _title(number: int, branch: Optional[int], function: StageFunction) -> str:
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    return f"stage {number}{'' if branch is None else f', function {branch}'} ({name})"


def _as_tensor(value: Any) -> Any:
    as_it_is = (tf.Operation, tf.SparseTensor, tf.RaggedTensor, tf.TensorArray)
    return value if value is None or isinstance(value, as_it_is) else tf.convert_to_tensor(value)


def _spread(outputs: Any) -> List[Any]:
    return [] if outputs is None else list(outputs) if isinstance(outputs, (list, tuple)) else [outputs]


def _take_ops(trace: Trace, outputs: Sequence[Any]) -> List[Any]:
    trace.results += [value for value in outputs if isinstance(value, tf.Operation)]
    return [value for value in outputs if not isinstance(value, tf.Operation)]


def _trace_optimizer_function(trace: Trace, function: StageFunction, outputs: Any) -> OptimizerFunctionOutput:
    optimization = function(*_spread(outputs))
    if not isinstance(optimization, OptimizerFunctionOutput):
        raise TypeError(f"it must return an OptimizerFunctionOutput, not {type(optimization).__name__}.")
    if optimization.loss_weight is not None:
        trace.loss_weight = tf.cast(optimization.loss_weight, tf.float32)
        if not trace.loss_weight.shape.is_compatible_with([]):
            raise ValueError(f"loss_weight must be one number for each micro-batch, not {trace.loss_weight.shape}.")
    return optimization


def _trace_optimizer_stage(trace: Trace, function: StageFunction, outputs: Any, options: Outputs) -> None:
    with trace.recorder.scope(Origin(Phase.UPDATE), "optimizer_stage"):
        results = _spread(nest.map_structure(_as_tensor, function(*_spread(outputs))))
        kinds = [isinstance(value, tf.Operation) for value in results]
        if kinds != sorted(kinds):
            raise ValueError("it must return its tensors first, and then its operations.")
        _enqueue(_take_ops(trace, results), options)


def _training_outfeed(outputs: Any, optimization: OptimizerFunctionOutput, options: Outputs) -> Any:
    values = _spread(outputs)
    if options.loss_only:
        return optimization.loss
    if options.mask and len(options.mask) != len(values):
        raise ValueError(
            f"The last stage's outputs ({len(values)}) and outfeed_mask ({len(options.mask)}) need to match in size."
        )
    return [value for value, hidden in zip(values, options.mask or [False] * len(values)) if not hidden]


def _enqueue(values: Any, options: Outputs) -> None:
    if not nest.flatten(values):
        return
    if options.queue is None:
        raise ValueError(
            "The last computational stage has tensor outputs, but no outfeed_queue has been provided. "
            "Give one, or in training hide the outputs with outfeed_mask."
        )
    if options.accumulate:
        values = nest.map_structure(lambda v: tf.cast(v, chosen_dtype(options.accumulation_dtype, v)), values)
    options.queue.native.enqueue(values, options.accumulate)


def _mark_arrivals(trace: Trace) -> None:
    """Put a mark on each edge between stages, so that the gradient ops show where they cross back.

    This comes after all stages: TensorFlow seeds initializers by op count, which must not depend on the cuts.
    """
    arrivals: Dict[Tuple[tf.Tensor, int], tf.Tensor] = {}
    for op, origin in list(trace.origins.items()):
        for index, tensor in enumerate(list(op.inputs)):
            source = trace.origins.get(tensor.op, origin)
            if source.stage == origin.stage or tensor.dtype == tf.resource or tensor.op.type == "Const":
                continue
            if (tensor, origin.stage) not in arrivals:
                arrivals[tensor, origin.stage] = marks.mark(tensor, marks.Meaning.ARRIVAL, source.stage)
                trace.origins[arrivals[tensor, origin.stage].op] = origin
            tfcompat.replace_input(op, index, arrivals[tensor, origin.stage])


def _trace_update(trace: Trace, optimization: OptimizerFunctionOutput, dtype: Any) -> None:
    trace.gradients, pairs = trace_gradients(
        trace.recorder, optimization, trace.last_stage, dtype, trace.context.keeps_rows
    )
    with trace.recorder.scope(Origin(Phase.UPDATE), "the optimizer's apply_gradients"), redirected.using_handles():
        applied = optimization.opt.apply_gradients(
            pairs, *optimization.apply_gradients_args, **optimization.apply_gradients_kwargs
        )
    trace.results += [getattr(value, "op", value) for value in nest.flatten(applied) if value is not None]
