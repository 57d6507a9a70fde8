"""Errors for programs that would run, but not as a plain loop would."""

from pipestages.core.spec import PipelineSpec
from pipestages.engine.analyse.dataflow import Dataflow, Rate
from pipestages.engine.trace.recorder import Origin, Phase
from pipestages.graph.effects import variable_of
from pipestages.graph.walking import in_order, sources
from pipestages.schedule import PipelineSchedule


def refuse_what_would_differ(flow: Dataflow, spec: PipelineSpec) -> None:
    _refuse_stale_tensors(flow, spec.repeat_count > 1 or bool(spec.training and spec.training.optimizer_stage))
    _refuse_resets(flow)
    if spec.schedule is not PipelineSchedule.Sequential or spec.replicas > 1:
        _refuse_tapes(flow)


def _refuse_stale_tensors(flow: Dataflow, has_several_steps: bool) -> None:
    """Outer tensors follow their variables, except through the ops that have to run where they stand."""
    written = {handle for op in flow.ops if flow.effects(op).writes for handle in flow.variables(op)}
    changing = written if has_several_steps else set(flow.state)
    snapshots = {tensor.op for tensor in flow.trace.inputs}
    for op in flow.at(Rate.RUN):
        if op in snapshots or flow.needs(op) or any(variable_of(tensor) is not None for tensor in op.outputs):
            continue
        ancestors = in_order([op], lambda ancestor: [] if ancestor in snapshots else sources(ancestor))
        for handle in changing.intersection(tensor for ancestor in ancestors for tensor in ancestor.outputs):
            raise ValueError(
                f"{op.name} ({op.type}) was made outside the pipeline and runs once per run, so it cannot follow "
                f"{handle.op.name}, which changes within one. Make it inside the stage or optimizer_function that uses "
                "it, or pass it in `inputs` to hold it fixed."
            )


def _refuse_resets(flow: Dataflow) -> None:
    """Code that loads weights (`set_weights`, `assign`) leaves an op behind which a stage would run every time."""
    for gradient in flow.trace.gradients:
        for op in flow.state.get(gradient.variable.op.outputs[0], ()):
            if op.type == "AssignVariableOp" and flow.rates[op.inputs[1].op] <= Rate.RUN:
                raise ValueError(
                    f"In {flow.place_of(op)}: {op.name} would reset the trained variable {gradient.variable.op.name} "
                    "at every micro-batch. Give the value as its initializer, or assign it outside the stage."
                )


def _refuse_tapes(flow: Dataflow) -> None:
    for op in flow.ops:
        if op.type == "EagerPyFunc" and flow.trace.origins.get(op) == Origin(Phase.BACKWARD):
            raise ValueError(
                f"{op.name} differentiates a tf.py_function, which remembers only its latest call. Use the Sequential "
                "schedule with one replica, or tf.custom_gradient around tf.numpy_function."
            )
