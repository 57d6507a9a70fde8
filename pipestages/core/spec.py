"""The frozen description of a pipeline that both back ends build from, and the checks on its parts."""

import numbers
from dataclasses import dataclass
from typing import Any, Callable, List, Mapping, Optional, Sequence, Tuple, Union

from pipestages.base.values import whole_number
from pipestages.core.kernels import Kernels
from pipestages.core.options import PipelineStageOptions, RecomputationMode, ReductionMethod
from pipestages.schedule import PipelineSchedule, Schedule
from pipestages.tfcompat import tf

StageFunction = Callable[..., Any]
DTypeChoice = Union[tf.DType, type, str, Callable[[Any], tf.DType], None]
# From the ops that the stages made and the last stage's outputs, to {new op: the op it stands for} and the new outputs.
ForwardRewrite = Callable[[List[tf.Operation], Any], Tuple[Mapping[tf.Operation, tf.Operation], Any]]
ALL_DEVICES = -1  # the vendor's mapping entry for a stage that places its own ops
STATE_SHARDING = "replicated_optimizer_state_sharding"
_MAX_COUNT = 2**31 - 1


@dataclass(frozen=True)
class Stage:
    """One function on one device; or, if `concurrent`, several that all get the same arguments."""

    functions: Tuple[StageFunction, ...]
    devices: Tuple[int, ...]
    concurrent: bool = False


@dataclass(frozen=True)
class TrainingSpec:
    """The weight update: by `optimizer_function` once per step, or by `optimizer_stage` once per micro-batch.

    `merged` is `merge_weight_gradients`.
    """

    optimizer_function: Optional[StageFunction]
    optimizer_stage: Optional[StageFunction]
    reduction_method: ReductionMethod
    accumulation_dtype: DTypeChoice
    merged: int = 1


@dataclass(frozen=True)
class Outputs:
    """The outfeed queue, and the options that choose its entries."""

    queue: Any
    loss_only: bool
    mask: Tuple[bool, ...]
    accumulate: bool
    accumulation_dtype: DTypeChoice


@dataclass(frozen=True)
class Recomputation:
    stages: Tuple[bool, ...]
    mode: RecomputationMode


@dataclass(frozen=True)
class PipelineSpec:
    """The arguments of `pipeline()`, checked.

    Attributes:
        hints: the IPU memory and compiler options that were given.
        rewrite_forward: changes the traced stages before they are differentiated. A precision policy sets it.
        dynamic_shapes: expect shapes to vary, and so compile nothing that depends on them.
    """

    stages: Tuple[Stage, ...]
    count: Union[int, tf.Tensor]
    repeat_count: int
    batch_serialization_iterations: int
    inputs: Tuple[Any, ...]
    infeed: Any
    outputs: Outputs
    training: Optional[TrainingSpec]
    schedule: Union[PipelineSchedule, Schedule]
    recomputation: Recomputation
    replicas: int
    devices: Optional[Tuple[str, ...]]
    jit: Optional[bool]
    kernels: Optional[Kernels]
    expected_steps: Optional[int]
    hints: Mapping[str, Any]
    name: str
    rewrite_forward: Optional[ForwardRewrite] = None
    dynamic_shapes: bool = False

    @property
    def flat_device_mapping(self) -> List[int]:
        """The device of each stage function, those of concurrent stages one after another."""
        return [max(device, 0) for stage in self.stages for device in stage.devices]

    @property
    def divides_optimizer_state(self) -> bool:
        return bool(self.training and self.hints.get(STATE_SHARDING))


def checked_switch(name: str, value: Any) -> Optional[bool]:
    if value not in (None, True, False):
        raise TypeError(f"{name} must be True, False or None, not {value!r}.")
    return None if value is None else bool(value)


def checked_count(count: Any, pipeline_depth: Any) -> Union[int, tf.Tensor]:
    if count is not None and pipeline_depth is not None and count is not pipeline_depth and count != pipeline_depth:
        raise ValueError(
            f"gradient_accumulation_count is {count} but its older name, pipeline_depth, is {pipeline_depth}. Give one."
        )
    count = pipeline_depth if count is None else count
    if count is None:
        raise ValueError("gradient_accumulation_count must be specified, for inference too.")
    if tf.is_tensor(count):
        if not count.shape.is_compatible_with([]):
            raise ValueError(f"gradient_accumulation_count must be a scalar, not a tensor of shape {count.shape}.")
        return count
    if isinstance(count, numbers.Integral) and not 0 < int(count) <= _MAX_COUNT:
        raise ValueError(f"gradient_accumulation_count must be >= 0, not 0 itself, and at most max int32; got {count}.")
    return whole_number("gradient_accumulation_count", count, 1)


def checked_stages(functions: Any, device_mapping: Any, one_device: bool) -> Tuple[Stage, ...]:
    if not isinstance(functions, (list, tuple)):
        raise TypeError(f"computational_stages needs to be a list or a tuple, not {type(functions).__name__}.")
    if not functions:
        raise ValueError("computational_stages is empty; a pipeline needs at least one stage.")
    if device_mapping is None:
        defaults = [0 if one_device else index for index in range(len(functions))]
        device_mapping = [[d] * len(f) if isinstance(f, list) else d for f, d in zip(functions, defaults)]
    if not isinstance(device_mapping, (list, tuple, range)):
        raise TypeError(f"The device_mapping argument needs to be a list or a tuple, not {device_mapping!r}.")
    if len(device_mapping) != len(functions):
        raise ValueError(
            f"Each stage must be mapped to an IPU or other device: there are {len(functions)} stages, "
            f"but device_mapping has {len(device_mapping)} entries."
        )
    return tuple(_checked_stage(index, *pair) for index, pair in enumerate(zip(functions, device_mapping)))


def _checked_stage(index: int, entry: Any, device: Any) -> Stage:
    concurrent = isinstance(entry, list)
    if concurrent and not (entry and isinstance(device, list) and len(device) == len(entry)):
        raise ValueError(
            f"Stage {index} is a list of {len(entry)} concurrent functions, so it needs at least one, and "
            f"device_mapping[{index}] must be a list of as many devices, not {device!r}."
        )
    functions, devices = (entry, device) if concurrent else ([entry], [device])
    for function in functions:
        if isinstance(function, list):
            raise NotImplementedError(f"Stage {index} nests lists; a concurrent stage is one flat list of functions.")
        if not callable(function):
            raise TypeError(f"Stage {index} must be a callable or a list of them, not {type(function).__name__}.")
    checked = tuple(whole_number(f"device_mapping[{index}]", device, ALL_DEVICES) for device in devices)
    return Stage(tuple(functions), checked, concurrent)


def check_stage_options(name: str, options: Any, stages: int) -> None:
    if not isinstance(options, (list, tuple)) or not all(isinstance(one, PipelineStageOptions) for one in options):
        raise TypeError(f"{name} must be a list or a tuple of PipelineStageOptions, not {options!r}.")
    if len(options) != stages:
        raise ValueError(
            f"{name} must be a list or a tuple with one entry for each of {stages} stages, not {len(options)}."
        )


def per_stage_flags(name: str, value: Any, stages: int) -> Tuple[bool, ...]:
    flags: Sequence[Any] = value if isinstance(value, (list, tuple)) else [value] * stages
    if len(flags) != stages or not all(flag in (True, False) for flag in flags):
        raise ValueError(
            f"{name} must be True, False, or a list with one of them for each of {stages} stages: {value!r}"
        )
    return tuple(map(bool, flags))


def chosen_dtype(choice: DTypeChoice, value: Union[tf.Tensor, tf.Variable]) -> tf.DType:
    """The dtype that an accumulation option picks for `value`: its own for None, else a dtype or a function of it."""
    if choice is None:
        return value.dtype.base_dtype
    try:
        return tf.as_dtype(choice)  # first, since np.float32 is also callable
    except TypeError:
        if not callable(choice):
            raise TypeError(
                f"An accumulation dtype is None, a dtype or a function that gives one, not {choice!r}."
            ) from None
    return tf.as_dtype(choice(value))
