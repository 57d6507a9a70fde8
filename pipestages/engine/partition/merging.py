"""Takes the weight gradients of several micro-batches as one larger product.

A weight's gradient sums over the rows of a micro-batch, so the rows of several can be joined first. That copies the
operands once, and saves writing and accumulating a whole gradient for each micro-batch.
"""

from typing import List

from pipestages.base.notices import report_once
from pipestages.engine.analyse.dataflow import Dataflow
from pipestages.engine.partition.segments import Partition
from pipestages.tfcompat import tf

# For each kind of op: the inputs that have the rows, and how many times the gradient's size they may be. A convolution
# also rearranges its whole filter at each call, so it gains from larger operands than a matrix product does.
_PRODUCTS = {"MatMul": ((0, 1), 1), "Conv2DBackpropFilter": ((0, 2), 4)}


def set_products_aside(flow: Dataflow, partition: Partition, separate_sums: bool) -> None:
    """Move the products that gain from merging out of their segments' ops, and into `merged`."""
    if flow.trace.loss_weight is not None or separate_sums:
        cause = "replicas that share a device keep separate sums" if separate_sums else "there is a loss_weight"
        return report_once(f"merge_weight_gradients has no effect here: {cause}.")
    needed = {need for op in flow.ops for need in flow.needs(op)}
    results = [tensor.op for segment in partition.segments.values() for tensor in segment.results()]
    for segment in partition.segments.values():
        for partial in segment.partials:
            for op in (term.values.op for term in partial.terms if term.rows is None):
                if _gains(op) and op not in needed and results.count(op) == 1 and op in segment.ops:
                    segment.merged[op] = partial
        segment.ops = [op for op in segment.ops if op not in segment.merged]
    if not any(segment.merged for segment in partition.segments.values()):
        report_once(
            "merge_weight_gradients has no effect here: no weight is large beside its micro-batch, with a gradient "
            "that is a float32 or float64 product of fixed shape."
        )


def _gains(op: tf.Operation) -> bool:
    if op.type not in _PRODUCTS or op.outputs[0].dtype not in (tf.float32, tf.float64):
        return False
    if op.type == "MatMul" and (not op.get_attr("transpose_a") or op.get_attr("transpose_b")):
        return False
    if op.type != "MatMul" and tf.get_static_value(op.inputs[1]) is None:
        return False
    sizes = [tensor.shape.num_elements() for tensor in (op.outputs[0], *row_operands(op))]
    return None not in sizes and sum(sizes[1:]) <= _PRODUCTS[op.type][1] * sizes[0]


def row_operands(op: tf.Operation) -> List[tf.Tensor]:
    return [op.inputs[index] for index in _PRODUCTS[op.type][0]]
