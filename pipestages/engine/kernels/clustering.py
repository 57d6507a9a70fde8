"""Compiling before TensorFlow 2.15: ops are marked, and TensorFlow makes clusters of them."""

from typing import Dict, List

from pipestages.engine.analyse.dataflow import Dataflow
from pipestages.graph.effects import PURE, called_functions
from pipestages.graph.storage import unique_name
from pipestages.tfcompat import tf

Attributes = Dict[tf.Operation, Dict[str, tf.AttrValue]]

# XLA clamps a bad index or label where TensorFlow raises, and compiling must not change what a program does.
_VALIDATING = ("Gather", "Scatter", "Sparse", "Segment", "EnsureShape", "InTopK", "Bincount", "TensorList", "Optional")
_DIVIDING = ("Div", "Mod", "Pow")  # of integers, by zero
_CONTRACTIONS = ("MatMul", "Conv", "Einsum", "FusedBatchNorm", "Pool", "BiasAdd")
WORTH_FUSING = 1 << 15  # elements; on smaller tensors, launching compiled code costs more than it saves


def cluster_attributes(flow: Dataflow, ops: List[tf.Operation], xla: str, with_varying_shapes: bool) -> Attributes:
    """The attributes that put the segment's chosen ops into one cluster."""
    cluster = {"_XlaCompile": tf.AttrValue(b=True), "_XlaScope": tf.AttrValue(s=unique_name("cluster").encode())}
    ops = [op for op in ops if _is_safe(flow, op) and (with_varying_shapes or _has_fixed_shapes(op))]
    return dict.fromkeys(ops if xla == "all" else _elementwise(ops) if xla == "elementwise" else [], cluster)


def _elementwise(ops: List[tf.Operation]) -> List[tf.Operation]:
    ops = [op for op in ops if not any(word in op.type for word in _CONTRACTIONS)]
    return ops if any(t.shape.num_elements() >= WORTH_FUSING for op in ops for t in op.outputs) else []


def _is_safe(flow: Dataflow, op: tf.Operation) -> bool:
    is_whole = any(tensor.dtype.is_integer for tensor in op.outputs)
    validates = any(word in op.type for word in _VALIDATING + (_DIVIDING if is_whole else ()))
    return flow.effects(op) == PURE and not validates and not any(called_functions(op.node_def))


def _has_fixed_shapes(op: tf.Operation) -> bool:
    return all(tensor.shape.is_fully_defined() for tensor in (*op.inputs, *op.outputs))
