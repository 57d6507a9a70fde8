"""Arrays or a dataset, as a stream of micro-batches."""

import itertools
from typing import Any, Iterator, List, Optional, Sequence, Tuple

import numpy as np

from pipestages.base.values import whole_number
from pipestages.compose.keras.passes import present
from pipestages.compose.keras.versions import Keras
from pipestages.errors import UserError
from pipestages.tfcompat import nest, tf

MicroBatch = List[np.ndarray]


class Data:
    """The data that `fit`, `evaluate` or `predict` was given.

    Attributes:
        specs: the (x, y, sample weights) of a micro-batch of any size, with None for what is not given.
    """

    def __init__(self, keras: Keras, x: Any, y: Any, weights: Any, batch_size: Optional[int]) -> None:
        self._keras = keras
        self._dataset = x if hasattr(x, "element_spec") else None
        if self._dataset is None:
            parts = nest.map_structure(_as_array, (x, y, weights))
            self._arrays = present(parts)
            self._batch_size = whole_number("batch_size", 32 if batch_size is None else batch_size, 1)
            sizes = [len(array) for array in self._arrays]
            if len(set(sizes)) != 1 or not sizes[0]:
                raise UserError(f"All arrays must hold the same number of examples, at least one, but hold {sizes}.")
        elif y is not None or weights is not None or batch_size is not None:
            raise UserError("A dataset gives whole micro-batches, so leave out y, sample_weight and batch_size.")
        else:
            parts = _three_parts(x.element_spec)
        self.specs = nest.map_structure(self._spec, parts)

    def micro_batches(self, shuffle: bool = False) -> Iterator[MicroBatch]:
        """Each example once; the last micro-batch may be smaller. A dataset is never shuffled."""
        if self._dataset is not None:
            yield from map(present, self._keras.elements(self._dataset))
            return
        count = len(self._arrays[0])
        order = np.random.permutation(count) if shuffle else np.arange(count)
        for start in range(0, count, self._batch_size):
            yield [array[order[start : start + self._batch_size]] for array in self._arrays]

    def first(self, steps: Optional[int]) -> Iterator[MicroBatch]:
        """That many micro-batches, or with None all."""
        if steps is None:
            self.require_end()
        return itertools.islice(self.micro_batches(), steps if steps is None else whole_number("steps", steps, 1))

    def require_end(self) -> None:
        if self._dataset is not None:
            (size,) = self._keras.read([tf.data.experimental.cardinality(self._dataset)])
            if size == tf.data.experimental.INFINITE_CARDINALITY:
                raise UserError(
                    "The dataset never ends. Leave out its repeat(), or give steps (to fit, steps_per_epoch)."
                )

    def _spec(self, like: Any) -> Optional[tf.TensorSpec]:
        if like is None:
            return None
        if not isinstance(like, (np.ndarray, tf.TensorSpec)) or not tf.TensorShape(like.shape).rank:
            raise UserError(
                f"The dataset must give dense batches of known rank, not {like}. Did you leave out batch()?"
            )
        dtype = tf.as_dtype(like.dtype)
        dtype = tf.as_dtype(self._keras.api.backend.floatx()) if dtype == tf.float64 else dtype
        return tf.TensorSpec([None] + tf.TensorShape(like.shape).as_list()[1:], dtype)


def as_dataset(micro_batches: Sequence[MicroBatch], count: Any, like: Sequence[tf.Tensor]) -> tf.data.Dataset:
    """A dataset of the first `count` micro-batches in the list, which may be refilled between passes.

    `from_generator` would change the settings of malloc for the whole process, which slows every later op.
    """
    dtypes = [tensor.dtype for tensor in like]

    def fetch(index: int) -> List[np.ndarray]:
        return [np.asarray(array, dtype.as_numpy_dtype) for array, dtype in zip(micro_batches[index], dtypes)]

    @tf.autograph.experimental.do_not_convert()
    def element(index: tf.Tensor) -> Tuple[tf.Tensor, ...]:
        values = nest.flatten(tf.numpy_function(fetch, [index], dtypes))
        return tuple(tf.ensure_shape(value, tensor.shape) for value, tensor in zip(values, like))

    return tf.data.Dataset.range(count).map(element)


def _as_array(value: Any) -> Optional[np.ndarray]:
    if value is not None and not (hasattr(value, "__array__") and np.ndim(value)):
        raise UserError(
            f"The data must be NumPy arrays, alone or in lists and dicts, or a tf.data.Dataset; found "
            f"{type(value).__name__}. Use np.array() for a list of numbers, or Dataset.from_generator()."
        )
    return None if value is None else np.asarray(value)


def _three_parts(element: Any) -> Any:
    parts = element if type(element) is tuple else (element,)
    if len(parts) > 3:
        raise UserError(f"A dataset must give x, (x, y) or (x, y, sample_weight), not a tuple of {len(parts)}.")
    return parts + (None,) * (3 - len(parts))
