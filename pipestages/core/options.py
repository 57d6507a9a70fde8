"""The enums and small records that `pipeline()` and the queues take."""

from dataclasses import dataclass
from typing import Any, Dict, Optional, Union

from pipestages.base.enums import Choice
from pipestages.tfcompat import is_tensor, tf


class RecomputationMode(int, Choice):
    """The ways to redo a stage's forward pass. They change time and memory, never results.

    Attributes:
        Auto: `RecomputeAndBackpropagateInterleaved` under `Sequential`, and otherwise `RecomputeThenBackpropagate`.
        RecomputeThenBackpropagate: stash each stage's inputs, and redo the whole stage for its backward pass.
        RecomputeAndBackpropagateInterleaved: also stash what passes through `recomputation_checkpoint`, and redo each
            piece just before its gradient.
    """

    Auto = 0
    RecomputeThenBackpropagate = 1
    RecomputeAndBackpropagateInterleaved = 2


class ReductionMethod(Choice):
    """The ways to combine the gradients of a step's micro-batches.

    Attributes:
        SUM: their sum.
        MEAN: their mean.
        RUNNING_MEAN: their mean, updated after each micro-batch, so that the accumulator never holds the whole sum.
    """

    SUM = 0
    MEAN = 1
    RUNNING_MEAN = 2

    @classmethod
    def _refusal(cls, value: object) -> str:
        return f"Cannot parse {value} as one of GradientAccumulationReductionMethod."


class OutfeedMode(Choice):
    """The entries that an `OutfeedQueue` keeps.

    Attributes:
        ALL: every entry, until it is dequeued.
        LAST: only the newest.
    """

    ALL = "all"
    LAST = "get_last"


@dataclass
class PipelineStageOptions:
    """Compiler options for one stage on an IPU. The engine only records them.

    Args:
        convolution_options: Poplar's options for convolutions, as a dict of strings. None sets none.
        matmul_options: the same for matrix products, such as `{"availableMemoryProportion": "0.2"}`.
        slice_options: the same for slices.
    """

    convolution_options: Optional[Dict[str, str]] = None
    matmul_options: Optional[Dict[str, str]] = None
    slice_options: Optional[Dict[str, str]] = None

    def __post_init__(self) -> None:
        vars(self).update({name: dict(_checked(name, value, dict)) for name, value in vars(self).items()})

    def __repr__(self) -> str:
        return "PipelineStageOptions({})".format(", ".join(f"{k}={v}" for k, v in vars(self).items() if v))


@dataclass(eq=False)
class OptimizerFunctionOutput:
    """The optimizer and the loss, as an `optimizer_function` returns them.

    Args:
        opt: a `tf.compat.v1.train.Optimizer`.
        loss: the micro-batch's loss. One that is not a scalar is differentiated as its sum.
        compute_gradients_args: a tuple for `opt.compute_gradients`, after the loss. None is empty, as for the next
            three.
        compute_gradients_kwargs: its keywords, such as `var_list`.
        apply_gradients_args: a tuple for `opt.apply_gradients`, after the gradients.
        apply_gradients_kwargs: its keywords. `global_step` moves only if it is passed here.
        loss_weight: how much this micro-batch counts, such as its number of tokens. A mean reduction then gives the
            gradient of `sum(weight * loss) / sum(weight)` over all micro-batches and replicas, and SUM that of
            `sum(weight * loss)`. With None all count alike.
    """

    opt: tf.train.Optimizer
    loss: tf.Tensor
    compute_gradients_args: Any = None
    compute_gradients_kwargs: Any = None
    apply_gradients_args: Any = None
    apply_gradients_kwargs: Any = None
    loss_weight: Union[float, tf.Tensor, None] = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "opt" and not isinstance(value, tf.train.Optimizer):
            raise TypeError(f"opt must be a tf.compat.v1.train.Optimizer, not {type(value).__name__}.")
        if name == "loss" and not is_tensor(value):
            raise TypeError(f"loss must be a tensor, not {type(value).__name__}.")
        if name.endswith(("_args", "_kwargs")):
            value = _checked(name, value, dict if name.endswith("_kwargs") else tuple)
        super().__setattr__(name, value)


def _checked(name: str, value: Any, kind: type) -> Any:
    if value is None or (isinstance(value, (list, tuple, dict)) and not value):
        return kind()
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, not {type(value).__name__}.")
    return value
