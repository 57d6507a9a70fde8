"""Copies an op into the default graph."""

from typing import Any, Optional, Sequence

from pipestages import tfcompat
from pipestages.graph.effects import called_functions
from pipestages.tfcompat import NodeDef, tf


def copy_op(
    op: tf.Operation, inputs: Sequence[tf.Tensor], node: Optional[NodeDef] = None, shapes: Sequence[Any] = ()
) -> tf.Operation:
    """An op like `op` on these inputs, with outputs of the same shapes or of `shapes`. `node` is its edited form."""
    node = op.node_def if node is None else node
    for name in {"_class", "_output_shapes"} & set(node.attr):  # they name, and describe, the original's neighbours
        del node.attr[name]
    if op.graph is not tf.get_default_graph():
        _copy_functions(op.graph, node)
    made = tfcompat.create_op(node.op, list(inputs), node.name, dict(node.attr), original=op)
    for original, tensor in zip(op.outputs, made.outputs):
        tensor.set_shape(shapes[tensor.value_index] if shapes else original.shape)
        if tensor.dtype in (tf.resource, tf.variant):
            tfcompat.copy_handle_data(original, tensor)
    return made


def _copy_functions(source: tf.Graph, node: NodeDef) -> None:
    graph = tf.get_default_graph()
    for name in [node.op] + [function.name for function in called_functions(node)]:
        definition = tfcompat.function_definition(source, name)
        if definition is not None and tfcompat.function_definition(graph, name) is None:
            for inner in definition.node_def:
                _copy_functions(source, inner)
            tfcompat.add_function(graph, definition)
