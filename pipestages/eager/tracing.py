"""Traces a task as the stages of `pipeline()`, and prepares the trace for the engine's passes."""

import contextlib
import functools
import re
from typing import Any, Callable, Dict, Iterator, List, Mapping, Optional, Sequence, Set

from pipestages import cluster, engine, tfcompat
from pipestages.base.machine import cores
from pipestages.core.collectives import CrossReplicaOptimizer
from pipestages.core.options import OptimizerFunctionOutput
from pipestages.eager.batches import Fields, filled
from pipestages.eager.calls import FunctionCall
from pipestages.eager.outputs import Outputs
from pipestages.eager.reductions import Reductions, is_open
from pipestages.eager.state import OrderedState
from pipestages.eager.task import Head, Result, Task
from pipestages.eager.update import Update
from pipestages.eager.whole_batch import WholeBatch
from pipestages.errors import UserError
from pipestages.graph.effects import EffectFinder, variable_of
from pipestages.graph.loops import after
from pipestages.graph.patterns import Pattern, refine_shapes
from pipestages.graph.walking import ancestors, descendants
from pipestages.tfcompat import nest, tf
from pipestages.tfcompat.tracing_graph import TracingGraph

_MET_AN_OPEN_SIZE = re.compile(r"None values not supported|Failed to convert .*None|operand type.*NoneType")


class MadeVariables(Exception):
    """The trace made variables. Like `tf.function`, trace again, so that nothing meant for a first call is repeated."""


class Tracer:
    """One trace of a task, in the default graph.

    Args:
        structure: that of a micro-batch.
        sums: whether the micro-batches' losses are added up, and not averaged by their sizes.
        side_by_side: whether each micro-batch is a replica.

    Attributes:
        variables: those that are trained.
    """

    # These are found as the trace goes on.
    _value: Any
    _head: Head
    _examples: List[tf.Tensor]
    _summary: Pattern
    _state: OrderedState
    _outputs: Outputs

    def __init__(self, task: Task, fields: Fields, structure: Any, sums: bool, side_by_side: bool) -> None:
        self._task, self._fields, self._structure = task, fields, structure
        self._sums, self._side_by_side = sums, side_by_side
        self._graph: TracingGraph = tf.get_default_graph()
        self._update: Optional[Update] = None
        self.variables: List[Any] = []

    def arguments(self, name: str) -> Dict[str, Any]:
        """The keywords of `pipeline()` that describe the task."""
        self._name = name
        stages = [_named(stage, functools.partial(self._stage, n)) for n, stage in enumerate(self._task.stages)]
        training = {"optimizer_function": self._optimizer_function, "outfeed_mask": [True]}
        return {"computational_stages": stages, "name": name, **(training if self._task.training else {})}

    def result(self, step: tf.Operation) -> Result:
        """The tensors that follow the pipeline's op. `end` is then the op that all effects come before."""
        with after([step]):
            self._outputs.take(self._replicas)
            gradients = self._update.gradients() if self._update else []
            count, wanted = len(self._examples), len(self._state.wanted)
            late = functools.partial(self._outputs.at, indices=range(count + 1, count + 1 + wanted))
            self.end = tf.group(step, *self._state.finish(self._fields.count, late))
        values: Dict[tf.Tensor, tf.Tensor] = {}
        self._summary.play(values, [self.end])
        return Result(
            None if self._head.loss is None else tf.reduce_sum(self._outputs.joined(0)),
            nest.pack_sequence_as(self._head.outputs, [self._outputs.joined(1 + index) for index in range(count)]),
            nest.map_structure(lambda tensor: values.get(tensor, tensor), self._head.summary),
            gradients,
        )

    def _stage(self, number: int) -> List[tf.Tensor]:
        if number == 0:
            self._begin()
        with self._graph.tracing(), tf.variable_creator_scope(self._make_variable), _explaining_open_sizes():
            self._value = self._task.stages[number](self._value)
            if number < len(self._task.stages) - 1:
                return []
            self._model_ops = self._graph.version
            head = self._task.head(self._micro_batch, self._value)
            # What is rewired later reaches these.
            self._head = Head(*(nest.map_structure(lambda t: None if t is None else tf.identity(t), p) for p in head))
        self._part = tf.constant(0.0) if self._head.loss is None else self._weighted(self._head.loss)
        # The engine averages over the replicas.
        return [self._part * self._replicas] if self._task.training else []

    def _begin(self) -> None:
        context = engine.current_trace()
        assert context is not None
        context.after_stages, context.keeps_rows, self._replicas = self._prepare, True, context.replicas
        if not tfcompat.IS_TF1 and not cluster.current():
            context.threads = tf.config.threading.get_intra_op_parallelism_threads() or cores()
        self._elements = [tf.identity(placeholder) for placeholder in self._fields.placeholders()]
        self._value = self._micro_batch = filled(self._structure, self._elements)

    def _weighted(self, loss: tf.Tensor) -> tf.Tensor:
        """The micro-batch's part of the step's loss."""
        if self._sums or self._side_by_side:
            return loss if self._sums else loss / self._replicas
        return loss * tf.cast(tf.shape(self._elements[0])[0] / self._fields.examples, loss.dtype)

    def _make_variable(self, create: Callable[..., Any], **arguments: Any) -> Any:
        """A variable is made outside, once, so its first value has to be computed there."""
        value = arguments.get("initial_value")
        if tfcompat.is_tensor(value) and getattr(value, "graph", None) is self._graph:
            arguments["initial_value"] = functools.partial(_evaluated, self._graph, value)
        with tf.device(None if cluster.current() else ""), tf.init_scope():  # the user has no worker's devices
            self._graph.made_variables.append(create(**arguments))
        return self._graph.made_variables[-1]

    def _prepare(self, trace: engine.Trace) -> None:
        head, fields = self._head, self._fields
        varying = descendants([tensor.op for tensor in self._elements])
        if self._graph.made_variables:
            _finish_initialising(trace, varying)
            raise MadeVariables(self._graph.made_variables[0].name)
        if self._task.moves:
            first = [op for op, origin in trace.origins.items() if origin.stage == 0]
            for op, stage in follow_inputs(first, self._task.moves()).items():
                trace.move(op, stage)
        self._summary = _summary_pattern(trace, nest.flatten(head.summary), varying)
        reductions = self._reductions(trace, varying)
        if fields.layout.is_fixed:
            refine_shapes(trace.origins, {t: spec.shape for t, spec in zip(self._elements, fields.layout.specs)})
        if reductions:
            whole = WholeBatch(trace, reductions, fields, self._elements)
            whole.side_by_side() if self._side_by_side else whole.one_after_another()
        if self._task.training:
            self.variables = self._task.training.variables(self._graph.variables_read())
            self._update = Update(self._graph, self.variables, self._task.training.optimizer, self._name)
            if self._task.whole_batch and not self._sums:
                _refuse_written_weights(trace, self._update.handles)
        self._examples = nest.flatten(head.outputs)
        results = [self._part, *self._examples]
        self._state = OrderedState(trace, results, varying, self._update.handles if self._update else [])
        self._state.take_out(fields.count)
        _keep_effects_in_order(trace)
        with trace.in_stage(0):
            for element, value in zip(self._elements, fields.at(engine.position_in_step())):
                tfcompat.replace_input(element.op, 0, value)
        with trace.in_stage(trace.last_stage):
            self._outputs = Outputs(results + self._state.wanted)

    def _reductions(self, trace: engine.Trace, varying: Set[tf.Operation]) -> Optional[Reductions]:
        """None where the micro-batches' own losses are what is wanted, or all there is."""
        outputs = [value for value in nest.flatten(self._value) if tfcompat.is_tensor(value)]
        is_fixed = bool(outputs) and not any(is_open(tensor) or not tensor.shape.rank for tensor in outputs)
        if self._head.loss is None or self._sums or not self._task.whole_batch or is_fixed:
            return None
        return Reductions(
            self._head.loss, varying, {op for op in trace.origins if tfcompat.op_id(op) > self._model_ops}
        )

    def _optimizer_function(self, loss: tf.Tensor) -> OptimizerFunctionOutput:
        return OptimizerFunctionOutput(CrossReplicaOptimizer(self._update), loss)


@contextlib.contextmanager
def _explaining_open_sizes() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        if not _MET_AN_OPEN_SIZE.search(str(error)):
            raise
        raise UserError(
            f"{error}\nThe number of examples in a micro-batch is left open, so x.shape[0] is None. If that is the "
            "cause, use tf.shape(x)[0]."
        ) from error


def _refuse_written_weights(trace: engine.Trace, weights: Sequence[tf.Tensor]) -> None:
    effects = EffectFinder(trace.context.graph).of
    written = {variable_of(op.inputs[index]) for op in trace.origins for index in effects(op).writes}
    for weight in (weight for weight in weights if weight in written):
        raise UserError(
            f"The model writes to its own weight {weight.op.name} in each call, as SpectralNormalization does, so it "
            "would do so for each micro-batch and not once for the batch. To accept that, set reduction_method='sum'."
        )


def _named(like: Any, stage: Callable[[], Any]) -> Callable[[], Any]:
    """Messages call a stage by its function's name."""

    def named() -> Any:
        return stage()

    named.__name__ = getattr(like, "__name__", type(like).__name__)
    return named


def _evaluated(graph: TracingGraph, tensor: tf.Tensor) -> tf.Tensor:
    if any(op.type == "Placeholder" for op in ancestors([tensor.op])):
        raise UserError(f"A variable's first value, {tensor.name}, depends on the batch. Make the variable beforehand.")
    return _run(graph, [tensor], tensor.op)[0]


def _run(graph: TracingGraph, results: List[tf.Tensor], end: tf.Operation) -> List[tf.Tensor]:
    """Run a few traced ops now. Call it outside the graph."""
    with graph.as_plain():
        call = FunctionCall(graph, [], results, end)
    return call()


def _finish_initialising(trace: engine.Trace, varying: Set[tf.Operation]) -> None:
    """A layer's `build` may also assign to the variables that it makes."""
    graph = trace.context.graph
    made = {graph.capture(variable.handle) for variable in graph.made_variables}
    for op in sorted(trace.origins, key=tfcompat.op_id):
        is_write = op.type == "AssignVariableOp" and op not in varying and op.inputs[0] in made
        if is_write and op.inputs[0].op not in ancestors([op.inputs[1].op]):
            with graph.tracing(), tf.init_scope():
                _run(graph, [], op)


def follow_inputs(ops: Sequence[tf.Operation], moves: Mapping[tf.Operation, int]) -> Dict[tf.Operation, int]:
    """The stage of each op: the given one, or else the first that has its inputs."""
    stages: Dict[tf.Operation, int] = {}
    for op in sorted(ops, key=tfcompat.op_id):
        stages[op] = moves.get(op, max((stages.get(tensor.op, 0) for tensor in op.inputs), default=0))
    return stages


def _summary_pattern(trace: engine.Trace, tensors: List[tf.Tensor], varying: Set[tf.Operation]) -> Pattern:
    for tensor in tensors:
        if tensor.op in varying:
            raise UserError(
                f"{tensor.op.inputs[0].name} is to be logged for the step, but is a value of one micro-batch. "
                "Track it with a metric, and log the metric's result."
            )
    return Pattern(ancestors([tensor.op for tensor in tensors], lambda op: op in trace.origins))


def _keep_effects_in_order(trace: engine.Trace) -> None:
    """As `tf.function` does, for prints, tables and the like. The engine orders what touches a variable anyway."""
    effects = EffectFinder(trace.context.graph).of
    last: Dict[int, tf.Operation] = {}
    for op in sorted(trace.origins, key=tfcompat.op_id):
        stage = trace.origins[op].stage
        if effects(op).acts or (effects(op).varies and not effects(op).writes):
            tfcompat.set_control_inputs(op, [*op.control_inputs, *([last[stage]] if stage in last else [])])
            last[stage] = op
