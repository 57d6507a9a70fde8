"""Writes ops of a graph as a function that XLA must compile, and calls it."""

from typing import Dict, List, Mapping, Sequence

from pipestages import tfcompat
from pipestages.base import machine
from pipestages.tfcompat import FunctionDef, tf

_MUST_COMPILE = {"_XlaMustCompile": tf.AttrValue(b=True)}


def compiled_call(
    ops: Sequence[tf.Operation],
    arguments: Mapping[tf.Tensor, tf.Tensor],
    results: Sequence[tf.Tensor],
    waits: Sequence[tf.Operation],
) -> tf.Operation:
    """A call that runs `ops` and returns `results`. `arguments` maps each tensor that they take to its value."""
    graph = tf.get_default_graph()
    definition = _definition(ops, list(arguments), results)
    if tfcompat.function_definition(graph, definition.signature.name) is None:
        tfcompat.add_function(graph, definition)
    attributes = {
        "Tin": _types(list(arguments)),
        "Tout": _types(results),
        "f": tf.AttrValue(func=tf.NameAttrList(name=definition.signature.name)),
        **_MUST_COMPILE,
    }
    call = tfcompat.create_op("StatefulPartitionedCall", list(arguments.values()), "compiled", attributes)
    tfcompat.set_control_inputs(call, list(dict.fromkeys([*call.control_inputs, *waits])))
    for output, result in zip(call.outputs, results):
        output.set_shape(result.shape)
    return call


def _definition(ops: Sequence[tf.Operation], arguments: List[tf.Tensor], results: Sequence[tf.Tensor]) -> FunctionDef:
    """Named after its content, so that stages and replicas that are alike are compiled once."""
    definition, graph = FunctionDef(attr=_MUST_COMPILE), tf.get_default_graph()
    signature = definition.signature
    names = {op: f"{op.type}_{number}" for number, op in enumerate(ops)}
    references: Dict[tf.Tensor, str] = {}
    for number, tensor in enumerate(arguments):
        references[tensor] = signature.input_arg.add(name=f"in_{number}", type=tensor.dtype.as_datatype_enum).name
    nodes = [op.node_def for op in ops]
    for op, node in zip(ops, nodes):
        outputs = tfcompat.spread_arguments(tfcompat.op_definition(graph, op.type).output_arg, node)
        references.update((t, f"{names[op]}:{one.name}:{index}") for t, (one, index) in zip(op.outputs, outputs))
    for op, node in zip(ops, nodes):
        inputs = [references[t] for t in op.inputs] + sorted("^" + names[c] for c in op.control_inputs if c in names)
        attributes = {name: value for name, value in node.attr.items() if not name.startswith("_")}
        definition.node_def.add(name=names[op], op=op.type, input=inputs, attr=attributes)
        if tfcompat.op_definition(graph, op.type).is_stateful:
            signature.is_stateful = True
            signature.control_output.append(names[op])
            definition.control_ret[names[op]] = names[op]
    for number, tensor in enumerate(results):
        name = signature.output_arg.add(name=f"out_{number}", type=tensor.dtype.as_datatype_enum).name
        definition.ret[name] = references[tensor]
    signature.name = "compiled_" + machine.digest(definition.SerializeToString(deterministic=True))
    return definition


def _types(tensors: Sequence[tf.Tensor]) -> tf.AttrValue:
    return tf.AttrValue(list=tf.AttrValue.ListValue(type=[tensor.dtype.as_datatype_enum for tensor in tensors]))
