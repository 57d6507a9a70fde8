"""Traces `compute_gradients`, and takes each variable's gradient apart into terms that can be accumulated alone."""

from dataclasses import dataclass
from typing import Any, List, NamedTuple, Optional, Tuple, Union

from pipestages import tfcompat
from pipestages.core.options import OptimizerFunctionOutput
from pipestages.core.spec import chosen_dtype
from pipestages.engine.trace import marks
from pipestages.engine.trace.control_flow import keep_none_gradients
from pipestages.engine.trace.recorder import Origin, Phase, Recorder
from pipestages.graph.walking import differentiable_ancestors
from pipestages.tfcompat import tf


class Term(NamedTuple):
    """A dense summand, or with `rows` a sparse one."""

    values: tf.Tensor
    rows: Optional[tf.Tensor] = None


@dataclass(frozen=True, eq=False)
class Gradient:
    """`total` is the placeholder that `apply_gradients` got for the accumulated sum of `terms`.

    A gradient that stays sparse is two of these. Each has the `field` of its terms that it strings together.
    """

    variable: tf.Variable
    terms: Tuple[Term, ...]
    total: tf.Tensor
    field: Optional[str] = None


def trace_gradients(
    recorder: Recorder, optimization: OptimizerFunctionOutput, last_stage: int, dtype: Any, keeps_rows: bool
) -> Tuple[List[Gradient], List[Tuple[Optional[tf.Tensor], tf.Variable]]]:
    """Return the gradients, and the pairs for `apply_gradients`, with None wherever `compute_gradients` gave it."""
    _refuse_outer_control_flow(optimization.loss)
    keep_none_gradients(optimization.loss)
    with recorder.scope(Origin(Phase.FORWARD, last_stage)):
        loss = marks.mark(optimization.loss, marks.Meaning.ARRIVAL, last_stage)
    with recorder.scope(Origin(Phase.BACKWARD), "the optimizer's compute_gradients"):
        computed = optimization.opt.compute_gradients(
            loss, *optimization.compute_gradients_args, **optimization.compute_gradients_kwargs
        )
        terms = [(variable, value, None if value is None else tuple(_terms(value))) for value, variable in computed]
    gradients: List[Gradient] = []
    pairs = []
    with recorder.scope(Origin(Phase.UPDATE)):
        for variable, value, summands in terms:
            total = None
            with tf.device(variable.device):
                if summands is not None and keeps_rows and isinstance(value, tf.IndexedSlices):
                    values = tf.placeholder(variable.dtype, [None, *variable.shape[1:]], "gradient_values")
                    rows = tf.placeholder(value.indices.dtype, [None], "gradient_rows")
                    gradients += [
                        Gradient(variable, summands, values, "values"),
                        Gradient(variable, summands, rows, "rows"),
                    ]
                    total = tf.IndexedSlices(values, rows, tf.constant(variable.shape.as_list(), rows.dtype))
                elif summands is not None:
                    total = tf.placeholder(chosen_dtype(dtype, variable), variable.shape, "accumulated_gradient")
                    gradients.append(Gradient(variable, summands, total))
            pairs.append((total, variable))
    return gradients, pairs


def _refuse_outer_control_flow(loss: tf.Tensor) -> None:
    junctions = [tensor for tensor in differentiable_ancestors([loss]) if tfcompat.in_v1_control_flow(tensor.op)]
    handles = {variable.op.outputs[0] for variable in tf.trainable_variables()}
    for handle in differentiable_ancestors(junctions) & handles:
        raise ValueError(
            f"The loss depends on {handle.op.name} through a version 1 conditional or loop that was made outside the "
            "pipeline, which cannot be differentiated there. Make it inside the stage that uses it."
        )


def _terms(gradient: Union[tf.Tensor, tf.IndexedSlices]) -> List[Term]:
    """Undo the sums that `tf.gradients` made for a variable with several uses.

    Each stage then accumulates its own part of a tied weight, and an embedding's rows never become a dense table.
    """
    if isinstance(gradient, tf.IndexedSlices):
        return _sparse_terms(gradient.values, gradient.indices)
    tensor = _behind_identities(tf.convert_to_tensor(gradient))
    op = tensor.op
    if op.type == "AddN":
        return [term for summand in op.inputs for term in _terms(summand)]
    if op.type == "UnsortedSegmentSum" and op.inputs[1].shape.rank == 1 and tensor.shape.rank:
        # This op drops negative rows, which a scatter would refuse. Zeros in their place keep the shapes fixed.
        values, rows = op.inputs[0], op.inputs[1]
        is_kept = tf.reshape(rows >= 0, [-1] + [1] * (tensor.shape.rank - 1))
        return [Term(tf.where_v2(is_kept, values, tf.zeros([], values.dtype)), tf.maximum(rows, 0))]
    return [Term(tensor)]


def _sparse_terms(values: tf.Tensor, rows: tf.Tensor) -> List[Term]:
    joins = [_behind_identities(values).op, _behind_identities(rows).op]
    if all(op.type == "ConcatV2" and tf.get_static_value(op.inputs[-1]) == 0 for op in joins):
        pieces = [list(op.inputs)[:-1] for op in joins]
        # Only TensorFlow's own merging of sparse gradients is known to cut values and rows at the same places.
        if len(pieces[0]) == len(pieces[1]) and joins[0].name.split("/")[:-1] == joins[1].name.split("/")[:-1]:
            return [term for pair in zip(*pieces) for term in _sparse_terms(*pair)]
    return [Term(values, rows)]


def _behind_identities(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type == "Identity" and marks.mark_of(tensor.op).meaning in (None, marks.Meaning.GRADIENT):
        tensor = tensor.op.inputs[0]
    return tensor
