"""A pipeline's description as one call of the vendor's `pipelining_ops.pipeline`."""

from typing import Any, Dict

from pipestages import tfcompat
from pipestages.core.options import PipelineStageOptions, RecomputationMode
from pipestages.core.spec import ALL_DEVICES, PipelineSpec
from pipestages.errors import UserError
from pipestages.graphcore import sdk, system
from pipestages.graphcore.one_stage import with_two_stages
from pipestages.graphcore.ops import Tracing, tracing
from pipestages.graphcore.outputs import output_keywords
from pipestages.graphcore.stages import with_watched_stages
from pipestages.graphcore.sums import with_summable_outputs
from pipestages.graphcore.training import training_keywords
from pipestages.portability.finding import refuse
from pipestages.portability.limits import ipu_count, scheduled_for_ipus, spec_findings
from pipestages.schedule import PipelineSchedule
from pipestages.tfcompat import tf


def build_pipeline(spec: PipelineSpec) -> tf.Operation:
    is_compiled = tfcompat.in_xla_computation()
    if not (is_compiled or tfcompat.at_top_level(tf.get_default_graph())):
        raise ValueError(
            "pipeline() builds a graph op: call it in graph mode, at the top level of a graph or in a function given "
            "to ipu_compiler.compile. To loop, use repeat_count."
        )
    io_tiles = system.has_io_tiles()
    spec = scheduled_for_ipus(spec, io_tiles)
    refuse(spec_findings(spec, io_tiles))
    _check_release(spec)
    spec = with_two_stages(with_summable_outputs(with_watched_stages(spec)))
    ordinal = _device_ordinal(spec)
    with tracing(Tracing(spec.replicas)) as pipeline:
        keywords = sdk.accepted(
            sdk.get("pipeline"),
            {**_layout(spec), **_hints(spec), **training_keywords(spec, pipeline), **output_keywords(spec, ordinal)},
        )
        system.require(system.Need(ordinal, ipu_count(spec), all(spec.recomputation.stages)))
        if is_compiled:
            return _call(keywords, spec.count, *spec.inputs)
        return _compile(keywords, spec, ordinal)


def _compile(keywords: Dict[str, Any], spec: PipelineSpec, ordinal: int) -> tf.Operation:
    """A count that is a number has to stay one, so only tensors go through the compiler's inputs."""
    fixed = [spec.count] if isinstance(spec.count, int) else []
    inputs = [tf.convert_to_tensor(value) for value in (spec.count, *spec.inputs)[len(fixed) :]]
    with sdk.get("ipu_scope")(f"/device:IPU:{ordinal}"):
        compiled = sdk.call("compile", computation=lambda *values: _call(keywords, *fixed, *values), inputs=inputs)
    if sdk.find("move_variable_initialization_to_cpu"):
        sdk.call("move_variable_initialization_to_cpu")  # or each initializer would be compiled for the IPU
    return compiled if isinstance(compiled, tf.Operation) else tf.group(compiled)


def _call(keywords: Dict[str, Any], count: Any, *inputs: Any) -> tf.Operation:
    spelling = (
        "gradient_accumulation_count" if sdk.takes("pipeline", "gradient_accumulation_count") else "pipeline_depth"
    )
    return sdk.call("pipeline", inputs=list(inputs), **{spelling: count}, **keywords)


def _check_release(spec: PipelineSpec) -> None:
    """Refuse what no keyword stands for, and an older release would misread."""
    if not sdk.takes("pipeline", "outfeed_mask"):  # it came in 2.2, as these two did
        if any(stage.concurrent for stage in spec.stages):
            raise sdk.refusal("concurrent stages", "2.2", "Make each function a stage")
        if any(ALL_DEVICES in stage.devices for stage in spec.stages):
            raise sdk.refusal(f"{ALL_DEVICES} in device_mapping", "2.2", "Map the stage to one IPU")
    # The only mark that 2.3 left on a signature is this option.
    if not isinstance(spec.count, int) and not sdk.takes("PipelineStageOptions", "slice_options"):
        raise sdk.refusal("a tensor as gradient_accumulation_count", "2.3", "Give a number")


def _device_ordinal(spec: PipelineSpec) -> int:
    """The pipeline runs on the IPU device that its queues belong to."""
    ordinals = [queue.native.device_ordinal for queue in (spec.infeed, spec.outputs.queue) if queue is not None]
    if len(set(ordinals)) > 1:
        raise UserError(
            f"The infeed has device_ordinal {ordinals[0]} and the outfeed {ordinals[1]}. Give both the same."
        )
    return ordinals[0] if ordinals else 0


def _layout(spec: PipelineSpec) -> Dict[str, Any]:
    mode, serialized = spec.recomputation.mode, spec.batch_serialization_iterations
    modes = sdk.find("RecomputationMode") or RecomputationMode  # without the enum, the keyword is refused too
    return {
        "computational_stages": [list(one.functions) if one.concurrent else one.functions[0] for one in spec.stages],
        "device_mapping": [list(stage.devices) if stage.concurrent else stage.devices[0] for stage in spec.stages],
        "pipeline_schedule": sdk.get("PipelineSchedule")[PipelineSchedule.parse(spec.schedule).name],
        "recomputation_mode": None if mode is RecomputationMode.Auto else modes[mode.name],
        "repeat_count": spec.repeat_count,
        "batch_serialization_iterations": serialized if serialized > 1 else None,
        "infeed_queue": spec.infeed and spec.infeed.native.for_replicas(spec.replicas),
        "name": spec.name,
    }


def _hints(spec: PipelineSpec) -> Dict[str, Any]:
    # A release that has no switch for some offloading or sharding does none, which is what False asks for.
    wanted = {name: value for name, value in spec.hints.items() if value is not False or sdk.takes("pipeline", name)}
    return {name: _translated(value) for name, value in wanted.items()}


def _translated(hint: Any) -> Any:
    if isinstance(hint, (list, tuple)):
        return [_translated(options) for options in hint]
    if isinstance(hint, PipelineStageOptions):
        return sdk.call("PipelineStageOptions", **{name: options or None for name, options in vars(hint).items()})
    return hint
