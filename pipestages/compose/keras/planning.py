"""The parts of a Keras model that the planner may cut between."""

from typing import Any, List

import numpy as np

from pipestages.compose.keras.stages import Cuts, Division, assigned
from pipestages.compose.keras.structure import Structure, call_name
from pipestages.compose.keras.watching import LayerCall, Watch
from pipestages.eager.batches import Batch, filled
from pipestages.errors import UserError
from pipestages.tfcompat import tf
from pipestages.tfcompat.tracing_graph import TracingGraph


def finest_division(structure: Structure, batch: Batch, devices: int) -> Division:
    """A stage for each layer. A nested model is opened up, and so is a layer with over half a device's weights."""
    paths, model = structure.paths(), structure.model
    outermost = _watched_call(structure, batch, [layer for _, layer in paths.values()]).calls
    large = _size(model) / (2 * devices)

    def parts(calls: List[LayerCall]) -> List[LayerCall]:
        found = []
        for call in calls:
            is_large = isinstance(call.layer, structure.keras.api.Model) or _size(call.layer) > large
            found += parts(call.inner) if is_large and call.inner else [call]
        return found

    calls = parts(outermost)
    if structure.is_graph and list(map(id, calls)) == list(map(id, outermost)):
        return assigned(structure, list(range(len(structure.calls))))
    names = [call_name(paths[id(call.layer)][0], call.use) for call in calls]
    names = [name for name, call in zip(names, calls) if structure.find(name).layer is call.layer]  # names can repeat
    if not names:
        raise UserError(f"The model {model.name!r} calls no layers, so there is nowhere to cut it.")
    return Cuts(structure, [[name] for name in names])


def _watched_call(structure: Structure, batch: Batch, layers: List[Any]) -> Watch:
    graph, keras = TracingGraph(""), structure.keras
    with graph.as_default(), keras.leaving_no_trace(structure.model):
        x = filled(batch.structure, [tf.placeholder(spec.dtype, spec.shape) for spec in batch.layout.specs])[0]
        watch = Watch()
        with graph.tracing(), watch.over(layers):
            keras.call(structure.model, x, True)
    return watch


def _size(layer: Any) -> int:
    return sum(int(np.prod(tuple(weight.shape))) for weight in getattr(layer, "weights", ()))
