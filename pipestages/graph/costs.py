"""Estimates of an op's arithmetic and bytes, from its shapes alone. An unknown dimension counts as 1."""

from typing import List, Optional, Sequence

import numpy as np

from pipestages.tfcompat import tf

FLOPS, BYTES_PER_SECOND = 1e11, 2e10  # a nominal CPU core


def arithmetic(op: tf.Operation) -> float:
    """The multiplications and additions of a matrix product or a convolution."""
    if op.type.startswith(("MatMul", "BatchMatMul")):
        transposed = op.get_attr("transpose_a" if op.type == "MatMul" else "adj_x")
        summed = dimensions(op.inputs[0])[-2:][0 if transposed else -1]
    elif op.type in ("Conv2D", "Conv3D"):
        summed = int(np.prod(dimensions(op.inputs[1])[:-1]))
    elif op.type in ("Conv2DBackpropInput", "Conv2DBackpropFilter"):
        kernel = op.inputs[1] if op.type == "Conv2DBackpropInput" else op.outputs[0]
        return 2.0 * np.prod(dimensions(op.inputs[2]) + dimensions(kernel)[:-1], dtype=float)
    else:
        return 0.0
    return 2.0 * summed * np.prod(dimensions(op.outputs[0]), dtype=float)


def size(tensor: tf.Tensor, shape: Optional[Sequence[int]] = None) -> int:
    """In bytes, with `shape` if a run has shown it. Strings and handles count as nothing."""
    is_plain = tensor.dtype.is_floating or tensor.dtype.is_integer or tensor.dtype.is_bool
    return int(np.prod(shape or dimensions(tensor), dtype=float)) * tensor.dtype.size if is_plain else 0


def dimensions(tensor: tf.Tensor) -> List[int]:
    return [length or 1 for length in tensor.shape.as_list()] if tensor.shape.ndims else [1]
