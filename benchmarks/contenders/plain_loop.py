"""Plain TensorFlow: one graph op that accumulates the micro-batches' gradients in a `tf.while_loop`, then updates."""

import contextlib
import os
from dataclasses import dataclass, replace
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

from benchmarks import trials
from benchmarks.contenders.stock import tf
from benchmarks.models import tf_models
from benchmarks.workloads import HALVES, Workload
from pipestages import PrecisionPolicy


@dataclass(frozen=True)
class Settings:
    """The defaults are TensorFlow's own.

    Attributes:
        xla: ops are marked for XLA's clustering.
        compiled: one function, which XLA must compile, holds a micro-batch's passes and its accumulation.
    """

    xla: bool = False
    intra_op_threads: int = 0
    inter_op_threads: int = 0
    rewrites_off: bool = False  # as in ps.Session
    compiled: bool = False


def _micro_batch(workload: Workload, model: tf_models.Model, element: Any) -> Tuple[Any, Optional[Any]]:
    """The loss, and in training what the optimizer function returned."""
    policy = PrecisionPolicy.parse("bfloat16" if workload.bfloat16 else None)

    @policy.cast
    def forward(values: List[Any], keywords: Dict[str, Any]) -> List[Any]:
        for stage in model.arguments["computational_stages"]:
            values, keywords = tf.nest.flatten(stage(*values, **keywords)), {}
        return values

    values, keywords = ([], element) if isinstance(element, dict) else (list(element), {})
    with tf.variable_scope("", reuse=tf.AUTO_REUSE):
        values = forward([tf.constant(value) for value in model.arguments.get("inputs", ())] + values, keywords)
    function = model.arguments["optimizer_function"]
    return values[0], function and function(*values)


def _gradients(training: Any, weights: Sequence[Any]) -> List[Tuple[Any, Any]]:
    return training.opt.compute_gradients(training.loss, weights) if training else []


def _add(total: Any, gradient: Any) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        return total.scatter_add(gradient).op
    return total.assign_add(gradient, read_value=False)


def _build(workload: Workload, model: tf_models.Model, iterator: Any, settings: Settings) -> Any:
    _, training = _micro_batch(workload, model, iterator.get_next())  # makes the variables, outside the loop
    weights = [weight for _, weight in _gradients(training, tf.trainable_variables())]
    sums = [tf.Variable(tf.zeros(weight.shape), trainable=False, use_resource=True) for weight in weights]

    def accumulate(element: Any) -> Any:
        updates = tf.get_collection_ref(tf.GraphKeys.UPDATE_OPS)
        del updates[:]
        with tf.xla.experimental.jit_scope() if settings.xla else contextlib.ExitStack():
            loss, inner = _micro_batch(workload, model, element)
            gradients = _gradients(inner, weights)
        with tf.control_dependencies(updates + [_add(one, gradient) for one, (gradient, _) in zip(sums, gradients)]):
            return tf.identity(loss)

    run = tf.function(accumulate, autograph=False, jit_compile=True) if settings.compiled else accumulate

    def body(index: Any, total: Any) -> List[Any]:
        loss = run(iterator.get_next())
        with tf.control_dependencies([loss]):
            return [index + 1, total + loss]

    _, total = tf.while_loop(lambda index, _: index < workload.count, body, [0, 0.0], back_prop=False)
    with tf.control_dependencies([total]):
        pairs = [(one.read_value(), weight) for one, weight in zip(sums, weights)]
        update = [training.opt.apply_gradients(pairs)] if training else []
    with tf.control_dependencies(update):
        resets = [one.assign(tf.zeros(one.shape), read_value=False) for one in sums]
    with tf.control_dependencies(resets):
        return total / workload.count


def _prepare(workload: Workload, settings: Settings) -> Callable[[], float]:
    with tf.Graph().as_default():
        model = tf_models.model(workload, HALVES)
        iterator = tf.data.make_initializable_iterator(model.dataset.prefetch(3))
        loss = _build(workload, model, iterator, settings)
        config = tf.ConfigProto(
            intra_op_parallelism_threads=settings.intra_op_threads,
            inter_op_parallelism_threads=settings.inter_op_threads,
            use_per_session_threads=bool(settings.inter_op_threads),
        )
        if settings.rewrites_off:
            rewrites = config.graph_options.rewrite_options
            rewrites.remapping = rewrites.arithmetic_optimization = rewrites.OFF
        session = tf.Session(config=config)
        model.initialise(session)
        session.run(iterator.initializer)
    return lambda: float(session.run(loss))


def prepare_default(workload: Workload) -> Callable[[], float]:
    return _prepare(workload, Settings())


def prepare_compiled(workload: Workload) -> Callable[[], float]:
    tf.disable_tensor_equality()  # autocast keeps tensors in dicts, also those of a function
    return _prepare(workload, Settings(compiled=True))


def prepare_tuned(workload: Workload) -> Callable[[], float]:
    """With oneDNN, and the fastest thread pools, and then the fastest graph rewrites and XLA setting."""
    steps: Dict[Settings, Callable[[], float]] = {}

    def fastest(choices: Sequence[Settings]) -> Settings:
        steps.update({settings: _prepare(workload, settings) for settings in choices if settings not in steps})
        times = trials.step_times({settings: steps[settings] for settings in choices})
        return min(choices, key=times.__getitem__)

    cores = os.cpu_count() or 1
    best = fastest([Settings(False, *pool) for pool in [(1, cores), (cores, 1), (cores, cores)]])
    best = fastest([best, replace(best, rewrites_off=True), replace(best, xla=True)])
    print(f"{trials.CHOSE}{best}")
    return _prepare(workload, best)
