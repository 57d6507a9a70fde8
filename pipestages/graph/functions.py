"""Gives a conditional, a loop or a call its own edited copies of the functions that it runs."""

from typing import Callable, Sequence

from pipestages import tfcompat
from pipestages.graph.device_names import on_any_worker
from pipestages.graph.effects import called_functions
from pipestages.graph.storage import unique_name
from pipestages.tfcompat import FunctionDef, NodeDef, tf

Edit = Callable[[FunctionDef], None]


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
    with tf.name_scope(None):
        definition.signature.name = unique_name(name + "_copy")
    for edit in edits:
        edit(definition)
    for node in sorted(definition.node_def, key=lambda node: node.name):
        edit_calls(node, *edits)
    tfcompat.add_function(graph, definition)
    return definition.signature.name
