"""What each stage turned out to hold, as data for the allocation table."""

import weakref
from dataclasses import dataclass
from typing import Any, List, Mapping, MutableMapping, Optional, Set, Tuple

from pipestages.compose.assignment import Assignment
from pipestages.tfcompat import is_tensor, nest, tf


@dataclass(frozen=True)
class StageSummary:
    """One row of the allocation table.

    Attributes:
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
    """The stages that were last traced in `graph` (by default, the default graph); empty if none were."""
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
        variables=tuple(variable.name.rpartition(":")[0] for variable in made),
        parameters=sum(variable.shape.num_elements() or 0 for variable in made),
        sends={name: ", ".join(tensors) for name, tensors in described.items() if tensors},
    )
    with tf.init_scope():  # a stage is traced in a function graph of its own
        graph = tf.get_default_graph()
    _summaries[graph] = allocation(graph)[:stage] + [summary]


def _describe(tensor: tf.Tensor) -> str:
    sizes = ["..."] if tensor.shape.ndims is None else tensor.shape.as_list()
    return "{}[{}]".format(tensor.dtype.name, ",".join("?" if size is None else str(size) for size in sizes))
