"""Applies a precision policy to the description of a pipeline."""

import dataclasses
import functools
from typing import Any, Callable, List, Sequence, Tuple

from pipestages.base.notices import report_once
from pipestages.core.backends import ENGINE
from pipestages.core.spec import PipelineSpec, Stage, StageFunction, TrainingSpec
from pipestages.errors import UserError
from pipestages.precision.autocast import Autocast, Made
from pipestages.precision.settings import Settings
from pipestages.precision.update import adapted
from pipestages.tfcompat import is_tensor, nest, tf


def with_policy(policy: Settings, spec: PipelineSpec, backend: str) -> PipelineSpec:
    """`spec` with its functions under `policy`.

    On the engine, the stages are converted once all are traced. TensorFlow seeds an initializer by the number of
    ops before it, so ops added between two stages would make the initial weights depend on the cuts. The vendor traces
    each stage into a graph of its own, where added ops are not counted.
    """
    if policy == type(policy)():
        return spec
    if spec.training:
        spec = dataclasses.replace(spec, training=_training(policy, spec.training))
    if backend == ENGINE:
        rewrite = functools.partial(_rewrite, policy) if policy.autocast else None
        return dataclasses.replace(spec, rewrite_forward=rewrite, dynamic_shapes=bool(policy.dynamic_shapes))
    if policy.dynamic_shapes:
        report_once("dynamic_shapes has no effect on IPUs, which need fixed shapes.")
    return dataclasses.replace(spec, stages=tuple(_cast_stages(policy, spec.stages))) if policy.autocast else spec


def cast(policy: Settings, function: StageFunction) -> StageFunction:
    """`function`, with the ops that it makes converted as soon as it returns."""
    return _converting(policy, function, [], []) if policy.autocast else function


def _rewrite(policy: Settings, ops: List[tf.Operation], outputs: Any) -> Tuple[Made, Any]:
    autocast = Autocast(policy)
    made = autocast.convert(ops)
    if not made:
        report_once(
            f"Autocast to {policy.autocast} has no effect: no float32 op of the stages is in low_precision_ops."
        )
    return made, autocast.converted(outputs)


def _cast_stages(policy: Settings, stages: Sequence[Stage]) -> List[Stage]:
    handed: List[List[List[bool]]] = [[]] + [[[] for _ in stage.functions] for stage in stages]
    return [
        dataclasses.replace(
            stage, functions=tuple(_converting(policy, one, before, own) for one, own in zip(stage.functions, after))
        )
        for stage, before, after in zip(stages, handed, handed[1:])
    ]


def _converting(
    policy: Settings, function: StageFunction, received: List[List[bool]], sent: List[bool]
) -> Callable[..., Any]:
    """Wrap a stage that has a graph of its own. `sent` tells each stage which of its arguments are rounded."""

    @functools.wraps(function)
    def converting(*arguments: Any, **keywords: Any) -> Any:
        if tf.executing_eagerly():
            raise UserError("Autocast rewrites a graph. Call this inside `with tf.Graph().as_default():`.")
        graph, autocast = tf.get_default_graph(), Autocast(policy)
        first = len(graph.get_operations())
        outputs = function(*arguments, **keywords)
        flags = [flag for branch in received for flag in branch]
        autocast.rounded.update(value for value, flag in zip(nest.flatten(arguments), flags) if flag)
        autocast.convert(graph.get_operations()[first:])
        outputs = autocast.converted(outputs)
        sent[:] = [is_tensor(value) and value in autocast.rounded for value in nest.flatten(outputs)]
        return outputs

    return converting


def _training(policy: Settings, training: TrainingSpec) -> TrainingSpec:
    if training.optimizer_function:
        return dataclasses.replace(training, optimizer_function=adapted(policy, training.optimizer_function))
    if policy.autocast == "float16":
        raise UserError("float16 needs loss scaling, which cannot reach into optimizer_stage. Use optimizer_function.")
    if policy.fused_adam is not None or policy.fused_clip_norm is not None:
        report_once("fused_adam and fused_clip_norm have no effect on optimizer_stage. Use optimizer_function.")
    return training
