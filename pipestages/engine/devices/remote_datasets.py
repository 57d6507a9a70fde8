"""Rebuilds a dataset on another worker, which then reads its own shard of the elements.

Each worker walks the whole sequence and keeps every n-th element. That is sound only if all see the same sequence, so
only kinds of dataset that are known to repeat themselves are rebuilt, and those that come with a recipe.
"""

from typing import Dict, List

from pipestages import tfcompat
from pipestages.cluster.recipes import recipes_among
from pipestages.graph.copying import copy_op
from pipestages.graph.effects import PYTHON_OPS, called_functions, nodes_within
from pipestages.graph.walking import in_order
from pipestages.tfcompat import NodeDef, tf

CONDITIONS = (
    "each worker might see another sequence. A dataset for them calls no Python, tables or variables, "
    "caches to no file, keeps its order, seeds its shuffles and uses stateless random ops"
)
_ONE_TO_ONE = {"Map", "ParallelMap", "Prefetch", "Options"}
_FILES = {"TFRecord", "TextLine", "FixedLengthRecord"}
_REPEATABLE = {
    *("Tensor", "TensorSlice", "Range", *_FILES, *_ONE_TO_ONE),
    *("Repeat", "Take", "Skip", "Shard", "Filter", "Zip", "Concatenate", "FlatMap", "Interleave", "ParallelInterleave"),
    *("Batch", "ParallelBatch", "PaddedBatch", "Unbatch", "Window"),
}
_HARMLESS = {"Assert", "ReadFile", "DummySeedGenerator", "DummyMemoryCache"}


def can_rebuild(dataset: tf.data.Dataset) -> bool:
    ops = _without_recipes(dataset)
    return tfcompat.dataset_options(dataset).experimental_deterministic is not False and all(map(_repeats, ops))


def reads_files(dataset: tf.data.Dataset) -> bool:
    """Apart from those of its recipes, which the workers check."""
    nodes = (node for op in _without_recipes(dataset) for node in nodes_within(op.graph, op.node_def))
    return any(node.op == "ReadFile" or _kind(node.op) in _FILES for node in nodes)


def shard_of(dataset: tf.data.Dataset, shards: int, index: int) -> tf.data.Dataset:
    """Elements `index`, `index + shards` and so on, on the current device. Trailing maps see only those."""
    last = cut = tf.data.experimental.to_variant(dataset)
    while _kind(cut.op.type) in _ONE_TO_ONE:
        cut = cut.op.inputs[0]
    copies: Dict[tf.Tensor, tf.Tensor] = {}
    for op in dataset_ops(dataset):
        copies.update(zip(op.outputs, copy_op(op, [copies.get(t, t) for t in op.inputs]).outputs))
        if op is cut.op:
            copies[cut] = _shard(copies[cut], shards, index)
    rebuilt = tf.data.experimental.from_variant(copies[last], dataset.element_spec)
    return rebuilt.with_options(tfcompat.dataset_options(dataset))


def _shard(variant: tf.Tensor, shards: int, index: int) -> tf.Tensor:
    attributes = variant.op.node_def.attr
    types = next((attributes[name].list.type for name in ("output_types", "Toutput_types") if name in attributes), None)
    shapes = attributes["output_shapes"].list.shape if "output_shapes" in attributes else [[]]
    return tf.raw_ops.ShardDataset(
        input_dataset=variant,
        num_shards=shards,
        index=index,
        output_types=[tf.as_dtype(number) for number in types or [tf.string]],  # readers of files say nothing
        output_shapes=[tf.TensorShape(shape) for shape in shapes],
    )


def dataset_ops(dataset: tf.data.Dataset) -> List[tf.Operation]:
    """The ops that make up a dataset, which cannot send their output to another worker. Their other inputs can."""
    return in_order([tf.data.experimental.to_variant(dataset).op], _parts)


def _parts(op: tf.Operation) -> List[tf.Operation]:
    return [tensor.op for tensor in op.inputs if tensor.dtype in (tf.variant, tf.resource)]


def _without_recipes(dataset: tf.data.Dataset) -> List[tf.Operation]:
    ops = dataset_ops(dataset)
    covered = set(in_order([recipe.op for recipe in recipes_among(ops)], _parts))
    return [op for op in ops if op not in covered]


def _kind(op_type: str) -> str:
    kind, is_dataset, _ = op_type.partition("Dataset")
    return kind if is_dataset else ""


def _repeats(op: tf.Operation) -> bool:
    if _kind(op.type) == "Shuffle":
        return any(tf.get_static_value(seed) for seed in op.inputs[2:4])
    if _kind(op.type) == "Cache":
        return tf.get_static_value(op.inputs[1]) == b""  # workers must not write the same file
    is_known = _kind(op.type) in _REPEATABLE or op.type in _HARMLESS
    return is_known and all(_is_plain(op.graph, node) for node in nodes_within(op.graph, op.node_def))


def _is_plain(graph: tf.Graph, node: NodeDef) -> bool:
    if "Dataset" in node.op:
        is_sloppy = node.attr["sloppy"].b if "sloppy" in node.attr else False
        is_sloppy |= "deterministic" in node.attr and node.attr["deterministic"].s == b"false"
        # The first ParallelInterleave takes its sloppiness as an input.
        return _kind(node.op) in _REPEATABLE and not is_sloppy and node.op != "ParallelInterleaveDataset"
    if node.op in _HARMLESS or any(called_functions(node)) or tfcompat.function_definition(graph, node.op):
        return True
    return node.op not in PYTHON_OPS and not tfcompat.op_definition(graph, node.op).is_stateful
