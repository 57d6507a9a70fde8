"""The engine's compiler from end to end."""

from dataclasses import replace

from pipestages import tfcompat
from pipestages.base.notices import report_once
from pipestages.core.spec import STATE_SHARDING, PipelineSpec
from pipestages.engine.analyse.collections import clean_collections
from pipestages.engine.analyse.dataflow import Dataflow, Rate
from pipestages.engine.analyse.refusals import refuse_what_would_differ
from pipestages.engine.buffers.feeds import RUN_LOCKS
from pipestages.engine.devices.placement import Placement, place
from pipestages.engine.devices.variables import place_ops
from pipestages.engine.lower.lowering import Analysis, Counts, Lowering
from pipestages.engine.lower.randomness import Seeder
from pipestages.engine.lower.tables import action_kinds
from pipestages.engine.registry import BuiltPipeline, register
from pipestages.engine.trace.rewrites import simplify
from pipestages.engine.trace.tracer import trace_pipeline
from pipestages.engine.tuning.choice import choose_kernels
from pipestages.graph.device_names import worker_of
from pipestages.graph.effects import EffectFinder
from pipestages.tfcompat import tf


def build_pipeline(spec: PipelineSpec) -> tf.Operation:
    graph = tf.get_default_graph()
    enclosing = None if graph.building_function else tfcompat.control_flow_context(graph)
    if not (tfcompat.at_top_level(graph) or (enclosing and enclosing.IsWhileContext())):  # ipu_compat's loops.repeat
        raise ValueError(
            "pipeline() builds a graph op: call it inside `with tf.Graph().as_default():` or with eager execution "
            "disabled, and outside every tf.function, loop and conditional. To loop, use repeat_count."
        )
    placement, finder = place(spec), EffectFinder(graph)
    first_op = len(graph.get_operations())
    trace = trace_pipeline(spec, placement)
    spec = replace(spec, replicas=trace.context.replicas)  # Graphcore's ipu_shard can lower it from inside a stage
    placement = place(spec)
    with tf.control_dependencies(None):  # as in the trace: the caller's are for the whole op
        simplify(trace, finder)
    flow = Dataflow(trace, finder)
    clean_collections(flow)
    refuse_what_would_differ(flow, spec)
    _report(spec, flow)
    _report_placement(spec, placement)
    with tf.name_scope(spec.name) as scope, tfcompat.control_flow_version(1):
        counts = _counts(spec)
        trains = bool(spec.training and spec.training.optimizer_function)
        kinds = action_kinds(spec, counts.micro_batches, trains)
        analysis = Analysis(spec, flow, placement, Seeder(flow.ops, finder), kinds)
        needs = choose_kernels(analysis, counts)
        lowering = Lowering(analysis, counts, needs.kernels)
        with tf.control_dependencies([lowering.run()]):
            op = tf.no_op(scope)
    place_ops(graph.get_operations()[first_op:], placement)
    register(BuiltPipeline(op, spec, flow, lowering.partition, placement, needs, lowering.step_counter))
    graph.add_to_collection(RUN_LOCKS, lowering.lock)
    return op


def _counts(spec: PipelineSpec) -> Counts:
    count = spec.count
    if not isinstance(count, int):
        count = tf.reshape(tf.cast(count, tf.int32), [])
        with tf.control_dependencies([tf.Assert(count > 0, ["gradient_accumulation_count must be 1 or more:", count])]):
            count = tf.identity(count)
    count *= spec.batch_serialization_iterations
    if spec.training and spec.training.optimizer_stage:  # every micro-batch is a step
        return Counts(1, count * spec.repeat_count)
    return Counts(count, spec.repeat_count)


def _report_placement(spec: PipelineSpec, placement: Placement) -> None:
    if spec.divides_optimizer_state and placement.copies == 1:
        report_once(
            f"{STATE_SHARDING} has no effect here: no replica has devices of its own, so the state exists only once."
        )
    idle = sorted(set(map(worker_of, placement.names)) - set(map(worker_of, placement.used)))
    if idle:
        report_once(f"The pipeline has no work for {', '.join(idle)}. More stages or more replicas would use them.")


def _report(spec: PipelineSpec, flow: Dataflow) -> None:
    hints = [name for name in spec.hints if name != STATE_SHARDING]
    if hints:
        report_once(f"These options are for IPUs, and have no effect on this back end: {', '.join(hints)}.")
    for op in flow.ops:
        if flow.effects(op).unseedable and flow.rates[op] is not Rate.RUN:
            report_once(
                f"{flow.effects(op).unseedable} in {flow.place_of(op)} has no stateless form. It keeps its own random "
                "stream, which a resumed run does not continue."
            )
