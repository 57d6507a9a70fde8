"""Writes ops of a graph as a function that XLA must compile, and calls it."""

from typing import List, Mapping, Sequence

from pipestages import tfcompat
from pipestages.graph.functions import add_by_content, always_run, define
from pipestages.tfcompat import FunctionDef, tf

_MUST_COMPILE = {"_XlaMustCompile": tf.AttrValue(b=True)}


def compiled_call(
    ops: Sequence[tf.Operation],
    arguments: Mapping[tf.Tensor, tf.Tensor],
    results: Sequence[tf.Tensor],
    waits: Sequence[tf.Operation],
) -> tf.Operation:
    """A call that runs `ops` and returns `results`. `arguments` maps each tensor that they take to its value."""
    name = add_by_content(_definition(ops, list(arguments), results), "compiled")
    attributes = {
        "Tin": _types(list(arguments)),
        "Tout": _types(results),
        "f": tf.AttrValue(func=tf.NameAttrList(name=name)),
        **_MUST_COMPILE,
    }
    call = tfcompat.create_op("StatefulPartitionedCall", list(arguments.values()), "compiled", attributes)
    tfcompat.set_control_inputs(call, list(dict.fromkeys([*call.control_inputs, *waits])))
    for output, result in zip(call.outputs, results):
        output.set_shape(result.shape)
    return call


def _definition(ops: Sequence[tf.Operation], arguments: List[tf.Tensor], results: Sequence[tf.Tensor]) -> FunctionDef:
    """It holds no name or device of the graph's, so that stages and replicas that are alike are compiled once."""
    names = {op: f"{op.type}_{number}" for number, op in enumerate(ops)}
    definition = define(names, arguments, results)
    definition.MergeFrom(FunctionDef(attr=_MUST_COMPILE))
    for op, node in zip(ops, definition.node_def):
        node.device = ""
        for name in [name for name in node.attr if name.startswith("_")]:
            del node.attr[name]
        if tfcompat.op_definition(op.graph, op.type).is_stateful:
            always_run(definition, node.name)
    return definition


def _types(tensors: Sequence[tf.Tensor]) -> tf.AttrValue:
    return tf.AttrValue(list=tf.AttrValue.ListValue(type=[tensor.dtype.as_datatype_enum for tensor in tensors]))
