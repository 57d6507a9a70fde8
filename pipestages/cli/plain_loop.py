"""A training loop without a pipeline, written out in Python.

This is the yardstick for `verify`, so it shares nothing with the engine.
"""

from typing import Any, Dict, List, Sequence

import numpy as np

from pipestages import optim
from pipestages.core.options import OptimizerFunctionOutput, ReductionMethod
from pipestages.core.plain import as_list, call_stages
from pipestages.core.spec import chosen_dtype
from pipestages.run.model import Arrays
from pipestages.run.runner import Runner
from pipestages.run.weights import Assigner, read_variables, variables_by_name
from pipestages.tfcompat import is_tensor, nest, tf

_WRITES = ("Assign", "ResourceScatter", "Scatter", "ResourceStridedSliceAssign")


class PlainLoop:
    """Trains the runner's program in the default graph, summing the gradients on the host."""

    def __init__(self, runner: Runner, example: Any) -> None:
        """`example` is a micro-batch of tensors, which gives the structure, types and shapes."""
        self._runner = runner
        self._micro_batch = nest.map_structure(lambda tensor: tf.placeholder(tensor.dtype, tensor.shape), example)
        policy, program = runner.options["precision"], runner.program
        outputs = as_list(policy.cast(lambda x: call_stages(program.stages, program.inputs, x))(self._micro_batch))
        self._writes = _variable_writes()
        self._stage_variables = variables_by_name()
        self._outputs = [output for output in nest.flatten(outputs) if is_tensor(output)]
        self._build_update(policy.optimizer_function(program.optimizer_function)(*outputs))
        self._skipped_steps = optim.loss_scale_state().get("skipped_steps", tf.constant(0))
        self._variables = variables_by_name()
        self._assigner = Assigner(self._variables)

    def step(self, session: tf.Session, before: Arrays, micro_batches: Sequence[Any], learning_rate: float) -> Arrays:
        """Every variable after one step that starts from the values `before`."""
        self._assigner.assign(session, before)
        unwritten = {name: before[name] for name in self._stage_variables}
        feeds = {self._runner.learning_rate: learning_rate}
        gradients = self._accumulate(session, unwritten, micro_batches, feeds)
        skipped = session.run(self._skipped_steps)
        session.run(self._update, {**feeds, **dict(zip(self._gradient_feeds, gradients))})
        if session.run(self._skipped_steps) > skipped:
            self._assigner.assign(session, unwritten)
        return read_variables(session, self._variables)

    def _accumulate(
        self, session: tf.Session, unwritten: Arrays, micro_batches: Sequence[Any], feeds: Dict[Any, Any]
    ) -> List[np.ndarray]:
        """The step's gradients. Leaves the stages' writes in the variables, and the last micro-batch in `feeds`."""
        replicas = self._runner.options["replicas"]
        totals = [np.zeros(feed.shape.as_list(), np.float64) for feed in self._gradient_feeds]
        total_weight, written = 0.0, []
        for replica in range(replicas):
            self._assigner.assign(session, unwritten)
            for micro_batch in micro_batches[replica::replicas]:
                feeds.update(zip(nest.flatten(self._micro_batch), nest.flatten(micro_batch)))
                fetches = [self._gradients, self._weight, self._outputs, self._writes]
                gradients, weight, outputs, _ = session.run(fetches, feeds)
                total_weight += float(weight)
                for total, gradient in zip(totals, gradients):
                    total += float(weight) * np.asarray(gradient, np.float64)
            written.append(read_variables(session, self._stage_variables))
        self._assigner.assign(session, _average(written))
        # Fed, the outputs keep the update from running the stages, and their writes, once more.
        feeds.update(pair for pair in zip(self._outputs, outputs) if session.graph.is_feedable(pair[0]))
        method = ReductionMethod.parse(self._runner.options.get("reduction_method", ReductionMethod.SUM))
        return [total / (replicas if method is ReductionMethod.SUM else total_weight or 1.0) for total in totals]

    def _build_update(self, training: OptimizerFunctionOutput) -> None:
        pairs = training.opt.compute_gradients(
            training.loss, *training.compute_gradients_args, **training.compute_gradients_kwargs
        )
        self._weight = tf.cast(1.0 if training.loss_weight is None else training.loss_weight, tf.float32)
        self._gradients, self._gradient_feeds, accumulated = [], [], []
        dtype = self._runner.options.get("gradient_accumulation_dtype")
        for gradient, variable in pairs:
            feed = None if gradient is None else tf.placeholder(chosen_dtype(dtype, variable), variable.shape)
            accumulated.append((feed, variable))
            if feed is not None:
                self._gradients.append(tf.convert_to_tensor(gradient))
                self._gradient_feeds.append(feed)
        self._update = training.opt.apply_gradients(
            accumulated, *training.apply_gradients_args, **training.apply_gradients_kwargs
        )


def _variable_writes() -> List[tf.Operation]:
    """The ops made so far that change a variable, other than by initialising it."""
    initializers = {variable.initializer.name for variable in tf.global_variables() + tf.local_variables()}
    graph = tf.get_default_graph()
    writes = [op for op in graph.get_operations() if op.type.startswith(_WRITES) and op.name not in initializers]
    # A write inside a conditional can be reached only through the op that stands for it in UPDATE_OPS.
    return [op for op in writes if graph.is_fetchable(op)] + tf.get_collection(tf.GraphKeys.UPDATE_OPS)


def _average(replicas: Sequence[Arrays]) -> Dict[str, np.ndarray]:
    """The mean of each value on which the replicas differ."""
    return {
        name: np.mean([replica[name] for replica in replicas], axis=0, dtype=np.float64).astype(first.dtype)
        for name, first in replicas[0].items()
        if not all(np.array_equal(first, replica[name]) for replica in replicas[1:])
    }
