"""`pipeline()`: checks its arguments once, and hands one frozen description to a back end."""

from dataclasses import replace
from typing import Any, Dict, Optional, Sequence, Tuple, Union

from pipestages.base.values import whole_number
from pipestages.core import spec
from pipestages.core.backends import building_on, choose_backend, load_backend
from pipestages.core.kernels import Kernels
from pipestages.core.options import OutfeedMode, PipelineStageOptions, RecomputationMode, ReductionMethod
from pipestages.core.queues import InfeedQueue, OutfeedQueue
from pipestages.errors import UserError
from pipestages.schedule import PipelineSchedule, Schedule
from pipestages.tfcompat import tf


def pipeline(
    computational_stages: Sequence[Any],
    gradient_accumulation_count: Any = None,
    *,
    gradient_accumulation_dtype: Any = None,
    repeat_count: int = 1,
    batch_serialization_iterations: int = 1,
    inputs: Any = None,
    infeed_queue: Optional[InfeedQueue] = None,
    outfeed_queue: Optional[OutfeedQueue] = None,
    optimizer_function: Optional[spec.StageFunction] = None,
    device_mapping: Optional[Sequence[Any]] = None,
    pipeline_schedule: Union[PipelineSchedule, Schedule, str, None] = None,
    recomputation_mode: Union[RecomputationMode, str, None] = None,
    forward_propagation_stages_poplar_options: Optional[Sequence[PipelineStageOptions]] = None,
    backward_propagation_stages_poplar_options: Optional[Sequence[PipelineStageOptions]] = None,
    weight_update_poplar_options: Optional[PipelineStageOptions] = None,
    offload_weight_update_variables: Optional[bool] = None,
    replicated_optimizer_state_sharding: Optional[bool] = False,
    offload_activations: Optional[bool] = None,
    offload_gradient_accumulation_buffers: Optional[bool] = None,
    replicated_weight_sharding: Optional[bool] = None,
    offload_weights: Optional[bool] = None,
    continuous_weight_updates: bool = False,
    outfeed_loss: bool = False,
    accumulate_outfeed: bool = False,
    accumulate_outfeed_dtype: Any = None,
    outfeed_mask: Optional[Sequence[bool]] = None,
    reduction_method: Union[ReductionMethod, str] = ReductionMethod.SUM,
    name: Optional[str] = None,
    pipeline_depth: Any = None,
    optimizer_stage: Optional[spec.StageFunction] = None,
    replicas: int = 1,
    recompute: Union[bool, Sequence[bool]] = False,
    devices: Optional[Sequence[str]] = None,
    jit: Optional[bool] = None,
    kernels: Union[Kernels, str, None] = None,
    expected_steps: Optional[int] = None,
    merge_weight_gradients: int = 1,
    precision: Any = None,
    backend: Optional[str] = None,
) -> tf.Operation:
    """Turn a list of stages into one op that trains, or without an optimizer infers, `repeat_count` steps.

    A step leaves what this loop would, whatever the devices, the schedule and the recomputation:

        for each of gradient_accumulation_count micro-batches:
            values = (*inputs, *next element of infeed_queue)
            for stage in computational_stages:
                values = stage(*values)
            outfeed_queue.enqueue(values)
            accumulate the gradients of optimizer_function(*values).loss
        apply them, once

    Every function is called exactly once, here. For example:

        infeed, outfeed = ps.InfeedQueue(dataset), ps.OutfeedQueue()
        op = ps.pipeline(
            [stage0, stage1], 16, inputs=[learning_rate], infeed_queue=infeed, outfeed_queue=outfeed,
            optimizer_function=lambda lr, loss: ps.OptimizerFunctionOutput(tf.train.AdamOptimizer(lr), loss))

    The keywords up to `name` are those of Graphcore's `pipelining_ops.pipeline`; docs/pipeline.md describes them all.
    """
    backend = choose_backend(backend)
    count = spec.checked_count(gradient_accumulation_count, pipeline_depth)
    training = _training(optimizer_function, optimizer_stage, reduction_method, gradient_accumulation_dtype)
    if continuous_weight_updates:
        raise NotImplementedError("Continuous weight updates exist on no back end: a step has one update, at its end.")
    serialized = whole_number("batch_serialization_iterations", batch_serialization_iterations, 1)
    stages = spec.checked_stages(computational_stages, device_mapping, one_device=serialized > 1)
    _check_queue("infeed_queue", infeed_queue, InfeedQueue, backend)
    _check_queue("outfeed_queue", outfeed_queue, OutfeedQueue, backend)
    hints = {
        "forward_propagation_stages_poplar_options": forward_propagation_stages_poplar_options,
        "backward_propagation_stages_poplar_options": backward_propagation_stages_poplar_options if training else None,
        "weight_update_poplar_options": weight_update_poplar_options if training else None,
        "offload_weight_update_variables": offload_weight_update_variables,
        "replicated_optimizer_state_sharding": replicated_optimizer_state_sharding or None,
        "offload_activations": offload_activations,
        "offload_gradient_accumulation_buffers": offload_gradient_accumulation_buffers,
        "replicated_weight_sharding": replicated_weight_sharding,
        "offload_weights": offload_weights,
    }
    mask = () if outfeed_mask is None else tuple(map(bool, outfeed_mask))
    outputs = spec.Outputs(outfeed_queue, bool(outfeed_loss), mask, bool(accumulate_outfeed), accumulate_outfeed_dtype)
    description = spec.PipelineSpec(
        stages=stages,
        count=count,
        repeat_count=whole_number("repeat_count", repeat_count, 1),
        batch_serialization_iterations=serialized,
        inputs=() if inputs is None else tuple(inputs) if isinstance(inputs, (list, tuple)) else (inputs,),
        infeed=infeed_queue,
        hints=_checked_hints(hints, len(stages)),
        outputs=_checked_outputs(outputs, training),
        training=_merging(training, merge_weight_gradients, count, serialized),
        schedule=_schedule(pipeline_schedule, serialized),
        recomputation=spec.Recomputation(
            spec.per_stage_flags("recompute", recompute, len(stages)),
            RecomputationMode.parse("Auto" if recomputation_mode is None else recomputation_mode),
        ),
        replicas=whole_number("replicas", replicas, 1),
        devices=_checked_devices(devices),
        jit=spec.checked_switch("jit", jit),
        kernels=_checked_kernels(kernels, jit),
        expected_steps=None if expected_steps is None else whole_number("expected_steps", expected_steps, 0),
        name=name or "pipeline",
    )
    if precision is not None:
        if not hasattr(precision, "applied_to"):
            raise TypeError(f"precision must be a PrecisionPolicy, not {type(precision).__name__}.")
        description = precision.applied_to(description, backend)
    with building_on(backend):
        return load_backend(backend).build_pipeline(description)


def _training(function: Any, stage: Any, reduction_method: Any, dtype: Any) -> Optional[spec.TrainingSpec]:
    if function is None and stage is None:
        return None
    if function is not None and stage is not None:
        raise ValueError("Give optimizer_function or the older optimizer_stage, not both.")
    if not callable(stage if function is None else function):
        raise TypeError("optimizer_function must be a function of the last stage's outputs, not an optimizer itself.")
    method = ReductionMethod.parse(reduction_method)
    if stage is not None and (method is not ReductionMethod.SUM or dtype is not None):
        raise ValueError(
            "optimizer_stage updates after every micro-batch and accumulates nothing, so reduction_method and "
            "gradient_accumulation_dtype do not apply. Use optimizer_function."
        )
    return spec.TrainingSpec(function, stage, method, dtype)


def _merging(
    training: Optional[spec.TrainingSpec], size: Any, count: Any, serialized: int
) -> Optional[spec.TrainingSpec]:
    size = whole_number("merge_weight_gradients", size, 1)
    if size == 1:
        return training
    if not (training and training.optimizer_function) or training.reduction_method is ReductionMethod.RUNNING_MEAN:
        raise UserError("merge_weight_gradients needs an optimizer_function, and the reduction SUM or MEAN.")
    if not isinstance(count, int) or count * serialized % size:
        found = count * serialized if isinstance(count, int) else "a tensor"
        raise UserError(f"merge_weight_gradients is {size}, which must divide the count of micro-batches, {found}.")
    return replace(training, merged=size)


def _schedule(schedule: Any, batch_serialization_iterations: int) -> Union[PipelineSchedule, Schedule]:
    if schedule is None:
        return PipelineSchedule.Sequential if batch_serialization_iterations > 1 else PipelineSchedule.Grouped
    return schedule if isinstance(schedule, Schedule) else PipelineSchedule.parse(schedule)


def _check_queue(name: str, queue: Any, kind: type, backend: str) -> None:
    if queue is not None and not isinstance(queue, kind):
        raise TypeError(f"{name} is not an instance of {kind.__name__}, but of {type(queue).__name__}.")
    if queue is not None and queue.backend != backend:  # type: ignore[attr-defined]
        raise ValueError(f"{name} was made for another back end than the pipeline's. Give both backend={backend!r}.")


def _checked_hints(hints: Dict[str, Any], stages: int) -> Dict[str, Any]:
    given = {name: value for name, value in hints.items() if value is not None}
    for name, value in given.items():
        if name.endswith("stages_poplar_options"):
            spec.check_stage_options(name, value, stages)
        elif name != "weight_update_poplar_options":
            spec.checked_switch(name, value)
        elif not isinstance(value, PipelineStageOptions):
            raise TypeError(f"Expected {name} to be of type PipelineStageOptions, not {type(value).__name__}.")
    if given.get("replicated_optimizer_state_sharding") and not given.get("offload_weight_update_variables", True):
        raise ValueError(
            "To be sharded, optimizer state must be offloaded: replicated_optimizer_state_sharding=True contradicts "
            "offload_weight_update_variables=False."
        )
    return given


def _checked_outputs(outputs: spec.Outputs, training: Optional[spec.TrainingSpec]) -> spec.Outputs:
    if (outputs.mask or outputs.loss_only) and not (training and training.optimizer_function):
        raise ValueError("An optimizer_function must be provided for outfeed_loss or outfeed_mask.")
    if outputs.mask and outputs.loss_only:
        raise ValueError("Only one of `outfeed_loss` and `outfeed_mask` can be set.")
    if (outputs.accumulate or outputs.loss_only) and outputs.queue is None:
        raise ValueError("An outfeed_queue must be provided for accumulate_outfeed or outfeed_loss.")
    if outputs.accumulate and outputs.queue.outfeed_mode is not OutfeedMode.ALL:
        raise ValueError("To accumulate the outfeed, it must be in IPUOutfeedMode ALL.")
    if outputs.accumulate and training and training.optimizer_stage:
        raise ValueError("accumulate_outfeed needs optimizer_function: with optimizer_stage nothing is accumulated.")
    return outputs


def _checked_kernels(value: Any, jit: Optional[bool]) -> Optional[Kernels]:
    kernels = None if value is None else Kernels.parse(value)
    if kernels and jit is not None and kernels.xla not in (None, "all" if jit else "none"):
        raise UserError(f"jit is {jit}, but kernels has xla={kernels.xla}. Give one of them.")
    return kernels


def _checked_devices(devices: Any) -> Optional[Tuple[str, ...]]:
    if devices is None:
        return None
    if not isinstance(devices, (list, tuple)) or not devices or not all(isinstance(name, str) for name in devices):
        raise ValueError(f"devices must be a list of TensorFlow device names, such as ['/CPU:0'], not {devices!r}.")
    return tuple(devices)
