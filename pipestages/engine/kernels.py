"""Chooses which ops XLA compiles."""

import contextlib
from typing import Dict, Iterator, List

from pipestages import tfcompat
from pipestages.engine.dataflow import Dataflow
from pipestages.engine.effects import PURE, called_functions
from pipestages.engine.segments import Segment
from pipestages.engine.storage import unique_name
from pipestages.notices import report_once
from pipestages.spec import PipelineSpec
from pipestages.tfcompat import tf

Attributes = Dict[tf.Operation, Dict[str, tf.AttrValue]]

# XLA clamps a bad index or label where TensorFlow raises, and compiling must not change what a program does.
_VALIDATING = ("Gather", "Scatter", "Sparse", "Segment", "EnsureShape", "InTopK", "Bincount", "TensorList", "Optional")
_DIVIDING = ("Div", "Mod", "Pow")  # of integers, by zero
_CONTRACTIONS = ("MatMul", "Conv", "Einsum", "FusedBatchNorm", "Pool", "BiasAdd")
_WORTH_FUSING = 1 << 15  # elements; on smaller tensors, launching a compiled cluster costs more than it saves


class Kernels:
    """`jit=True` compiles all that it safely can, and None only what is known to gain."""

    def __init__(self, flow: Dataflow, spec: PipelineSpec) -> None:
        self._flow, self._jit, self._dynamic_shapes = flow, spec.jit, spec.dynamic_shapes
        if spec.jit is None and tfcompat.onednn_is_off():
            report_once(
                "TensorFlow was loaded without its oneDNN kernels, so pipelines use XLA where it helps instead. "
                "For full speed import pipestages before TensorFlow, or set TF_ENABLE_ONEDNN_OPTS=1."
            )

    @contextlib.contextmanager
    def scope(self, segment: Segment) -> Iterator[Attributes]:
        """Give the attributes that have the chosen ops compiled, and keep all other ops out of their clusters."""
        cluster = {"_XlaCompile": tf.AttrValue(b=True), "_XlaScope": tf.AttrValue(s=unique_name("cluster").encode())}
        attributes = dict.fromkeys(self._chosen(segment), cluster)
        others = {"_XlaCompile": tf.AttrValue(b=False)} if attributes else {}
        with tfcompat.attribute_scope(tf.get_default_graph(), others):
            yield attributes

    def _chosen(self, segment: Segment) -> List[tf.Operation]:
        if self._jit is False or (self._jit is None and not tfcompat.IS_TF1 and not tfcompat.onednn_is_off()):
            return []
        ops = [op for op in segment.ops if self._is_safe(op)]
        if self._dynamic_shapes or not self._jit:  # XLA compiles once for each shape that it meets
            ops = [op for op in ops if _has_fixed_shapes(op)]
        if self._jit:
            return ops
        # Element-wise ops gain from fusion; contractions have better kernels outside XLA.
        ops = [op for op in ops if not any(word in op.type for word in _CONTRACTIONS)]
        return ops if any(t.shape.num_elements() >= _WORTH_FUSING for op in ops for t in op.outputs) else []

    def _is_safe(self, op: tf.Operation) -> bool:
        is_whole = any(tensor.dtype.is_integer for tensor in op.outputs)
        validates = any(word in op.type for word in _VALIDATING + (_DIVIDING if is_whole else ()))
        return self._flow.effects(op) == PURE and not validates and not any(called_functions(op.node_def))


def _has_fixed_shapes(op: tf.Operation) -> bool:
    return all(tensor.shape.is_fully_defined() for tensor in (*op.inputs, *op.outputs))
