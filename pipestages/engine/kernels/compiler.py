"""Carries out a choice of `Kernels` while a pipeline is lowered."""

import contextlib
from typing import Dict, Iterator, List, Optional, Sequence, Set

from pipestages import tfcompat
from pipestages.base.notices import report_once
from pipestages.core.kernels import Kernels
from pipestages.core.spec import PipelineSpec
from pipestages.engine.analyse.dataflow import Dataflow
from pipestages.engine.kernels import operations
from pipestages.engine.kernels.clustering import WORTH_FUSING, Attributes, cluster_attributes
from pipestages.engine.kernels.outlining import Outliner
from pipestages.graph.storage import held_by
from pipestages.tfcompat import tf


class Compiler:
    """
    Attributes:
        compiled: the traced ops whose copies go into compiled functions.
    """

    def __init__(self, flow: Dataflow, spec: PipelineSpec, kernels: Kernels) -> None:
        self.kernels, self._flow = kernels, flow
        self._with_varying_shapes = bool(spec.jit) and not spec.dynamic_shapes
        self.compiled: Set[tf.Operation] = set()
        if kernels.xla != "none" and tfcompat.COMPILES_FUNCTIONS:
            # A dataset's `batch` leaves the first dimension open for the last micro-batch alone.
            is_batched = spec.infeed is not None and spec.infeed.native.is_batched
            steady = {tensor for tensor in flow.trace.elements if is_batched and tensor.shape[1:].is_fully_defined()}
            self.compiled = operations.compilable_ops(flow, self._with_varying_shapes, steady)
        left = [op for op in flow.ops if op.type in operations.CONTRACTIONS and op not in self.compiled]
        if kernels.xla == "all" and self.compiled and any(not op.outputs[0].shape.is_fully_defined() for op in left):
            report_once("Ops whose shapes vary are not compiled. Give the data fixed shapes, or set jit=True.")
        if kernels.xla == "elementwise":
            kept = {*operations.CONTRACTIONS, *operations.INDEXED, *operations.VARIABLE_ACCESSES, "RandomUniform"}
            self.compiled = {op for op in self.compiled if op.type not in kept}

    @contextlib.contextmanager
    def region(self, ops: Sequence[tf.Operation] = (), gate: Optional[tf.Operation] = None) -> Iterator["Region"]:
        """The scope in which to lower a segment's `ops`, or without any a step's own."""
        xla, varying = str(self.kernels.xla), self._with_varying_shapes
        marked = {} if tfcompat.COMPILES_FUNCTIONS else cluster_attributes(self._flow, list(ops), xla, varying)
        others = {"_XlaCompile": tf.AttrValue(b=False)} if marked else {}
        with tfcompat.attribute_scope(tf.get_default_graph(), others):
            yield Region(self, marked, gate)


class Region:
    """Collects the lowered ops that may be compiled, and at the end replaces them with calls.

    Attributes:
        attributes: to add to the copies of these traced ops.
        gate: an op that runs only when the segment is to, and that every call has to wait for.
    """

    def __init__(self, compiler: Compiler, attributes: Attributes, gate: Optional[tf.Operation]) -> None:
        self.gate = gate
        self.kernels, self.compiled, self.attributes = compiler.kernels, compiler.compiled, attributes
        self._graph = tf.get_default_graph()
        self._first, self._context = self._graph.version + 1, tfcompat.control_flow_context(self._graph)
        self._spans: List[range] = []
        self.is_compiling = False

    @contextlib.contextmanager
    def compiling(self, allowed: bool = True) -> Iterator[None]:
        """The ops made inside may be compiled."""
        first, before = self._graph.version, self.is_compiling
        self.is_compiling = allowed and bool(self.compiled)
        yield
        self._spans += [range(first, self._graph.version)] if self.is_compiling else []
        self.is_compiling = before

    def finish(self, ends: List[tf.Operation]) -> None:
        """Compile what `ends` need, which must not be compiled themselves."""
        if not self._spans:
            return
        every, is_whole = self._graph.get_operations(), self.kernels.xla == "all"
        candidates: Dict[tf.Operation, str] = {}
        for op in (every[number] for span in self._spans for number in span):
            device = _device_of(op)
            is_here = tfcompat.control_flow_context(op) is self._context
            is_wanted = is_whole or op.type not in operations.VARIABLE_ACCESSES
            if is_here and is_wanted and device is not None and operations.has_xla_form(op):
                candidates[op] = device
        is_worth = _has_work if is_whole else _gains_from_fusion
        Outliner(ends, self._first, candidates, shares_views=not is_whole).run(is_worth, self.gate)


def _device_of(op: tf.Operation) -> Optional[str]:
    """Where a function with `op` has to run. None if its variable might end up elsewhere, out of XLA's reach."""
    handles = [tfcompat.outside_loops(tensor) for tensor in op.inputs if tensor.dtype == tf.resource]
    if not handles:
        return op.device
    if op.type not in operations.VARIABLE_ACCESSES or any(handle.op.type != "VarHandleOp" for handle in handles):
        return None
    device = handles[0].device
    return device if op.device in ("", device) and all(_is_in_reach(handle.op, device) for handle in handles) else None


def _is_in_reach(variable: tf.Operation, device: str) -> bool:
    like = held_by(variable)  # TensorFlow keeps variables of other dtypes than floats on the host, or may
    return like.dtype.is_floating and like.shape.is_fully_defined() and variable.device == device


def _has_work(ops: List[tf.Operation]) -> bool:
    return any(op.type not in operations.VIEWS and op.type != "NoOp" for op in ops)


def _gains_from_fusion(ops: List[tf.Operation]) -> bool:
    tensors = [[*op.inputs, *op.outputs] for op in ops]
    return sum(any((t.shape.num_elements() or 0) >= WORTH_FUSING for t in own) for own in tensors) > 1
