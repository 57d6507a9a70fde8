"""Wraps stages for the vendor, to refuse what it would accept in silence and then compute otherwise."""

import contextlib
import dataclasses
from typing import Any, Iterator

from pipestages.core.spec import PipelineSpec, StageFunction
from pipestages.graph.effects import nodes_within
from pipestages.graphcore.losses import LeftLosses
from pipestages.portability.finding import listed, refuse
from pipestages.portability.values import output_findings, write_finding
from pipestages.tfcompat import tf

_WRITES = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp", "ResourceScatter", "ResourceStridedSlice")


def with_watched_stages(spec: PipelineSpec) -> PipelineSpec:
    losses, stages, training = LeftLosses(), [], spec.training
    for number, stage in enumerate(spec.stages):
        functions = (losses.watched(f"stage {number}", _watched(spec, number, one)) for one in stage.functions)
        stages.append(dataclasses.replace(stage, functions=tuple(functions)))
    if training and training.optimizer_function:
        watched = losses.watched("the optimizer_function", training.optimizer_function)
        training = dataclasses.replace(training, optimizer_function=watched)
    return dataclasses.replace(spec, stages=tuple(stages), training=training)


@contextlib.contextmanager
def refusing_writes(title: str) -> Iterator[None]:
    """The vendor raises nothing when code that runs for each micro-batch writes a variable; the result is undefined."""
    graph = tf.get_default_graph()
    first = len(graph.get_operations())
    yield
    initializers = {variable.initializer for variable in tf.global_variables() + tf.local_variables()}
    writes = [
        op.name
        for op in graph.get_operations()[first:]
        if any(tensor.dtype == tf.resource for tensor in op.inputs)
        and op not in initializers
        and any(node.op.startswith(_WRITES) for node in nodes_within(graph, op.node_def))
    ]
    refuse([write_finding(title, f"variables, in {listed(writes)}")] if writes else [])


def _watched(spec: PipelineSpec, number: int, function: StageFunction) -> StageFunction:
    title, is_last = f"stage {number}", number == len(spec.stages) - 1

    def stage(*arguments: Any, **keywords: Any) -> Any:
        with refusing_writes(title):
            outputs = function(*arguments, **keywords)
        refuse(output_findings(spec, title, is_last, outputs))
        return outputs

    return stage
