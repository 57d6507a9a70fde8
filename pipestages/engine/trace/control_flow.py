"""Gives the gradients of a traced conditional or loop the None that version 1 control flow would.

Stages are traced with version 2, whose gradient is zeros for an input that cannot reach the loss. An optimizer would
decay a weight that is frozen inside a loop, where the user's plain graph leaves it alone.
"""

from typing import Any, List, Optional, Set

from pipestages import tfcompat
from pipestages.graph.effects import LOOPS
from pipestages.graph.walking import differentiable_ancestors
from pipestages.tfcompat import tf

_FUNCTIONS = {**dict.fromkeys(("If", "StatelessIf"), ("then_branch", "else_branch")), **dict.fromkeys(LOOPS, ("body",))}
_CUT_OFF = "_pipestages_cut_off"


def keep_none_gradients(loss: tf.Tensor) -> None:
    reached = set() if tf.control_flow_v2_enabled() else differentiable_ancestors([loss])
    for op in {tensor.op for tensor in reached if tensor.op.type in _FUNCTIONS}:
        outputs = {tensor.value_index for tensor in op.outputs if tensor in reached}
        used = {index for name in _FUNCTIONS[op.type] for index in _inputs_behind(op, name, outputs)}
        cut_off = tf.AttrValue.ListValue(i=sorted(set(range(len(op.inputs))) - used))
        tfcompat.set_attribute(op, _CUT_OFF, tf.AttrValue(list=cut_off))
        tfcompat.set_attribute(op, "_gradient_op_type", tf.AttrValue(s=b"PipestagesControlFlow"))


def _inputs_behind(op: tf.Operation, function: str, outputs: Set[int]) -> Set[int]:
    definition = tfcompat.function_definition(op.graph, op.get_attr(function).name)
    assert definition is not None
    arguments = [argument.name for argument in definition.signature.input_arg]
    results = [definition.ret[result.name] for result in definition.signature.output_arg]
    sources = {node.name: node.input for node in definition.node_def if node.op != "StopGradient"}
    pending, seen = [results[index] for index in outputs], set()
    if op.type in LOOPS:  # an argument is the input, or what the last iteration returned
        sources.update((argument, [result]) for argument, result in zip(arguments, results))
        pending += [arguments[index] for index in outputs]
    while pending:
        name = pending.pop().partition(":")[0]
        pending += [] if name in seen else sources.get(name, [])
        seen.add(name)
    return {index + (op.type not in LOOPS) for index, argument in enumerate(arguments) if argument in seen}


@tf.RegisterGradient("PipestagesControlFlow")
def _gradient(op: tf.Operation, *gradients: Any) -> List[Optional[tf.Tensor]]:
    cut_off = set(op.node_def.attr[_CUT_OFF].list.i)
    results = tfcompat.registered_gradient(op.type)(op, *gradients)
    return [None if index in cut_off else result for index, result in enumerate(results)]
