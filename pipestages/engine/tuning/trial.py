"""Runs a pipeline's micro-batches in a graph and a session of their own, on made-up weights and data.

The segments, the schedule, the channels and the threads are the real ones. Nothing of the user's is read or written:
an op with any effect beyond variables is left out, and made-up values stand for its results.
"""

import time
from typing import Any, Dict, List, Sequence

from pipestages import tfcompat
from pipestages.engine.analyse.dataflow import Dataflow, Rate
from pipestages.engine.buffers.feeds import Reader
from pipestages.engine.devices.variables import place_ops
from pipestages.engine.lower.copier import Copier
from pipestages.engine.lower.lowering import Analysis, Counts, Lowering
from pipestages.engine.tuning.sessions import SessionNeeds, configure_session
from pipestages.graph.device_names import worker_of
from pipestages.graph.effects import called_functions
from pipestages.graph.storage import RawVariable, held_by
from pipestages.graph.types import Dependency
from pipestages.tfcompat import tf


class CannotImitate(Exception):
    """A tensor has no shape or dtype from which to make up a value."""


class Trial:
    def __init__(self, analysis: Analysis, count: int, needs: SessionNeeds, target: str) -> None:
        self.kernels = kernels = needs.kernels
        with tf.Graph().as_default() as graph, tf.name_scope("trial"), tfcompat.control_flow_version(1):
            imitations = _Imitations(analysis.flow)
            readers = [imitations] if analysis.flow.trace.elements else []
            self._step = Lowering(analysis, Counts(count, 1), kernels).without_update(imitations.copier, readers)
            place_ops(graph.get_operations(), analysis.placement)
        self._session = tf.Session(target, graph, configure_session(tf.ConfigProto(), [needs], remote=bool(target)))
        self._session.run(imitations.initializers)

    def seconds(self) -> float:
        start = time.perf_counter()
        self._session.run(self._step)
        return time.perf_counter() - start

    def close(self) -> None:
        self._session.close()


class _Imitations(Reader):
    """Made-up values for the tensors that come from outside the step. It also serves as the infeed's reader."""

    device = ""

    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow
        self._values: Dict[tf.Tensor, tf.Tensor] = {}
        self.initializers: List[tf.Operation] = []

    def copier(self, *arguments: Any) -> Copier:
        copier = _TrialCopier(*arguments)
        copier.imitations = self
        return copier

    def next_element(self) -> List[tf.Tensor]:
        return [self.of(tensor) for tensor in self._flow.trace.elements]

    def of(self, tensor: tf.Tensor) -> tf.Tensor:
        if tensor not in self._values:
            with tf.init_scope(), tf.device(None):
                self._values[tensor] = self._make(tensor)
        return self._values[tensor]

    def _make(self, tensor: tf.Tensor) -> tf.Tensor:
        op = tensor.op
        if op.type == "VarHandleOp":
            like = held_by(op)
            return self._variable(like.dtype, like.shape, op.device).handle
        if tensor.dtype == tf.variant:  # what a conditional keeps for its gradient, which is left out too
            return tf.raw_ops.OptionalNone()
        known = None if tensor.dtype.is_floating else tf.get_static_value(tensor)
        if known is not None:
            return tf.constant(known, tensor.dtype)
        # From a variable, or TensorFlow would fold what is computed from it.
        value = self._variable(tensor.dtype.base_dtype, tensor.shape, op.device if worker_of(op.device) else "").read()
        value.set_shape(tensor.shape)
        return value

    def _variable(self, dtype: tf.DType, shape: tf.TensorShape, device: str) -> RawVariable:
        if not shape.is_fully_defined() or dtype == tf.resource:
            raise CannotImitate
        variable = RawVariable("imitation", dtype, shape, device)
        # Zero is a valid index and label. Floats differ, so that they lie on pages of their own, as real ones do.
        with tf.device(device):
            value = tf.cast(tf.random.uniform(shape, 0.0, 0.01), dtype) if dtype.is_floating else tf.zeros(shape, dtype)
        self.initializers.append(variable.assign(value))
        return variable


class _TrialCopier(Copier):
    imitations: _Imitations

    def value(self, tensor: tf.Tensor) -> tf.Tensor:
        if self._parent is None and not self.has(tensor) and self._flow.rates.get(tensor.op, Rate.RUN) is Rate.RUN:
            return self.imitations.of(tensor)
        return super().value(tensor)

    def copy(self, op: tf.Operation, after: Sequence[Dependency] = ()) -> None:
        effects = self._flow.effects(op)
        calls = any(called_functions(op.node_def)) or tfcompat.function_definition(op.graph, op.type) is not None
        reads_outside = op.type.startswith("PyFunc") or (effects.varies and not effects.writes)
        if not (effects.acts or calls or reads_outside):
            return super().copy(op, after)
        # It still waits for its inputs, which would otherwise not be computed.
        inputs = self.values(tensor for tensor in op.inputs if tensor.dtype not in (tf.resource, tf.variant))
        with tf.control_dependencies([*inputs, *after]):
            self.copies[op] = tf.no_op()
            used = [tensor for tensor in op.outputs if tensor.consumers()]
            self.bind(used, [tf.identity(self.imitations.of(tensor)) for tensor in used])
