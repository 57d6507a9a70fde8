"""`pipeline()`: checks its arguments once, and hands one frozen description to a back end."""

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
    computational_stages: Sequence[Union[spec.StageFunction, Sequence[spec.StageFunction]]],
    gradient_accumulation_count: Union[int, tf.Tensor, None] = None,
    *,
    gradient_accumulation_dtype: spec.DTypeChoice = None,
    repeat_count: int = 1,
    batch_serialization_iterations: int = 1,
    inputs: Any = None,
    infeed_queue: Optional[InfeedQueue] = None,
    outfeed_queue: Optional[OutfeedQueue] = None,
    optimizer_function: Optional[spec.StageFunction] = None,
    device_mapping: Optional[Sequence[Union[int, Sequence[int]]]] = None,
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
    accumulate_outfeed_dtype: spec.DTypeChoice = None,
    outfeed_mask: Optional[Sequence[bool]] = None,
    reduction_method: Union[ReductionMethod, str] = ReductionMethod.SUM,
    name: Optional[str] = None,
    pipeline_depth: Union[int, tf.Tensor, None] = None,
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
    """Build one op that runs a list of stages as a pipeline: it trains, or without an optimizer it infers.

    A step leaves what this loop would, whatever the devices, the schedule and the recomputation:

        for each of gradient_accumulation_count micro-batches:
            values = (*inputs, *next element of infeed_queue)
            for stage in computational_stages:
                values = stage(*values)
            outfeed_queue.enqueue(values)
            accumulate the gradients of optimizer_function(*values).loss
        apply them, once

    Each function is called once, while the graph is built. Only the first two arguments may be positional. Those up to
    `name` are the keywords of Graphcore's `pipelining_ops.pipeline`. The engine checks the IPU hints among them, and
    reports once that they have no effect.

    Args:
        computational_stages: the stage functions. The first gets `inputs`, then the infeed element: a tuple by
            position, a dict by keyword. Each later one gets what the one before returned. An entry that is a list is a
            concurrent stage: its functions all get the same arguments, and their results are joined.
        gradient_accumulation_count: the micro-batches in a step, for each replica: 1 or more, or a scalar tensor. It is
            required, for inference too.
        gradient_accumulation_dtype: the accumulators' dtype, or a function from a variable to one. `apply_gradients`
            gets the totals in it. None is each variable's own.
        repeat_count: the steps that one `Session.run` makes.
        batch_serialization_iterations: a factor on the count of micro-batches. Above 1, the defaults become one device
            and `Sequential`.
        inputs: a value, or a list of them, for the first stage. They are evaluated once per run. None is none.
        infeed_queue: the `InfeedQueue` that gives an element for each micro-batch. With None the first stage gets only
            `inputs`.
        outfeed_queue: the `OutfeedQueue` that receives the last stage's outputs. It may be None only if there are
            none to outfeed.
        optimizer_function: a function from the last stage's outputs to an `OptimizerFunctionOutput`. If the update uses
            a forward value, it gets the last micro-batch's. With None the pipeline infers.
        device_mapping: the logical device of each stage, in any order and with repeats; a list of them for a concurrent
            stage. None gives each stage its own.
        pipeline_schedule: a `PipelineSchedule`, its name in any letter case, or a `Schedule` of your own. None is
            `Grouped`.
        recomputation_mode: a `RecomputationMode` or its name, for the stages that `recompute`. None is `Auto`.
        forward_propagation_stages_poplar_options: IPU hint: a `PipelineStageOptions` for each stage's forward pass.
            None leaves the compiler's defaults, as for the next two.
        backward_propagation_stages_poplar_options: IPU hint: the same for each stage's backward pass.
        weight_update_poplar_options: IPU hint: one `PipelineStageOptions` for the update.
        offload_weight_update_variables: IPU hint: keep the optimizer's state in remote memory. None leaves the choice
            to the SDK, as for the other offloading and sharding hints.
        replicated_optimizer_state_sharding: divide the optimizer's state among the replicas. The engine does so for
            replicas that have devices of their own.
        offload_activations: IPU hint: keep the stash in remote memory.
        offload_gradient_accumulation_buffers: IPU hint: keep the accumulators in remote memory.
        replicated_weight_sharding: IPU hint: divide the weights among the replicas.
        offload_weights: IPU hint: keep the weights in remote memory.
        continuous_weight_updates: True is refused, as it is on an IPU.
        outfeed_loss: outfeed the loss alone, in place of the last stage's outputs.
        accumulate_outfeed: outfeed one sum for each step, in place of an entry for each micro-batch.
        accumulate_outfeed_dtype: the dtype of those sums, or a function from a tensor to one. None is each tensor's
            own.
        outfeed_mask: a flag for each output of the last stage, in training; those that are True are not outfed. None
            outfeeds all.
        reduction_method: a `ReductionMethod` or its name: how the micro-batches' gradients are combined.
        name: the name scope of the pipeline's ops. None is "pipeline".
        pipeline_depth: the older name of `gradient_accumulation_count`.
        optimizer_stage: the form of `optimizer_function` from before SDK 1.2. It calls the optimizer itself, and
            returns tensors to outfeed, then ops. It runs after every micro-batch and nothing is accumulated, so stages
            cannot overlap.
        replicas: the number of data-parallel replicas. Each takes its own elements of the infeed.
        recompute: whether to redo forward passes instead of stashing their values: one flag, or one for each stage.
        devices: TensorFlow device names. Where there are too few, neighbouring logical devices share one, and replicas
            take turns. None takes the cluster's, or all GPUs, or else the CPU, where each logical device is a thread.
        jit: True compiles with XLA whatever cannot hide an error by it, and False nothing. None leaves it to `kernels`.
        kernels: a `Kernels`, or its text. If this and `jit` are None, the engine chooses, by timing where that pays.
        expected_steps: the length of the whole run, from which the engine judges whether timing kernels pays. None
            counts on 1,000 steps.
        merge_weight_gradients: how many micro-batches share one matrix product for a weight's gradient. It must divide
            the count.
        precision: a `PrecisionPolicy`. None computes in the types that the stages use.
        backend: "engine" or "graphcore". None takes `$PIPESTAGES_BACKEND`, or else the one that is installed.

    Returns:
        The op that makes `repeat_count` steps.

    Example:
        >>> import pipestages as ps
        >>> import tensorflow.compat.v1 as tf
        >>> weight = tf.get_variable("weight", initializer=3.0, use_resource=True)
        >>> def optimizer_function(loss):
        ...     return ps.OptimizerFunctionOutput(tf.train.GradientDescentOptimizer(0.25), loss)
        >>> infeed, outfeed = ps.InfeedQueue(tf.data.Dataset.from_tensors(1.0).repeat()), ps.OutfeedQueue()
        >>> op = ps.pipeline(
        ...     [lambda x: x * weight, tf.square], 2, repeat_count=2, infeed_queue=infeed, outfeed_queue=outfeed,
        ...     optimizer_function=optimizer_function, reduction_method="mean")
        >>> (losses,) = outfeed.dequeue()
        >>> with ps.Session() as session:
        ...     _ = session.run([weight.initializer, infeed.initializer])
        ...     session.run(op)
        ...     session.run(losses).tolist()
        [9.0, 9.0, 2.25, 2.25]
    """
    backend = choose_backend(backend)
    count = spec.checked_count(gradient_accumulation_count, pipeline_depth)
    merged = whole_number("merge_weight_gradients", merge_weight_gradients, 1)
    training = _training(optimizer_function, optimizer_stage, reduction_method, gradient_accumulation_dtype, merged)
    if continuous_weight_updates:
        raise NotImplementedError("Continuous weight updates exist on no back end: a step has one update, at its end.")
    serialized = whole_number("batch_serialization_iterations", batch_serialization_iterations, 1)
    if merged > 1:
        _check_merging(training, merged, count, serialized)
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
        outputs=checked_outputs(outputs, training),
        training=training,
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


def _training(function: Any, stage: Any, reduction_method: Any, dtype: Any, merged: int) -> Optional[spec.TrainingSpec]:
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
    return spec.TrainingSpec(function, stage, method, dtype, merged)


def _check_merging(training: Optional[spec.TrainingSpec], size: int, count: Any, serialized: int) -> None:
    if not (training and training.optimizer_function) or training.reduction_method is ReductionMethod.RUNNING_MEAN:
        raise UserError("merge_weight_gradients needs an optimizer_function, and the reduction SUM or MEAN.")
    if not isinstance(count, int) or count * serialized % size:
        found = count * serialized if isinstance(count, int) else "a tensor"
        raise UserError(f"merge_weight_gradients is {size}, which must divide the count of micro-batches, {found}.")


def _schedule(schedule: object, batch_serialization_iterations: int) -> Union[PipelineSchedule, Schedule]:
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


def checked_outputs(outputs: spec.Outputs, training: Optional[spec.TrainingSpec]) -> spec.Outputs:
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
