"""Writes out the branches of a conditional as ops beside it, where they can be analysed and copied like any others."""

from typing import Dict, List, NamedTuple, Sequence

from pipestages import tfcompat
from pipestages.graph.walking import in_order, sources
from pipestages.tfcompat import FunctionDef, NodeDef, tf


class Branch(NamedTuple):
    """`ops` are in an order in which they can run. Only their copies may run: nothing here asks the condition."""

    ops: List[tf.Operation]
    results: List[tf.Tensor]


def branches_of(conditional: tf.Operation) -> List[Branch]:
    """For an `If`, the branch for true and the one for false."""
    names = [conditional.get_attr(which).name for which in ("then_branch", "else_branch")]
    with tf.control_dependencies(None), tf.name_scope(conditional.name + "/"):
        definitions = [tfcompat.function_definition(conditional.graph, name) for name in names]
        return [_written_out(definition, list(conditional.inputs)[1:]) for definition in definitions]


def _written_out(definition: FunctionDef, arguments: Sequence[tf.Tensor]) -> Branch:
    signature = definition.signature
    tensors = {argument.name: tensor for argument, tensor in zip(signature.input_arg, arguments)}
    made: Dict[str, tf.Operation] = {}
    for node in _sorted(definition):
        inputs = [tensors[name] for name in node.input if not name.startswith("^")]
        waits = [made[name[1:]] for name in node.input if name.startswith("^") and name[1:] in made]
        attributes = {name: value for name, value in node.attr.items() if name not in ("_class", "_output_shapes")}
        with tf.control_dependencies(waits), tf.device(node.device):
            op = made[node.name] = tfcompat.create_op(node.op, inputs, node.name, attributes)
        outputs = tfcompat.spread_arguments(tfcompat.op_definition(op.graph, op.type).output_arg, op.node_def)
        tensors.update((f"{node.name}:{one.name}:{index}", t) for t, (one, index) in zip(op.outputs, outputs))
    results = [tensors[definition.ret[output.name]] for output in signature.output_arg]
    roots = [tensor.op for tensor in results] + [made[name] for name in definition.control_ret.values()]
    own = set(made.values())
    return Branch(in_order(own.intersection(roots), lambda op: [one for one in sources(op) if one in own]), results)


def _sorted(definition: FunctionDef) -> List[NodeDef]:
    waiting = {node.name: node for node in definition.node_def}
    order: List[NodeDef] = []
    pending = list(reversed(list(waiting)))
    while pending:
        node = waiting.get(pending[-1])
        needs = [text.lstrip("^").partition(":")[0] for text in node.input] if node else []
        if any(name in waiting for name in needs):
            pending += [name for name in needs if name in waiting]
        elif waiting.pop(pending.pop(), None):
            order.append(node)
    return order
