"""The graph and the session in which one mode of a Keras model runs."""

import functools
import itertools
from typing import Any, Dict, Iterable, Iterator, List, Tuple

import numpy as np

from pipestages.compose.arguments import pipeline_arguments
from pipestages.compose.assignment import Assignment
from pipestages.compose.keras.data import MicroBatch, as_dataset
from pipestages.compose.keras.mirror import key
from pipestages.compose.keras.options import Options
from pipestages.compose.keras.passes import Mode, Pass
from pipestages.core.pipeline import pipeline
from pipestages.core.queues import InfeedQueue
from pipestages.driver import Driver, EndOfData
from pipestages.session import Session
from pipestages.tfcompat import nest, tf


class Executor:
    """Runs a recorded pass as a pipeline, on copies of the model's variables."""

    def __init__(self, recorded: Pass, assignment: Assignment, options: Options) -> None:
        options.require_engine()
        self._pass, self._assignment, self._options, self._mirror = recorded, assignment, options, recorded.mirror
        self._pending: List[MicroBatch] = []
        self.graph = tf.Graph()
        self.graph.seed = recorded.forward.graph.seed
        with self.graph.as_default():
            self._count = tf.placeholder(tf.int32, [], "count")
            self._pending_count = tf.placeholder(tf.int64, [], "pending")
            dataset = as_dataset(self._pending, self._pending_count, recorded.forward.inputs)
            self._infeed = InfeedQueue(dataset, backend="engine")
            self._short = self._build(options.for_any_count(self._count))
            self._whole = self._short if options.takes_any_count else self._build(options.for_whole_steps())
            self._metrics = recorded.metrics()
        self._session = Session(graph=self.graph)
        changed = {key(variable) for variable in recorded.forward.written + recorded.update.written}
        sums = {key(variable) for variable in recorded.results.variables.values()} & changed
        originals = self._mirror.originals(self.graph)
        self._sums = [variable for variable in originals if key(variable) in sums]
        self._state = [variable for variable in originals if key(variable) not in sums]
        self._changed = [variable for variable in self._state if key(variable) in changed]

    def run(self, micro_batches: Iterable[MicroBatch], step: int = 0) -> List[List[Any]]:
        """Start from the model's variables, and leave the new values in them. Returns each micro-batch's outputs."""
        keras, session = self._mirror.keras, self._session
        self._mirror.assign(session, self._state, keras.read(self._state))
        self._mirror.assign(session, self._sums, [np.zeros(v.shape, v.dtype.as_numpy_dtype) for v in self._sums])
        outputs: List[List[Any]] = []
        try:
            for group in self._groups(iter(micro_batches)):
                outputs += self._run_group(group, step + len(outputs) // self._options.step_size)
        finally:  # after an error or Ctrl-C too, the model holds the steps that were complete
            self._pending.clear()
            keras.write(self._changed, self._mirror.fetch(session, self._changed))
        return outputs

    def metrics(self) -> Dict[str, Any]:
        """The metrics over the examples of the last `run`."""
        values = self._session.run(self._metrics)
        return {name: values[name] if np.ndim(values[name]) else float(values[name]) for name in self._metrics}

    def joined(self, outputs: List[List[Any]]) -> Any:
        """The predictions of all micro-batches, nested as the model's outputs are."""
        arrays = [np.concatenate(list(map(_parsed, parts))) for parts in zip(*outputs)]
        return nest.pack_sequence_as(self._pass.forward.outputs, arrays)

    def _build(self, keywords: Dict[str, Any]) -> Tuple[Driver, int]:
        """A pipeline with these keywords, and its number of replicas."""
        network, replicas = self._pass.network(self._assignment), keywords.get("replicas", 1)
        training = self._pass.training(self._options.reduction) if self._pass.mode is Mode.FIT else None
        arguments = dict(keywords, **pipeline_arguments(network, self._assignment, training, replicas))
        last = arguments["computational_stages"][-1]
        arguments["computational_stages"][-1] = _serialized(last) if self._pass.mode is Mode.PREDICT else last
        return Driver(functools.partial(pipeline, **arguments), self._infeed), replicas

    def _groups(self, micro_batches: Iterator[MicroBatch]) -> Iterator[List[MicroBatch]]:
        """The micro-batches of each call into TensorFlow: whole steps, and at the end perhaps a short one."""
        for group in iter(lambda: list(itertools.islice(micro_batches, self._options.run_size)), []):
            whole = len(group) - len(group) % self._options.step_size
            yield from filter(None, [group[:whole], group[whole:]])

    def _run_group(self, group: List[MicroBatch], step: int) -> List[List[Any]]:
        session, self._pending[:] = self._session, group
        driver, replicas = self._short if len(group) < self._options.step_size else self._whole
        before = self._mirror.fetch(session, self._sums) if replicas > 1 else []
        driver.start(session, step, {self._pending_count: len(group)})
        try:
            results = driver.call(session, {self._count: min(len(group), self._options.step_size)})
        except EndOfData as end:
            if len(group) == self._options.run_size:  # otherwise there were just fewer steps than `repeat_count`
                raise
            results = end.outputs
        except BaseException:
            driver.drain(session)  # the session is used again
            raise
        if replicas > 1:  # the engine averages what replicas write, but a metric's sums add up
            after = self._mirror.fetch(session, self._sums)
            self._mirror.assign(session, self._sums, [b + replicas * (a - b) for a, b in zip(after, before)])
            results = [result.reshape(len(group), *result.shape[2:]) for result in results]
        return [[result[index] for result in results] for index in range(len(group))]


def _serialized(stage: Any) -> Any:
    """An outfeed pads entries that differ in size, so each output travels as one string."""

    def last_stage(*arguments: tf.Tensor) -> List[tf.Tensor]:
        return [tf.io.serialize_tensor(output) for output in stage(*arguments)]

    return last_stage


def _parsed(serialized: bytes) -> np.ndarray:
    message = tf.AttrValue().tensor
    message.ParseFromString(serialized)
    return tf.make_ndarray(message)
