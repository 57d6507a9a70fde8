"""The allocation table: what each traced stage holds and sends."""

import weakref
from dataclasses import dataclass, replace
from typing import Any, Dict, List, Mapping, MutableMapping, Optional, Sequence, Set, Tuple

from pipestages.compose.assignment import Assignment
from pipestages.tfcompat import is_tensor, nest, tf


@dataclass(frozen=True)
class StageSummary:
    """One row of the allocation table.

    Attributes:
        stage: the stage's number, from 0.
        device: its logical device.
        layers: the names of its layers.
        variables: the trainable variables that the stage made. A tied one counts for its first stage only.
        parameters: how many numbers those hold.
        sends: the dtype and shape of each value that leaves the stage, as text.
    """

    stage: int
    device: int
    layers: Tuple[str, ...]
    variables: Tuple[str, ...]
    parameters: int
    sends: Mapping[str, str]


# Not a graph collection: those are exported with every checkpoint's meta graph, and must be protocol buffers.
_summaries: MutableMapping[tf.Graph, List[StageSummary]] = weakref.WeakKeyDictionary()


def allocation(graph: Optional[tf.Graph] = None) -> List[StageSummary]:
    """The allocation table of the stages that were last traced; empty if none were.

    Args:
        graph: the graph that they were traced in; None is the default graph.
    """
    return list(_summaries.get(graph or tf.get_default_graph(), ()))


def variable_names() -> Set[str]:
    return {variable.name for variable in tf.trainable_variables()}


def record_stage(assignment: Assignment, stage: int, known_variables: Set[str], sent: Mapping[str, Any]) -> None:
    made = [variable for variable in tf.trainable_variables() if variable.name not in known_variables]
    described = {name: [_describe(leaf) for leaf in nest.flatten(sent[name]) if is_tensor(leaf)] for name in sent}
    summary = StageSummary(
        stage=stage,
        device=assignment.devices[stage],
        layers=assignment.stages[stage],
        sends={name: ", ".join(tensors) for name, tensors in described.items() if tensors},
        **_holdings(made),
    )
    graph = _outermost_graph()
    _summaries[graph] = allocation(graph)[:stage] + [summary]


def record_spans(first_ops: Sequence[int]) -> None:
    """Correct the rows of stages that one call has traced, from how many ops the graph had at the start of each."""
    ops, graph = tf.get_default_graph().get_operations(), _outermost_graph()
    spans = zip(first_ops, [*first_ops[1:], len(ops)])
    stages = {op: stage for stage, (first, end) in enumerate(spans) for op in ops[first:end]}
    rows = allocation(graph)
    sends = [dict(row.sends) for row in rows]
    first_users: Dict[str, int] = {}
    for op, stage in stages.items():
        for tensor in op.inputs:
            if any(output.consumers() for output in op.outputs):  # an initializer is no use of its variable
                first_users.setdefault(tensor.op.name, stage)
            if stages.get(tensor.op, stage) < stage and tensor.dtype != tf.resource and tensor.op.type != "Const":
                sends[stages[tensor.op]][tensor.name] = _describe(tensor)
    held: List[List[tf.Variable]] = [[] for _ in rows]
    for variable in tf.trainable_variables():
        users = [first_users[name] for name in (_name(variable), _name(variable) + "/read") if name in first_users]
        if users:
            held[min(users)].append(variable)
    _summaries[graph] = [replace(row, sends=sends[row.stage], **_holdings(held[row.stage])) for row in rows]


def _holdings(variables: Sequence[tf.Variable]) -> Dict[str, Any]:
    parameters = sum(variable.shape.num_elements() or 0 for variable in variables)
    return {"variables": tuple(map(_name, variables)), "parameters": parameters}


def _name(variable: tf.Variable) -> str:
    return variable.name.rpartition(":")[0]


def _outermost_graph() -> tf.Graph:
    with tf.init_scope():  # on IPUs a stage is traced in a function graph of its own
        return tf.get_default_graph()


def _describe(tensor: tf.Tensor) -> str:
    sizes = ["..."] if tensor.shape.ndims is None else tensor.shape.as_list()
    return "{}[{}]".format(tensor.dtype.name, ",".join("?" if size is None else str(size) for size in sizes))
