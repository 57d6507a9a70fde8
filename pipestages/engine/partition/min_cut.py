"""Finds the forward ops that a compiled backward pass should redo, because that is cheaper than stashing their values.

TensorFlow's gradients ask for nearly every intermediate value: four of full width for one GELU. XLA fuses element-wise
ops with their users, so redoing them costs next to nothing, while each stashed value is written and read once more.
The fewest bytes to stash are a minimum cut between what cannot be redone and what the gradients need.
"""

from typing import Callable, Iterable, Set

from pipestages.graph.walking import in_order
from pipestages.tfcompat import tf

_SOURCE, _SINK = "source", "sink"


def worth_redoing(
    needed: Iterable[tf.Tensor], is_cheap: Callable[[tf.Operation], bool], is_stashed: Callable[[tf.Tensor], bool]
) -> Set[tf.Operation]:
    """The cheap ops to redo for `needed`. Tensors that are not `is_stashed`, such as weights, are always at hand."""
    import networkx  # here, since it is slow to load and only compiled training needs it

    tensors = [tensor for tensor in needed if is_stashed(tensor)]
    ops = in_order([t.op for t in tensors if is_cheap(t.op)], lambda op: [t.op for t in op.inputs if is_cheap(t.op)])
    network, cheap = networkx.DiGraph(), set(ops)
    network.add_nodes_from([_SOURCE, _SINK])
    # A tensor is an edge with its size as the capacity. Edges without a capacity cannot be cut.
    network.add_edges_from((("used", tensor.name), _SINK) for tensor in tensors)
    for op in ops:
        network.add_edges_from((("used", t.name), ("made", op.outputs[0].name)) for t in op.inputs if is_stashed(t))
    for tensor in dict.fromkeys(tensors + [t for op in ops for t in op.inputs if is_stashed(t)]):
        size = max(tensor.shape.num_elements() or 0, 1) * tensor.dtype.size
        network.add_edge(("made", tensor.name), ("used", tensor.name), capacity=size)
        if tensor.op not in cheap:
            network.add_edge(_SOURCE, ("made", tensor.name))
    # Of the cuts that are equally small, this is the one nearest to the sink, which redoes least.
    _, (_, behind) = networkx.minimum_cut(network, _SOURCE, _SINK, flow_func=networkx.algorithms.flow.boykov_kolmogorov)
    return {op for op in ops if ("made", op.outputs[0].name) in behind}
