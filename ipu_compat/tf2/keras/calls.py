"""The tree of a model's calls of layers. A nested model's call has those of its own layers below it."""

import inspect
from typing import Any, List, NamedTuple, Optional, Sequence

from ipu_compat.tf2.keras import inner, keras, marks
from ipu_compat.tf2.keras.marks import mark_of
from pipestages.base.overriding import attributes
from pipestages.tfcompat import nest, tf


class LayerCall(NamedTuple):
    """
    Attributes:
        node_index: which call of the layer in this model it is.
        sources: the positions of the calls beside it whose results it takes.
        marked: the stage that a `PipelineStage` gave it.
    """

    layer: Any
    node_index: int
    inbound_layers: List[Any]
    sources: List[int]
    marked: Optional[int]
    nested: List[Any]


def is_subclassed(model: Any) -> bool:
    return not (isinstance(model, keras.Sequential) or model._is_graph_network)


def calls_of(model: Any) -> List[LayerCall]:
    """Of a functional or a Sequential model, in the order in which it runs them."""
    if model._is_graph_network:
        return _calls([node for _, level in sorted(model._nodes_by_depth.items(), reverse=True) for node in level])
    layers = model.layers  # of a Sequential that has not seen an input yet
    return [
        LayerCall(
            layer,
            sum(earlier is layer for earlier in layers[:place]),
            layers[:place][-1:],
            list(range(place))[-1:],
            mark_of(layer).stage,
            calls_of(layer) if isinstance(layer, keras.Model) and not is_subclassed(layer) else [],
        )
        for place, layer in enumerate(layers)
    ]


def traced_calls(model: Any, args: Sequence[Any], kwargs: Any, is_needed: bool) -> List[LayerCall]:
    """Of a subclassed model, which is called on symbolic inputs as the vendor does it.

    Not every `call` takes those. That is no fault, and gives no calls, unless they are needed or it has stages.
    """
    entered, kwargs = marks.stages.entered, dict(kwargs)
    if "training" in list(inspect.signature(model.call).parameters)[len(args) :]:
        kwargs["training"] = True
    # In a graph that is thrown away, so that nothing is written to a variable.
    with tf.init_scope(), tf.compat.v2.__internal__.FuncGraph("scratch").as_default(), tf.compat.v2.name_scope(
        _scope_name(model)
    ), attributes(model, add_loss=_ignore, add_metric=_ignore):
        try:
            args, kwargs = nest.map_structure(_new_input, (list(args), kwargs))
            model._maybe_build(args[0])
            return _calls(_nodes_behind(model.call(*args, **kwargs)))
        except Exception as error:
            if not is_needed and marks.stages.entered == entered:
                return []
            raise ValueError(
                f"To be pipelined, the call() of {model.name!r} has to work on the tensors of keras.Input. Move what "
                f"does not into a layer. It failed with: {error}"
            ) from error


def _calls(nodes: Sequence[Any]) -> List[LayerCall]:
    nodes = [node for node in nodes if not node.is_input]
    places = {id(node): place for place, node in enumerate(nodes)}
    return [
        LayerCall(
            node.layer,
            sum(earlier.layer is node.layer for earlier in nodes[:place]),
            [parent.layer for parent in node.parent_nodes],
            [places[id(parent)] for parent in node.parent_nodes if id(parent) in places],
            mark_of(node.layer if mark_of(node).stage is None else node).stage,
            _nested(node),
        )
        for place, node in enumerate(nodes)
    ]


def _nested(node: Any) -> List[LayerCall]:
    if not isinstance(node.layer, keras.Model):
        return []
    if is_subclassed(node.layer):
        return traced_calls(node.layer, node.call_args, node.call_kwargs, False) if node.call_args else []
    return calls_of(node.layer)


def _nodes_behind(outputs: Any) -> List[Any]:
    """In the order in which they were made."""
    found, pending = {}, [output.node for output in nest.flatten(outputs) if _is_symbolic(output)]
    while pending:
        node = pending.pop()
        if id(node) not in found:
            found[id(node)] = node
            pending += node.parent_nodes
    return sorted(found.values(), key=lambda node: mark_of(node).number)


def _new_input(value: Any) -> Any:
    spec = value.type_spec if _is_symbolic(value) else value
    return keras.Input(type_spec=spec) if isinstance(spec, tf.TypeSpec) else value


def _is_symbolic(value: Any) -> bool:
    return isinstance(value, inner("engine.keras_tensor").KerasTensor)


def _scope_name(model: Any) -> str:
    """Weights that are made here get the names that a real call would give them."""
    return model._name_scope().rstrip("/")


def _ignore(*args: Any, **kwargs: Any) -> None:
    """A symbolic loss or metric would stay in the model."""
