"""Takes the traced ops, which never run themselves, out of the graph's collections, and forbids fetching them."""

from typing import Set

from pipestages.base.notices import report_once
from pipestages.engine.analyse.dataflow import Dataflow, Rate
from pipestages.graph.walking import in_order, sources
from pipestages.tfcompat import tf


def clean_collections(flow: Dataflow) -> None:
    """Take what only means something inside the pipeline out of the collections.

    Update ops have run by the end of a step, and a micro-batch's loss no longer exists. A regularizer stays: it depends
    on its variable alone, and an evaluation pipeline that reuses the variable will look for it.
    """
    graph, inner = tf.get_default_graph(), _inner_ops(flow)
    for key in graph.get_all_collection_keys():
        entries = graph.get_collection_ref(key)
        kept = [entry for entry in entries if not _is_in(entry, inner)]
        if key == tf.GraphKeys.SUMMARIES and len(kept) < len(entries):
            report_once("Summaries made inside a pipeline are not recorded. Outfeed the values and summarise those.")
        entries[:] = kept
    for op in inner:
        graph.prevent_fetching(op)
    for op in flow.at(Rate.STEP):
        if not flow.effects(op).reads:  # the pipeline runs a copy, which a fed value would not reach
            for tensor in op.outputs:
                graph.prevent_feeding(tensor)


def _inner_ops(flow: Dataflow) -> Set[tf.Operation]:
    origins = flow.trace.origins
    inner = {
        op for op in flow.ops if flow.rates[op] >= Rate.MICRO_BATCH and op in origins and flow.effects(op).must_run
    }
    inner |= {tensor.op for tensor in flow.trace.elements} | {gradient.total.op for gradient in flow.trace.gradients}
    for op in in_order(origins, lambda op: [source for source in sources(op) if source in origins]):
        if not inner.isdisjoint(sources(op)):
            inner.add(op)
    return inner


def _is_in(entry: object, ops: Set[tf.Operation]) -> bool:
    op = getattr(entry, "op", entry)  # what `assign` returns is a variable, with the assignment as its op
    return isinstance(op, tf.Operation) and op in ops
