"""A step's micro-batches, packed into one tensor for each field, and taken apart again inside the pipeline."""

from typing import Any, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from pipestages.errors import UserError
from pipestages.graph.types import Integer
from pipestages.tfcompat import nest, tf


class Layout(NamedTuple):
    """What a pipeline is built for: a count, or with None any; and the dtype and shape of each micro-batch's fields."""

    count: Optional[int]  # type: ignore[assignment]
    specs: Tuple[tf.TensorSpec, ...]

    @property
    def is_fixed(self) -> bool:
        return self.count is not None and all(spec.shape.is_fully_defined() for spec in self.specs)

    def including(self, other: "Layout") -> "Layout":
        """The layout that also takes `other`'s shapes, and any number of examples."""
        shapes = [a.shape.most_specific_compatible_shape(b.shape) for a, b in zip(self.specs, other.specs)]
        return self._replace(specs=tuple(tf.TensorSpec(_open(a), b.dtype) for a, b in zip(shapes, self.specs)))


class Batch(NamedTuple):
    """
    Attributes:
        structure: a micro-batch, with True for each tensor and None where it has None.
        values: for each field, the elements of all micro-batches, in order.
        shapes: for each field, the shape that it has in each micro-batch.
    """

    structure: Any
    layout: Layout
    values: List[Any]
    shapes: List[Any]

    @property
    def kind(self) -> str:
        """Batches of one kind differ in nothing but sizes."""
        return repr((self.structure, [(spec.dtype, spec.shape.rank) for spec in self.layout.specs]))

    @property
    def arguments(self) -> List[Any]:
        return self.values + self.shapes


def joined(micro_batches: Sequence[Any]) -> Batch:
    """The batch of these micro-batches, each a nest of eager tensors or arrays. Their shapes may differ."""
    structure, values, shapes, specs = _structure(micro_batches[0]), [], [], []
    for parts in zip(*map(_fields, micro_batches)):
        library = np if isinstance(parts[0], np.ndarray) else tf
        shapes.append(np.array([tuple(part.shape) for part in parts], np.int32))
        is_shared = (shapes[-1] == shapes[-1][0]).all(0)
        parts = parts if is_shared[1:].all() else tuple(library.reshape(part, [-1]) for part in parts)
        values.append(np.concatenate(parts) if library is np else tf.concat(parts, 0))
        shape = [size if shared else None for size, shared in zip(shapes[-1][0].tolist(), is_shared)]
        specs.append(tf.TensorSpec(shape, _dtype(values[-1])))
    return Batch(structure, Layout(len(micro_batches), tuple(specs)), values, shapes)


def divided(whole: Any, count: int) -> Batch:
    """A nest of tensors as `count` micro-batches, as even as can be, or as fewer of one example each."""
    values = _fields(whole)
    known = {tf.TensorShape(value.shape).as_list()[0] for value in values} - {None}
    if len(known) > 1 or 0 in known:
        raise UserError(f"All of a batch's tensors must hold the same number of examples, not 0, but hold {known}.")
    if known:
        (examples,) = known
        count = min(count, examples)
        sizes = (examples // count + (np.arange(count) < examples % count)).astype(np.int32)
    else:
        examples = tf.shape(values[0])[0]
        taken = tf.minimum(count, examples)
        sizes = examples // taken + tf.cast(tf.range(taken) < examples % taken, tf.int32)
    first = int(sizes[0]) if known and sizes[0] == sizes[-1] else None
    specs = [tf.TensorSpec([first, *tf.TensorShape(value.shape).as_list()[1:]], _dtype(value)) for value in values]
    layout = Layout(count if known else None, tuple(specs))
    return Batch(_structure(whole), layout, values, [_shapes(sizes, value) for value in values])


class Fields:
    """A batch in the pipeline's graph.

    Attributes:
        arguments: placeholders for those of a `Batch`.
        count, examples: the micro-batches and the examples in the step.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout, (count, specs) = layout, layout
        whole = [[count * s.shape.as_list()[0], *s.shape[1:]] if count and layout.is_fixed else None for s in specs]
        self._values = [tf.placeholder(spec.dtype, shape, "field") for spec, shape in zip(specs, whole)]
        self._shapes = [tf.placeholder(tf.int32, [count, spec.shape.rank], "shapes") for spec in specs]
        self.arguments = self._values + self._shapes
        self.count: Integer = tf.shape(self._shapes[0])[0] if count is None else count
        self.sizes = tf.constant([specs[0].shape.as_list()[0]] * count) if count and whole[0] else self._shapes[0][:, 0]
        self.examples: Integer = whole[0][0] if whole[0] else tf.reduce_sum(self.sizes)
        self._flat = [] if layout.is_fixed else [tf.reshape(value, [-1]) for value in self._values]
        self._starts = [tf.cumsum(tf.reduce_prod(tf.cast(s, tf.int64), 1), exclusive=True) for s in self._shapes]

    def placeholders(self) -> List[tf.Tensor]:
        """For one micro-batch, whose number of examples is left open."""
        return [tf.placeholder(spec.dtype, _open(spec.shape), "element") for spec in self.layout.specs]

    def at(self, position: tf.Tensor) -> List[tf.Tensor]:
        """The fields of one micro-batch."""
        fields = []
        for index, spec in enumerate(self.layout.specs):
            if self.layout.is_fixed:
                size, *rest = spec.shape.as_list()
                fields.append(tf.slice(self._values[index], [position * size] + [0] * len(rest), [size, *rest]))
            else:
                shape, start = self._shapes[index][position], self._starts[index][position]
                end = start + tf.reduce_prod(tf.cast(shape, tf.int64))
                fields.append(
                    tf.reshape(tf.strided_slice(self._flat[index], [start], [end], np.ones(1, "int64")), shape)
                )
            fields[-1].set_shape(spec.shape)
        return fields


def filled(structure: Any, fields: Sequence[tf.Tensor]) -> Any:
    remaining = iter(fields)
    return nest.map_structure(lambda leaf: None if leaf is None else next(remaining), structure)


def _structure(micro_batch: Any) -> Any:
    return nest.map_structure(lambda leaf: None if leaf is None else True, micro_batch)


def _fields(micro_batch: Any) -> List[Any]:
    fields = [leaf for leaf in nest.flatten(micro_batch) if leaf is not None]
    for field in fields:
        if isinstance(field, (tf.SparseTensor, tf.RaggedTensor)):
            raise UserError(f"A pipeline takes dense tensors, not a {type(field).__name__}. Pad it, or make it dense.")
        if not tf.TensorShape(field.shape).rank:
            raise UserError(
                f"Each tensor of a batch needs a known rank, with the examples along its first axis, but one has the "
                f"shape {field.shape}. Did you leave out batch()?"
            )
    if not fields:
        raise UserError("The batch holds no tensors.")
    return fields


def _shapes(sizes: Any, value: Any) -> Any:
    rest = tf.TensorShape(value.shape)[1:]
    if isinstance(sizes, np.ndarray) and rest.is_fully_defined():
        return np.array([[size, *rest.as_list()] for size in sizes], np.int32)
    return tf.concat([sizes[:, None], tf.tile(tf.shape(value)[None, 1:], [tf.size(sizes), 1])], 1)


def _dtype(value: Any) -> tf.DType:
    return tf.as_dtype(value.dtype)


def _open(shape: tf.TensorShape) -> List[Optional[int]]:
    return [None, *shape.as_list()[1:]]
