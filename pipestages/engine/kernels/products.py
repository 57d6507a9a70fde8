"""Other ways to write a matrix product, which reach other kernels. Which is fastest depends on the processor.

A weight's gradient transposes its first operand. The routines that oneDNN and XLA pick for that can run at half speed.
"""

from typing import List

from pipestages import tfcompat
from pipestages.tfcompat import NodeDef, tf

_TRANSPOSES_FIRST = {"MatMul": "transpose_a", "BatchMatMulV2": "adj_x"}


def can_batch(op: tf.Operation) -> bool:
    return op.type == "MatMul" and op.outputs[0].dtype == tf.float32 and not tfcompat.onednn_is_off()


def make_batched(node: NodeDef) -> None:
    """oneDNN gives a MatMul to its BLAS routine, and a batch of one to its own matrix product."""
    node.op = "BatchMatMulV2"
    node.attr["adj_x"].b, node.attr["adj_y"].b = node.attr["transpose_a"].b, node.attr["transpose_b"].b
    for name in {"transpose_a", "transpose_b", "grad_a", "grad_b"} & set(node.attr):
        del node.attr[name]


def can_transpose(op: tf.Operation) -> bool:
    is_product = op.type in _TRANSPOSES_FIRST and op.outputs[0].dtype.is_floating
    return is_product and op.get_attr(_TRANSPOSES_FIRST[op.type]) and op.inputs[0].shape.rank is not None


def transpose_apart(op: tf.Operation, node: NodeDef, inputs: List[tf.Tensor], is_compiled: bool) -> List[tf.Tensor]:
    """Change `node`, which is to copy `op`, so that it takes a first operand that is already transposed."""
    *batch, rows, columns = range(op.inputs[0].shape.rank)
    node.attr[_TRANSPOSES_FIRST[op.type]].b = False
    first = tf.transpose(inputs[0], [*batch, columns, rows])
    if is_compiled:  # or XLA would put it back into the product
        types = tf.AttrValue(list=tf.AttrValue.ListValue(type=[first.dtype.as_datatype_enum]))
        first = tfcompat.create_op("XlaOptimizationBarrier", [first], "apart", {"T": types}).outputs[0]
    return [first, inputs[1]]
