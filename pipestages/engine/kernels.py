"""Chooses which ops XLA compiles."""

from typing import Dict, Optional

from pipestages import tfcompat
from pipestages.engine.dataflow import Dataflow
from pipestages.engine.effects import PURE, called_functions
from pipestages.engine.segments import Segment
from pipestages.engine.storage import unique_name
from pipestages.notices import report_once
from pipestages.tfcompat import tf

# XLA clamps a bad index or label where TensorFlow raises, and compiling must not change what a program does.
_VALIDATING = ("Gather", "Scatter", "Sparse", "Segment", "EnsureShape", "InTopK", "Bincount", "TensorList", "Optional")
_CONTRACTIONS = ("MatMul", "Conv", "Einsum", "FusedBatchNorm", "Pool", "BiasAdd")
_WORTH_FUSING = 1 << 15  # elements; on smaller tensors, launching a compiled cluster costs more than it saves


class Kernels:
    """`jit=True` compiles all that it safely can, and None only what is known to gain."""

    def __init__(self, flow: Dataflow, jit: Optional[bool]) -> None:
        self._flow, self._jit = flow, jit
        if jit is None and tfcompat.onednn_is_off():
            report_once(
                "TensorFlow was loaded without its oneDNN kernels, so pipelines use XLA where it helps instead. For full "
                "speed import pipestages before TensorFlow, or set TF_ENABLE_ONEDNN_OPTS=1."
            )

    def attributes(self, segment: Segment) -> Dict[tf.Operation, Dict[str, tf.AttrValue]]:
        """The attributes that make TensorFlow cluster and compile the chosen ops of `segment`."""
        ops = [op for op in segment.ops if self._is_safe(op)]
        if self._jit is None:
            ops = [op for op in ops if _gains(op)] if tfcompat.IS_TF1 or tfcompat.onednn_is_off() else []
        scope = tf.AttrValue(s=unique_name("cluster").encode())
        return {op: {"_XlaCompile": tf.AttrValue(b=True), "_XlaScope": scope} for op in ops if self._jit is not False}

    def _is_safe(self, op: tf.Operation) -> bool:
        calls = any(called_functions(op.node_def))
        return self._flow.effects(op) == PURE and not calls and not any(word in op.type for word in _VALIDATING)


def _gains(op: tf.Operation) -> bool:
    """Element-wise ops on large tensors of fixed shape gain from fusion. Contractions have better kernels outside XLA."""
    shapes = [tensor.shape for tensor in (*op.inputs, *op.outputs)]
    if any(word in op.type for word in _CONTRACTIONS) or not all(shape.is_fully_defined() for shape in shapes):
        return False
    return any(shape.num_elements() >= _WORTH_FUSING for shape in shapes)
