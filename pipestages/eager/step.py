"""`PipelinedStep`, the eager door."""

import inspect
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

from pipestages import tfcompat
from pipestages.base.values import whole_number
from pipestages.eager.batches import divided
from pipestages.eager.options import COUNT, Options
from pipestages.eager.programs import Programs, require_devices
from pipestages.eager.task import Head, Result, Task, Training
from pipestages.eager.update import tensorflow_variable
from pipestages.errors import UserError
from pipestages.tfcompat import nest, tf


class PipelinedStep:
    """A training step, to call on a batch eagerly or inside `tf.function`. It works on your own variables.

    The batch is divided into micro-batches, which pass through the stages as a pipeline. The step leaves what this
    would, except that a layer which looks across the batch, as batch norm does, sees one micro-batch at a time:

        with tf.GradientTape() as tape:
            for stage in stages:
                x = stage(x)
            value = loss(y, x)
        optimizer.apply_gradients(zip(tape.gradient(value, variables), variables))

    Args:
        stages: functions, `tf.Module`s or Keras layers. Each gets what the one before returned, a tuple as several
            arguments. One that has a `training` parameter gets that too.
        loss: a function of the targets and then the last stage's result. It returns a number, or values to average.
            It may be None if you only predict.
        optimizer: a Keras or TensorFlow optimizer. With None you can still ask for the `gradients`.
        micro_batches: how many a batch is divided into, on each replica.
        variables: those to train. None takes the `trainable_variables` of the stages and the loss.
        **options: keywords of `pipeline()`, such as `pipeline_schedule`, `device_mapping`, `recompute` and `replicas`.

    Example:
        >>> import pipestages as ps
        >>> import tensorflow as tf
        >>> weight = tf.Variable(3.0)
        >>> optimizer = tf.compat.v1.train.GradientDescentOptimizer(0.25)
        >>> step = ps.PipelinedStep([lambda x: x * weight, tf.square], tf.abs, optimizer, 2, variables=[weight])
        >>> [float(step(tf.ones([4]))) for _ in range(2)]
        [9.0, 2.25]
    """

    def __init__(
        self,
        stages: Sequence[Callable[..., Any]],
        loss: Optional[Callable[..., Any]],
        optimizer: Any = None,
        micro_batches: int = 8,
        *,
        variables: Optional[Sequence[Any]] = None,
        **options: Any,
    ) -> None:
        if not isinstance(stages, (list, tuple)) or not stages or not all(map(callable, stages)):
            raise UserError(f"stages must be a list of functions, modules or layers, not {stages!r:.200}.")
        if optimizer is not None and not hasattr(optimizer, "apply_gradients"):
            raise UserError(f"optimizer must be a Keras or TensorFlow optimizer, not {optimizer!r:.60}.")
        if "repeat_count" in options:
            raise UserError("repeat_count cannot be set: each call makes one step. Call it in a loop.")
        self._stages, self._loss, self._optimizer = list(stages), loss, optimizer
        self._given = None if variables is None else list(variables)
        self._options = Options({COUNT: whole_number("micro_batches", micro_batches, 1), **options})
        require_devices(self._options)
        self._programs: Dict[Any, Programs] = {}

    @property
    def trainable_variables(self) -> List[Any]:
        """The variables that are trained, in the order of `gradients`. A layer has none before its first call."""
        return self._own("trainable_variables") if self._given is None else self._given

    def __call__(self, x: Any, *targets: Any, **keywords: Any) -> tf.Tensor:
        """Train on one batch, and return its loss.

        Args:
            x: the first stage's input: tensors or arrays, alone or nested, with the examples along the first axis.
            *targets: the loss's first arguments, which are divided into micro-batches too.
            **keywords: further arguments of the loss, such as `sample_weight`, likewise.
        """
        if self._optimizer is None:
            raise UserError("This step has no optimizer. Give it one, or ask for its gradients() and apply them.")
        return self._run(x, targets, keywords, Training(self._trained, self._optimizer)).loss

    def gradients(self, x: Any, *targets: Any, **keywords: Any) -> Tuple[tf.Tensor, List[Any]]:
        """The loss of one batch, and its gradient for each of `trainable_variables`, as a tape would give them.

        Args:
            x: as for a call.
            *targets: as for a call.
            **keywords: as for a call.
        """
        result = self._run(x, targets, keywords, Training(self._trained))
        return result.loss, result.gradients

    def evaluate(self, x: Any, *targets: Any, **keywords: Any) -> tf.Tensor:
        """The loss of one batch, with `training=False`.

        Args:
            x: as for a call.
            *targets: as for a call.
            **keywords: as for a call.
        """
        return self._run(x, targets, keywords, None).loss

    def predict(self, x: Any) -> Any:
        """The last stage's result for every example, with `training=False`.

        Args:
            x: as for a call.
        """
        return self._run(x, None, {}, None).outputs

    @tfcompat.without_autograph
    def _run(self, x: Any, targets: Any, keywords: Dict[str, Any], training: Optional[Training]) -> Result:
        if targets is not None and self._loss is None:
            raise UserError("This step has no loss, so it can only predict().")
        key = (targets is None, training and training.optimizer is None)
        if key not in self._programs:
            stages = [_traced(stage, training is not None, number == 0) for number, stage in enumerate(self._stages)]
            head = (lambda _, outputs: Head(outputs=outputs)) if targets is None else self._head
            self._programs[key] = Programs(Task(stages, head, training), self._options)
        whole = nest.map_structure(lambda v: None if v is None else _as_tensor(v), (x, targets, keywords))
        return self._programs[key](divided(whole, self._options.step_size))

    def _head(self, micro_batch: Any, outputs: Any) -> Head:
        _, targets, keywords = micro_batch
        loss = tf.convert_to_tensor(tfcompat.with_autograph(self._loss)(*targets, outputs, **keywords))
        return Head(loss if loss.shape.rank == 0 else tf.reduce_mean(loss))

    def _own(self, attribute: str) -> List[Any]:
        owners = [getattr(part, "__self__", part) for part in (*self._stages, self._loss)]
        return list({id(v): v for owner in owners for v in getattr(owner, attribute, ())}.values())

    def _trained(self, read: Sequence[tf.Variable]) -> List[Any]:
        owned = {id(tensorflow_variable(variable).handle) for variable in self._own("variables")}
        others = [variable.name for variable in read if variable.trainable and id(variable.handle) not in owned]
        if others and self._given is None:
            raise UserError(
                f"The stages use trainable variables that none of them owns: {', '.join(others[:5])}. List all that "
                "are to be trained in `variables`."
            )
        if not self.trainable_variables:
            raise UserError("There are no variables to train. List them in `variables`.")
        return self.trainable_variables


def _as_tensor(value: Any) -> Any:
    return value if isinstance(value, (tf.SparseTensor, tf.RaggedTensor)) else tf.convert_to_tensor(value)


def _traced(stage: Callable[..., Any], training: bool, is_first: bool) -> Callable[[Any], Any]:
    is_layer = hasattr(stage, "compute_output_shape")  # Keras hands the flag on to the layers inside
    keywords = {"training": training} if is_layer or "training" in _parameters(stage) else {}

    def traced(value: Any) -> Any:
        value = value[0] if is_first else value
        return tfcompat.with_autograph(stage)(*(value if type(value) is tuple else [value]), **keywords)

    traced.__name__ = getattr(stage, "__name__", None) or getattr(stage, "name", type(stage).__name__)
    return traced


def _parameters(function: Callable[..., Any]) -> Sequence[str]:
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:  # a built-in
        return []
