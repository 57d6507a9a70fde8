"""The IPU's limits on the arguments of `pipeline()`. The Graphcore back end refuses what breaks them."""

import dataclasses
from typing import Iterator, List, Set

from pipestages.core.options import RecomputationMode, ReductionMethod
from pipestages.core.spec import PipelineSpec
from pipestages.portability.finding import Finding
from pipestages.schedule import PipelineSchedule

GROUPED, INTERLEAVED, SEQUENTIAL = PipelineSchedule.Grouped, PipelineSchedule.Interleaved, PipelineSchedule.Sequential
_SCHEDULES = (GROUPED, INTERLEAVED, SEQUENTIAL)
_SCHEDULES_OF_MODE = {
    RecomputationMode.RecomputeThenBackpropagate: (GROUPED, INTERLEAVED),
    RecomputationMode.RecomputeAndBackpropagateInterleaved: (GROUPED, SEQUENTIAL),
}
LOSS_WEIGHT = Finding(
    "engine_option",
    "loss_weight has no IPU form: there every micro-batch counts the same. Scale the loss by a fixed number instead.",
)


def spec_findings(spec: PipelineSpec, io_tiles: bool = False) -> List[Finding]:
    """The findings that need no trace of a stage. `io_tiles` says whether the IPUs set tiles aside for feeds."""
    options = [Finding("engine_option", message) for message in _engine_options(spec)]
    findings = [*_schedule(spec), *options, *_layout(spec), *_batch_serialization(spec)]
    if spec.schedule in _SCHEDULES:
        findings += [*_count(spec, io_tiles), *_recomputation(spec)]
    return findings


def scheduled_for_ipus(spec: PipelineSpec, io_tiles: bool = False) -> PipelineSpec:
    """`spec`, under Sequential if it has nothing to overlap and its own schedule would be refused.

    That goes for a single stage, and for inference on one IPU. The vendor's applications run both without a pipeline,
    so their configs heed no rule on the count.
    """
    if len(spec.stages) > 1:
        infers_on_one_ipu = not spec.training and len(set(spec.flat_device_mapping)) == 1
        if not infers_on_one_ipu or (spec.schedule in _SCHEDULES and not list(_count(spec, io_tiles))):
            return spec
    recomputation = dataclasses.replace(spec.recomputation, mode=RecomputationMode.Auto)
    return dataclasses.replace(spec, schedule=SEQUENTIAL, recomputation=recomputation)


def ipu_count(spec: PipelineSpec) -> int:
    """How many IPUs the pipeline takes. Each replica gets a power of two of them."""
    return 2 ** max(spec.flat_device_mapping).bit_length() * spec.replicas


def count_multiple(spec: PipelineSpec) -> int:
    """The number that `gradient_accumulation_count` has to be a multiple of."""
    stages = len(spec.stages)
    if spec.schedule is SEQUENTIAL:
        return 1
    if spec.training:
        return 2 * stages if spec.schedule is GROUPED else stages
    return stages if spec.schedule is GROUPED else _overlapping_rotations(spec)


def _overlapping_rotations(spec: PipelineSpec) -> int:
    """How many micro-batches Interleaved inference has in flight: those that never need one device at one time."""
    devices = [set(stage.devices) for stage in spec.stages]
    kept: List[List[Set[int]]] = []
    for shift in range(len(devices)):
        rotation = devices[shift:] + devices[:shift]
        if all(mine.isdisjoint(theirs) for other in kept for mine, theirs in zip(rotation, other)):
            kept.append(rotation)
    return len(kept)


def _schedule_name(spec: PipelineSpec) -> str:
    return spec.schedule.name if isinstance(spec.schedule, PipelineSchedule) else "a table of your own"


def _schedule(spec: PipelineSpec) -> Iterator[Finding]:
    if spec.schedule not in _SCHEDULES:
        yield Finding(
            "schedule",
            f"pipeline_schedule is {_schedule_name(spec)}, but IPUs have only Grouped, Interleaved and Sequential. "
            "Use Grouped, which takes any device_mapping; the results are the same.",
        )


def _engine_options(spec: PipelineSpec) -> Iterator[str]:
    if spec.devices is not None:
        yield "devices is for the engine. On IPUs, place the stages with device_mapping alone."
    if spec.training and spec.training.merged > 1:
        yield "merge_weight_gradients is for the engine. Leave it at 1."
    if spec.jit is not None:
        yield "jit is for the engine; an IPU compiles everything. Leave it at None."
    for name in ("kernels", "expected_steps"):
        if getattr(spec, name) is not None:
            yield f"{name} is for the engine's choice of kernels. Leave it at None."
    if len(set(spec.recomputation.stages)) > 1:
        yield "recompute differs between stages, but IPUs have one switch. Give True or False."
    if spec.training and spec.training.optimizer_stage:
        yield "optimizer_stage is older than SDK 1.2. Use optimizer_function."


def _layout(spec: PipelineSpec) -> Iterator[Finding]:
    devices = [device for stage in spec.stages for device in stage.devices]
    if spec.training and spec.schedule is INTERLEAVED and len(set(devices)) < len(devices):
        yield Finding(
            "schedule",
            f"The pipelining schedule Interleaved trains only with an IPU for each stage, but device_mapping is "
            f"{devices}. Use Grouped or Sequential.",
        )


def _count(spec: PipelineSpec, io_tiles: bool) -> Iterator[Finding]:
    count, multiple = spec.count, count_multiple(spec)
    work = f"{_schedule_name(spec)} {'training' if spec.training else 'inference'} of {len(spec.stages)} stages"
    rule = f"For {work} on IPUs, gradient_accumulation_count must be"
    if not isinstance(count, int):
        if multiple > 1:
            yield Finding("count", f"{rule} a multiple of {multiple}. Feed no other value.", refused=False)
    elif io_tiles and spec.schedule is GROUPED:
        if count < multiple + 2:
            yield Finding("count", f"{rule} {multiple + 2} or more with I/O tiles, not {count}.")
    elif count % multiple:
        larger = count + -count % multiple
        yield Finding("count", f"{rule} a multiple of {multiple}, such as {larger}, not {count}. Sequential takes any.")


def _recomputation(spec: PipelineSpec) -> Iterator[Finding]:
    mode = spec.recomputation.mode
    allowed = _SCHEDULES_OF_MODE.get(mode, _SCHEDULES)
    if spec.schedule not in allowed:
        yield Finding(
            "recomputation",
            f"On IPUs, recomputation_mode {mode.name} does not support {_schedule_name(spec)}. "
            f"Use Auto, or the schedule {' or '.join(schedule.name for schedule in allowed)}.",
        )


def _batch_serialization(spec: PipelineSpec) -> Iterator[Finding]:
    needs = {
        "the Sequential schedule": spec.schedule is SEQUENTIAL,
        "reduction_method SUM": not spec.training or spec.training.reduction_method is ReductionMethod.SUM,
        "all stages on one IPU": len(set(spec.flat_device_mapping)) == 1,
    }
    for need, is_met in needs.items():
        if spec.batch_serialization_iterations > 1 and not is_met:
            yield Finding(
                "batch_serialization",
                f"On IPUs, batch_serialization_iterations={spec.batch_serialization_iterations} needs {need}. "
                "Or multiply gradient_accumulation_count by it instead, which gives the same results.",
            )
