"""`Task`: what a door wants done with each micro-batch."""

from typing import Any, Callable, List, Mapping, NamedTuple, Optional, Sequence

from pipestages.tfcompat import tf


class Head(NamedTuple):
    """What follows the last stage.

    Attributes:
        loss: the micro-batch's own, as one number.
        outputs: a nest of tensors to return for every example.
        summary: a nest of tensors that depend on variables alone, such as the results of metrics. They are returned as
            they are after the step.
    """

    loss: Optional[tf.Tensor] = None
    outputs: Any = ()
    summary: Any = ()


class Training(NamedTuple):
    """
    Attributes:
        variables: from the variables that the stages have read to those to train, TensorFlow's or Keras'.
        optimizer: applies the step's gradients. With None they are returned.
    """

    variables: Callable[[Sequence[tf.Variable]], List[Any]]
    optimizer: Any = None


class Task(NamedTuple):
    """The functions are traced as `tf.function` would trace them, once for each layout of the batch.

    Attributes:
        stages: the first gets the micro-batch, and each later one what the one before returned.
        head: gets the micro-batch and what the last stage returned.
        moves: gives the stage of some of the ops that the first stage has made. Its other ops then follow their inputs.
        whole_batch: whether the loss is to be that of all the step's examples together.
    """

    stages: Sequence[Callable[[Any], Any]]
    head: Callable[[Any, Any], Head]
    training: Optional[Training] = None
    moves: Optional[Callable[[], Mapping[tf.Operation, int]]] = None
    whole_batch: bool = True


class Result(NamedTuple):
    """A step's: the loss, `Head.outputs` of all examples, `Head.summary`, and a gradient or None for each variable."""

    loss: Optional[tf.Tensor]
    outputs: Any
    summary: Any
    gradients: List[Any]
