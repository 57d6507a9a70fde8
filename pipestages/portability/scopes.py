"""Checks on the outer tensors and variables that stages use. An IPU traces each stage as a function of its own."""

from typing import Any, Dict, Iterable, Iterator, List, Mapping, Optional, Set, Tuple

from pipestages import tfcompat
from pipestages.core.spec import ALL_DEVICES
from pipestages.engine import BuiltPipeline, Phase, Trace
from pipestages.graph.effects import variable_of
from pipestages.portability.finding import Finding, listed
from pipestages.tfcompat import is_tensor, nest, tf

_Ops = Mapping[tf.Operation, Tuple[tf.Tensor, ...]]  # each op with the inputs that it was made with


def capture_findings(built: BuiltPipeline) -> Iterator[Finding]:
    trace = built.flow.trace
    makers = {op: title for title, ops in trace.recorder.made for op in ops}
    makers.update((tensor.op, "the infeed") for tensor in trace.elements)
    keys = {entry: key for key, entries in trace.collections.items() for entry in entries if is_tensor(entry)}
    seen: Set[tf.Tensor] = set()
    for title, borrowed in _borrowed_tensors(built):
        fresh = [tensor for tensor in borrowed if tensor not in seen and not _is_in_reach(tensor)]
        seen.update(fresh)
        outer = [tensor for tensor in fresh if tensor.op not in makers]
        if outer:
            yield Finding(
                "outer_tensor",
                f"In {title}: {_names(outer)} came from outside the pipeline, which on IPUs only variables can. "
                "Pass it in `inputs`, and return it from each stage on its way; or make it where it is used.",
            )
        closed_over = [tensor for tensor in fresh if tensor.op in makers and tensor not in keys]
        if closed_over:
            yield Finding(
                "closure",
                f"In {title}: {_names(closed_over)} came from {listed(makers[t.op] for t in closed_over)} and is no "
                "argument. On IPUs, return it from each stage on its way.",
            )
        collected = [tensor for tensor in fresh if tensor.op in makers and tensor in keys]
        for key in dict.fromkeys(keys[tensor] for tensor in collected):
            yield _collection_finding(title, key, _names(tensor for tensor in collected if keys[tensor] == key))
    yield from _lazy_regularizers(trace)


def variable_findings(built: BuiltPipeline) -> Iterator[Finding]:
    made = built.flow.trace.recorder.made
    devices = [device for stage in built.spec.stages for device in stage.devices]
    users: Dict[tf.Tensor, Dict[int, str]] = {}
    for device, (title, ops) in zip(devices, made):
        for op, handle in _variable_uses(ops):
            if device != ALL_DEVICES and not _regularizes(op):
                users.setdefault(handle, {}).setdefault(device, f"{title} on device {device}")
    shared: Dict[str, List[str]] = {}
    for handle, places in users.items():
        if len(places) > 1:
            shared.setdefault(" and ".join(places.values()), []).append(handle.op.name)
    for where, names in shared.items():
        yield Finding(
            "shared_variable",
            f"{listed(names)}: used by {where}, but a variable can only be used by pipeline stages on the same IPU. "
            "Map them to one device.",
        )
    names = [handle.op.name for _, ops in made for _, handle in _variable_uses(ops) if tfcompat.is_ref(handle)]
    if names:
        yield Finding("reference_variable", f"IPUs need resource variables. Give {listed(names)} use_resource=True.")


def _collection_finding(title: str, key: str, entries: str) -> Finding:
    return Finding(
        "collection",
        f"In {title}: {entries} came from an earlier stage, through the collection {key!r}. On IPUs a stage sees only "
        "its own entries. Return their sum from stage to stage.",
        refused=key in (tf.GraphKeys.LOSSES, tf.GraphKeys.REGULARIZATION_LOSSES),
    )


def _lazy_regularizers(trace: Trace) -> Iterator[Finding]:
    """Newer TensorFlow builds a regularizer anew wherever its collection is read, so no tensor crosses the stages."""
    owners: Dict[tf.Tensor, str] = {}
    for title, ops in trace.recorder.made:
        uses = _variable_uses(ops)
        names = [h.op.name for op, h in uses if owners.setdefault(h, title) != title and _regularizes(op)]
        if names:
            yield _collection_finding(title, tf.GraphKeys.REGULARIZATION_LOSSES, f"the regularizer of {listed(names)}")


def _borrowed_tensors(built: BuiltPipeline) -> Iterator[Tuple[str, List[tf.Tensor]]]:
    """For each of the user's functions, the tensors that it used without making them or being given them."""
    trace, live = built.flow.trace, set(built.flow.ops)
    for (title, ops), (arguments, outputs) in zip(trace.recorder.made, trace.calls):
        yield title, _borrowed(ops, set(_tensors(arguments)), _tensors(outputs))
    given = set(_tensors([outputs for _, outputs in trace.calls[-len(built.spec.stages[-1].functions) :]]))
    given.update(gradient.total for gradient in trace.gradients)
    for title, ops in trace.recorder.made[len(trace.calls) :]:
        given.update(tensor for op in ops for tensor in op.outputs)
        # Optimizers leave unused ops behind as they set up their slots.
        borrowed = _borrowed({op: inputs for op, inputs in ops.items() if op in live}, given)
        if any(trace.origins[op].phase is Phase.BACKWARD for op in ops):  # gradients rightly use all that stages had
            inputs = set(trace.inputs)
            borrowed = [tensor for tensor in borrowed if tensor.op not in trace.origins and tensor not in inputs]
        yield title, borrowed


def _borrowed(ops: _Ops, given: Set[tf.Tensor], outputs: Iterable[tf.Tensor] = ()) -> List[tf.Tensor]:
    used = [*(tensor for inputs in ops.values() for tensor in inputs), *outputs]
    return [tensor for tensor in dict.fromkeys(used) if tensor.op not in ops and tensor not in given]


def _is_in_reach(tensor: tf.Tensor) -> bool:
    """Whether an IPU stage may use this from outside: a variable, or Keras's learning phase, which each graph has."""
    return _variable_behind(tensor) is not None or tensor.op.name.split("/")[-1].startswith("keras_learning_phase")


def _variable_uses(ops: _Ops) -> List[Tuple[tf.Operation, tf.Tensor]]:
    uses = [(op, _variable_behind(tensor)) for op, inputs in ops.items() for tensor in inputs]
    return [(op, handle) for op, handle in uses if handle is not None]


def _variable_behind(tensor: tf.Tensor) -> Optional[tf.Tensor]:
    """A variable that is no resource is read through one identity, which was made with it."""
    is_read = tensor.op.type == "Identity" and tfcompat.is_ref(tensor.op.inputs[0])
    return variable_of(tensor.op.inputs[0] if is_read else tensor)


def _regularizes(op: tf.Operation) -> bool:
    return "Regularizer" in op.name.split("/")


def _tensors(structure: Any) -> List[tf.Tensor]:
    return [value for value in nest.flatten(structure) if is_tensor(value)]


def _names(tensors: Iterable[tf.Tensor]) -> str:
    return listed(tensor.name for tensor in tensors)
