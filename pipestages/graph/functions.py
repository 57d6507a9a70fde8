"""Writes ops as a function, and gives a conditional, a loop or a call edited copies of the functions that it runs."""

from typing import Callable, Dict, Mapping, Sequence

from pipestages import tfcompat
from pipestages.base.machine import digest
from pipestages.graph.device_names import on_any_worker
from pipestages.graph.effects import called_functions
from pipestages.tfcompat import FunctionDef, NodeDef, tf

Edit = Callable[[FunctionDef], None]


def define(
    names: Mapping[tf.Operation, str], arguments: Sequence[tf.Tensor], results: Sequence[tf.Tensor]
) -> FunctionDef:
    """A function, as yet without a name, whose nodes are the ops in `names`. Edges from other ops must be arguments."""
    definition = FunctionDef()
    signature = definition.signature
    references: Dict[tf.Tensor, str] = {}
    for number, tensor in enumerate(arguments):
        references[tensor] = signature.input_arg.add(name=f"in_{number}", type=tensor.dtype.as_datatype_enum).name
    nodes = {op: op.node_def for op in names}
    for op, node in nodes.items():
        outputs = tfcompat.spread_arguments(tfcompat.op_definition(op.graph, op.type).output_arg, node)
        references.update((t, f"{names[op]}:{one.name}:{index}") for t, (one, index) in zip(op.outputs, outputs))
    for op, node in nodes.items():
        inputs = [references[t] for t in op.inputs] + sorted("^" + names[c] for c in op.control_inputs if c in names)
        definition.node_def.add(name=names[op], op=op.type, input=inputs, device=op.device, attr=dict(node.attr))
    for number, tensor in enumerate(results):
        name = signature.output_arg.add(name=f"out_{number}", type=tensor.dtype.as_datatype_enum).name
        definition.ret[name] = references[tensor]
    return definition


def always_run(definition: FunctionDef, name: str) -> None:
    """Have the node with this name run at each call, although no result needs it."""
    definition.signature.is_stateful = True
    definition.signature.control_output.append(name)
    definition.control_ret[name] = name


def add_by_content(definition: FunctionDef, prefix: str) -> str:
    """Add a function to the default graph, and return its name, which only a function just like it has.

    So stages that are alike share one, and the functions of several graphs can meet in the eager runtime.
    """
    graph = tf.get_default_graph()
    name = definition.signature.name = f"{prefix}_{digest(definition.SerializeToString(deterministic=True))}"
    if tfcompat.function_definition(graph, name) is None:
        tfcompat.add_function(graph, definition)
    return name


def edit_calls(node: NodeDef, *edits: Edit) -> None:
    """Point `node` at copies of its functions that `edits` have changed, at any depth, in a fixed order."""
    for function in called_functions(node):
        function.name = _edited(function.name, edits)
    node.op = _edited(node.op, edits)  # an op may also be a call by its type


def name_under(scope: str) -> Edit:
    """TensorFlow reports an error in a function under the node's name there, which would say nothing of the stage."""

    def edit(definition: FunctionDef) -> None:
        arguments = {argument.name for argument in definition.signature.input_arg}

        def renamed(reference: str) -> str:
            name = reference.lstrip("^")
            return reference if name in arguments else reference.replace(name, f"{scope}/{name}")

        for node in definition.node_def:
            node.name, node.input[:] = renamed(node.name), [renamed(reference) for reference in node.input]
            node.ClearField("experimental_debug_info")
            if "_class" in node.attr:
                del node.attr["_class"]
        for results in (definition.ret, definition.control_ret):
            results.update({name: renamed(reference) for name, reference in results.items()})

    return edit


def follow_caller(stage_devices: Sequence[str]) -> Edit:
    """A function's nodes remember the device that they were traced on, and every replica would run them there."""

    def edit(definition: FunctionDef) -> None:
        for node in definition.node_def:
            node.device = "" if node.device in stage_devices else on_any_worker(node.device)

    return edit


def _edited(name: str, edits: Sequence[Edit]) -> str:
    graph = tf.get_default_graph()
    original = tfcompat.function_definition(graph, name)
    if original is None:
        return name
    definition = FunctionDef()
    definition.CopyFrom(original)
    for edit in edits:
        edit(definition)
    for node in sorted(definition.node_def, key=lambda node: node.name):
        edit_calls(node, *edits)
    return add_by_content(definition, name)
