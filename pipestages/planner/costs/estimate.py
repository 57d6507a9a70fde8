"""Layer costs from the shapes of the forward pass. Nothing runs, so it suits a model that this machine cannot hold."""

import functools
from typing import Any, Callable, Dict, List, Sequence, Set

import numpy as np

from pipestages import engine
from pipestages.core.plain import call_stages
from pipestages.graph.costs import BYTES_PER_SECOND, FLOPS, arithmetic
from pipestages.planner.costs.footprint import VIEWS, Footprint
from pipestages.planner.search.plans import Profile
from pipestages.tfcompat import nest, tf

_COPIES = 3  # a weight and two moments
_UPDATE_PASSES = 20
# The gradients of these need no forward value.
_LINEAR = {*VIEWS, "Add", "AddV2", "AddN", "Sub", "BiasAdd", "Transpose", "Mean", "Sum", "Cast", "Pad", "ConcatV2"}
_LINEAR |= {"Shape", "Slice", "StridedSlice", "Split", "Pack", "Unpack", "GatherV2", "AvgPool"}


def estimate(
    names: Sequence[str], stages: Sequence[Callable[..., Any]], inputs: Sequence[Any], dataset: tf.data.Dataset
) -> Profile:
    """Calls each stage once in the default graph, and counts it as one layer."""
    types, shapes = tf.data.get_output_types(dataset), tf.data.get_output_shapes(dataset)
    element = nest.map_structure(tf.placeholder, types, shapes)
    layer_of = _stage_of_each_op(stages, inputs, element)
    varying = {tensor.op for tensor in nest.flatten(element)}
    for op in layer_of:
        if op.type != "Shape" and any(tensor.op in varying for tensor in op.inputs):
            varying.add(op)
    return estimate_ops(names, layer_of, varying)


def estimate_ops(names: Sequence[str], layer_of: Dict[tf.Operation, int], varying: Set[tf.Operation]) -> Profile:
    """From the layer of each forward op, and those of the ops that run for each micro-batch."""
    footprint, forward = Footprint(layer_of, varying), np.zeros(len(names))
    weight_gradient = np.zeros(len(names))
    stashed: List[tf.Tensor] = []
    for op in varying.intersection(layer_of):
        moved = 0 if op.type in VIEWS else sum(map(footprint.size, (*op.inputs, *op.outputs)))
        forward[layer_of[op]] += arithmetic(op) / FLOPS + moved / BYTES_PER_SECOND
        weight_gradient[layer_of[op]] += 0 if all(t.op in varying for t in op.inputs) else arithmetic(op) / FLOPS
        stashed += [tensor for tensor in op.inputs if tensor.op in varying and op.type not in _LINEAR]
    layers = footprint.layers(names, list(zip(forward, 2 * forward, weight_gradient)), stashed, _COPIES)
    update = _UPDATE_PASSES * 4 * sum(layer.parameters for layer in layers) / BYTES_PER_SECOND
    return Profile(layers, update, footprint.ties, measured=False)


def _stage_of_each_op(stages: Sequence[Callable[..., Any]], inputs: Any, element: Any) -> Dict[tf.Operation, int]:
    """Calls the stages. A model with split points makes the ops of several stages in one call."""
    graph = tf.get_default_graph()
    layer_of: Dict[tf.Operation, int] = {}
    starts: List[int] = []
    context = engine.TraceContext(graph, 1, start_next_stage=lambda: starts.append(len(graph.get_operations())))

    def call(_layer: int, *arguments: Any, **keywords: Any) -> Any:
        starts[:] = [len(graph.get_operations())]
        with engine.tracing(context):
            outputs = stages[_layer](*arguments, **keywords)
        for ahead, first in enumerate(starts):
            layer_of.update(dict.fromkeys(graph.get_operations()[first:], _layer + ahead))
        return outputs

    call_stages([functools.partial(call, layer) for layer in range(len(stages))], inputs, element)
    return layer_of
