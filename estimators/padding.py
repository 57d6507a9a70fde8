"""A finite dataset as whole runs, for evaluation and prediction. The padding is dropped from the outputs again."""

from typing import Any, NamedTuple

from pipestages.cluster import host_device
from pipestages.tfcompat import nest, tf


class RunContent(NamedTuple):
    """What one run held.

    Attributes:
        micro_batches: how many of its elements, over all replicas, were the dataset's own. They come first.
        batch_size: the examples in each of them; 1 if that is the same in all runs.
        has_next: whether the dataset goes on after it.
    """

    micro_batches: Any
    batch_size: Any
    has_next: Any


class Padding:
    """Divides a dataset into runs of `length` elements of one shape, and fills up each with copies of its last.

    A run's outputs are stacked, so an element of another shape, such as a short last batch, begins a new run. Each
    element is held back until the next is known. So no run need find out that the data has ended, which on an IPU
    aborts the process. Only the first run starts unseen: for an empty dataset, it gets the zeros that follow the data.

    Attributes:
        dataset: the endless result.
    """

    def __init__(self, dataset: tf.data.Dataset, length: int) -> None:
        self._length, self._specs = length, nest.flatten(dataset.element_spec)
        if any(spec.shape.rank is None for spec in self._specs):
            raise ValueError("The rank of an output of `input_fn` is not known. Give it with tf.ensure_shape.")
        with tf.device(host_device()):
            self._contents = tf.FIFOQueue(-1, [tf.int64], [[len(RunContent._fields)]], name="run_contents")
        zeros = tuple(tf.zeros([size or 1 for size in spec.shape.as_list()], spec.dtype) for spec in self._specs)
        flat = dataset.enumerate().map(lambda _, element: (True, tuple(nest.flatten(element))))
        marked, start = flat.concatenate(tf.data.Dataset.from_tensors((False, zeros))), (zeros, tf.constant(-1))
        if hasattr(marked, "scan"):
            held = marked.scan(start, self._hold_back)
        else:
            held = marked.apply(tf.data.experimental.scan(start, self._hold_back))
        runs = held.flat_map(lambda element, times: tf.data.Dataset.from_tensors(element).repeat(times))
        endless = runs.concatenate(tf.data.Dataset.from_tensors(zeros).repeat())
        self.dataset = endless.map(lambda *element: nest.pack_sequence_as(dataset.element_spec, element))

    def content(self, outputs: Any) -> RunContent:
        """Tensors about the run that makes `outputs`. Fetch them with every run."""
        with tf.control_dependencies(nest.flatten(outputs)), tf.device(host_device()):
            return RunContent(*tf.unstack(tf.cast(self._contents.dequeue(), tf.int32)))

    def _hold_back(self, state: Any, incoming: Any) -> Any:
        """Gives out the element before `incoming`, and how often it is to be fed."""
        (held, filled), (has_next, element) = state, incoming
        filled += 1  # from -1, since the first state holds no element
        alike = tf.reduce_all([tf.reduce_all(tf.equal(tf.shape(a), tf.shape(b))) for a, b in zip(held, element)])
        ends_run = ~has_next | ((filled > 0) & (~alike | tf.equal(filled, self._length)))
        content = tf.cast([[filled, self._batch_size(held), tf.cast(has_next, tf.int32)]], tf.int64)
        with tf.control_dependencies([self._contents.enqueue_many(content[: tf.cast(ends_run, tf.int32)])]):
            times = tf.where(ends_run, self._length - filled + 1, 1) * tf.minimum(filled, 1)
        return (element, tf.where(ends_run, 0, filled)), (held, tf.cast(times, tf.int64))

    def _batch_size(self, element: Any) -> tf.Tensor:
        varying = [tensor for tensor, spec in zip(element, self._specs) if spec.shape.as_list()[:1] == [None]]
        return tf.shape(varying[0])[0] if varying else tf.constant(1)


def without_padding(outputs: Any, content: RunContent, replicas: int) -> Any:
    """A run's stacked outputs for its own elements. If the replicas had unequal shares, their axis has the size 1."""

    def cut(stacked: tf.Tensor) -> tf.Tensor:
        if replicas == 1:
            return stacked[: content.micro_batches]
        rest, count = tf.shape(stacked)[2:], content.micro_batches
        width = tf.where(tf.equal(count % replicas, 0), replicas, 1)
        rows = tf.reshape(stacked, tf.concat([[tf.shape(stacked)[0] * replicas], rest], 0))[:count]
        result = tf.reshape(rows, tf.concat([[count // width, width], rest], 0))
        result.set_shape(tf.TensorShape([None, None]).concatenate(stacked.shape[2:]))
        return result

    return nest.map_structure(cut, outputs)
