"""Rewrites of the traced ops that keep every value, and leave less to stash or to order."""

from typing import List, Optional, Set

from pipestages import tfcompat
from pipestages.engine.trace.recorder import Phase
from pipestages.engine.trace.tracer import Trace
from pipestages.graph.effects import EffectFinder, chosen_seeds, variable_of
from pipestages.tfcompat import tf

_OTHER_DISTRIBUTIONS = {"RandomGamma": "StatelessRandomGammaV2", "RandomPoissonV2": "StatelessRandomPoisson"}


def simplify(trace: Trace, effects: EffectFinder) -> None:
    origins = trace.origins
    for op in origins:
        _use_own_handles(op)
        if origins[op].phase is Phase.UPDATE:
            _read_old_style_variables_afresh(op, trace)
    in_stages = [op for op, origin in origins.items() if origin.phase is not Phase.UPDATE]
    written = {op.inputs[index] for op in in_stages for index in effects.of(op).writes}
    for op in in_stages:
        with tf.device("" if "_class" in op.node_def.attr else op.device):  # a lookup need not stay beside its table
            outputs = _from_static_shapes(op) or _gather_from_value(op, written)
            outputs = outputs or _shuffle_by_sorting(op) or _from_a_drawn_seed(op)
        for old, new in zip(op.outputs, outputs or ()):
            _adopt(new.op, op, trace)
            new.set_shape(old.shape)
            tfcompat.redirect(old, new, old.consumers())


def _use_own_handles(op: tf.Operation) -> None:
    """Backward loops take their handles from the outputs of forward loops, which would make those look like data."""
    for index, tensor in enumerate(list(op.inputs)):
        handle = variable_of(tensor) if tensor.dtype == tf.resource else None
        if handle is not None and handle is not tensor:
            tfcompat.replace_input(op, index, handle)


def _read_old_style_variables_afresh(op: tf.Operation, trace: Trace) -> None:
    """Such a variable's one read op shares its buffer, so optimizers expect it to show what they just wrote."""
    for index, tensor in enumerate(list(op.inputs)):
        read = tensor.op
        if read not in trace.origins and read.type == "Identity" and tfcompat.is_ref(read.inputs[0]):
            tfcompat.replace_input(op, index, read.inputs[0])


def _from_static_shapes(op: tf.Operation) -> Optional[List[tf.Tensor]]:
    """Gradients ask for the shapes of activations, which must not be stashed for that alone."""
    if op.type not in ("Shape", "ShapeN", "ZerosLike") or not all(t.shape.is_fully_defined() for t in op.inputs):
        return None
    if op.type == "ZerosLike":
        return [tf.zeros(op.inputs[0].shape, op.outputs[0].dtype)] if op.outputs[0].dtype.is_floating else None
    return [tf.constant(tensor.shape.as_list(), output.dtype) for tensor, output in zip(op.inputs, op.outputs)]


def _gather_from_value(op: tf.Operation, written: Set[tf.Tensor]) -> Optional[List[tf.Tensor]]:
    """A gather straight from a variable makes every later read and update of it copy the whole table."""
    if op.type != "ResourceGather" or op.inputs[0] in written or op.get_attr("batch_dims"):
        return None
    table = tf.raw_ops.ReadVariableOp(resource=op.inputs[0], dtype=op.outputs[0].dtype)
    return [tf.raw_ops.GatherV2(params=table, indices=op.inputs[1], axis=0, name=op.name)]


def _shuffle_by_sorting(op: tf.Operation) -> Optional[List[tf.Tensor]]:
    """RandomShuffle has no form that takes a seed as a tensor."""
    if op.type != "RandomShuffle" or not op.inputs[0].shape.rank:
        return None
    seed, seed2 = chosen_seeds(op)
    keys = tf.raw_ops.RandomUniform(shape=tf.shape(op.inputs[0])[:1], dtype=tf.float64, seed=seed, seed2=seed2)
    return [tf.gather(op.inputs[0], tf.argsort(keys))]


def _from_a_drawn_seed(op: tf.Operation) -> Optional[List[tf.Tensor]]:
    """These have a stateless form, but with other inputs. Its seed is a uniform draw, which the lowering seeds."""
    stateless = getattr(tf.raw_ops, _OTHER_DISTRIBUTIONS.get(op.type, ""), None)
    if stateless is None:
        return None
    (seed, seed2), (samples, parameter) = chosen_seeds(op), op.inputs
    bounds = {"minval": tf.constant(0, tf.int64), "maxval": tf.constant(1 << 62, tf.int64)}
    drawn = tf.raw_ops.RandomUniformInt(shape=[2], seed=seed, seed2=seed2, **bounds)
    shape = tf.concat([samples, tf.shape(parameter, out_type=samples.dtype)], 0)
    more = {"lam": parameter, "dtype": op.outputs[0].dtype} if "Poisson" in op.type else {"alpha": parameter}
    return [stateless(shape=shape, seed=drawn, **more)]


def _adopt(new: tf.Operation, old: tf.Operation, trace: Trace) -> None:
    """Give the ops that replace `old` its origin."""
    trace.origins[new] = trace.origins[old]
    for tensor in new.inputs:
        if tensor.op not in trace.origins and all(tensor is not source for source in old.inputs):
            _adopt(tensor.op, old, trace)
