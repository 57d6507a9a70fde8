"""`check_portable`: all the checks, on a pipeline that the engine has traced."""

from typing import Dict, Iterator, List

from pipestages.engine import BuiltPipeline, Dataflow, built_pipelines, find_built
from pipestages.errors import UserError
from pipestages.graph.effects import variable_of
from pipestages.portability.finding import Finding, listed
from pipestages.portability.limits import LOSS_WEIGHT, ipu_count, scheduled_for_ipus, spec_findings
from pipestages.portability.operations import operation_findings
from pipestages.portability.scopes import capture_findings, variable_findings
from pipestages.portability.values import feed_findings, output_findings, write_finding
from pipestages.tfcompat import tf


def check_portable(op: tf.Operation, *, io_tiles: bool = False) -> List[Finding]:
    """List what Graphcore's SDK 3.4 would refuse in a pipeline, or do differently from the engine. It needs no IPU.

    Args:
        op: what `pipeline()` returned on the engine.
        io_tiles: the IPUs will have I/O tiles, with which Grouped takes other counts.

    Returns:
        A list of `Finding`s, with the refusals first.

    Example:
        >>> import pipestages as ps
        >>> import tensorflow.compat.v1 as tf
        >>> infeed = ps.InfeedQueue(tf.data.Dataset.from_tensors(1.0).repeat())
        >>> op = ps.pipeline([tf.square, tf.negative], 3, infeed_queue=infeed, outfeed_queue=ps.OutfeedQueue())
        >>> [finding.kind for finding in ps.check_portable(op)]  # 3 is no multiple of the 2 stages
        ['count']
    """
    built = _find(op)
    spec, flow = built.spec, built.flow
    findings = [
        *spec_findings(scheduled_for_ipus(spec, io_tiles), io_tiles),
        *([] if flow.trace.loss_weight is None else [LOSS_WEIGHT]),
        *_precision(built),
        *_neighbours(built),
        *_feeds(flow),
        *_outputs(built),
        *capture_findings(built),
        *variable_findings(built),
        *_writes(flow),
        *operation_findings(flow, trains=spec.training is not None),
    ]
    return sorted(findings, key=lambda finding: not finding.refused)


def _find(op: tf.Operation) -> BuiltPipeline:
    if not isinstance(op, tf.Operation):
        raise TypeError(f"check_portable takes the op that pipeline() returned, not {type(op).__name__}.")
    built = find_built(op)
    if built is not None:
        return built
    raise UserError(
        f"{op.name} is not an op that pipeline() returned on the engine, whose trace check_portable reads. "
        "On Graphcore's TensorFlow, build the pipeline and its queues with backend='engine' to check it."
    )


def _precision(built: BuiltPipeline) -> Iterator[Finding]:
    if built.spec.rewrite_forward and any(t.dtype == tf.bfloat16 for op in built.flow.ops for t in op.outputs):
        yield Finding("dtype", "The precision policy computes in bfloat16, which IPUs lack. Use float16.")


def _neighbours(built: BuiltPipeline) -> Iterator[Finding]:
    own = ipu_count(built.spec)
    for other in built_pipelines(built.op.graph):
        if ipu_count(other.spec) != own:
            yield Finding(
                "ipu_count",
                f"This pipeline takes {own} IPUs, but {other.op.name} in the same graph takes {ipu_count(other.spec)}, "
                "and an IPU device has one size. Give each a graph or a device_ordinal of its own.",
            )


def _feeds(flow: Dataflow) -> Iterator[Finding]:
    yield from feed_findings("the infeed", flow.trace.elements)
    for enqueue in flow.trace.context.enqueues:
        yield from feed_findings(f"the outfeed of {flow.place_of(enqueue.op)}", enqueue.tensors)


def _outputs(built: BuiltPipeline) -> Iterator[Finding]:
    trace = built.flow.trace
    inner = len(trace.calls) - len(built.spec.stages[-1].functions)
    for number, (title, (_, outputs)) in enumerate(zip(trace.titles, trace.calls)):
        yield from output_findings(built.spec, title, number >= inner, outputs)


def _writes(flow: Dataflow) -> Iterator[Finding]:
    written: Dict[str, List[str]] = {}
    for handle, ops in flow.state.items():
        for op in ops:
            if any(variable_of(op.inputs[index]) is handle for index in flow.effects(op).writes):
                written.setdefault(flow.place_of(op), []).append(handle.op.name)
    return (write_finding(title, listed(names)) for title, names in written.items())
