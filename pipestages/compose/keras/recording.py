"""Runs Keras code once, and plays its ops back in another graph.

An eager model's variables cannot be used in a graph, and rebuilding the model there would need every layer to be
serialisable. A recording needs nothing of the layers, and what Keras passes on the side, such as masks and the logits
behind a softmax, is in it as plain tensors.
"""

import contextlib
import itertools
from typing import Any, Callable, Dict, Iterable, Iterator, List, Sequence, Set

from pipestages import tfcompat
from pipestages.compose.keras.mirror import Mirror, kept_in
from pipestages.errors import UserError
from pipestages.graph.copying import copy_op
from pipestages.graph.effects import EffectFinder
from pipestages.graph.walking import in_order, sources
from pipestages.tfcompat import nest, tf

Tensors = Dict[str, tf.Tensor]  # by the recorded tensor's name: tensors of a function cannot be hashed
_numbers = itertools.count()


class Recording:
    """The ops that `function(recording, *inputs)` makes, without those that nothing needs.

    Attributes:
        inputs, outputs: the function's arguments and its result, as tensors of the recording.
        ops: all of them, in order. `sections` has those made inside each `section`.
        variables: the variable behind each handle's name. `written` lists those that the ops change.
    """

    def __init__(self, function: Callable[..., Any], specs: Sequence[tf.TensorSpec], mirror: Mirror) -> None:
        self._mirror = mirror
        self.sections: Dict[str, List[tf.Operation]] = {}
        self.graph = tfcompat.function_graph("recording")
        with self.graph.as_default(), tf.variable_creator_scope(_outside_functions):
            self.inputs = [tf.placeholder(spec.dtype, spec.shape, "field") for spec in specs]
            self.outputs = function(self, *self.inputs)
            self.ops = self.graph.get_operations()
            self._backward = {op: _custom_gradient(op) for op in self.ops if _has_custom_gradient(op)}
        self._sort_captures()
        self._keep_what_matters()

    @contextlib.contextmanager
    def section(self, name: str) -> Iterator[None]:
        first = len(self.graph.get_operations())
        yield
        self.sections[name] = self.graph.get_operations()[first:]

    def is_captured(self, tensor: tf.Tensor) -> bool:
        return tensor.name in self.variables or tensor.name in self._constants

    def play(self, ops: Sequence[tf.Operation], given: Tensors) -> Tensors:
        """Copy `ops` into the default graph. Returns `given`, extended by the copies of their outputs."""
        tensors, copies = dict(given), kept_in(tf.get_default_graph(), self)
        for op in ops:
            inputs = [self._value(tensor, tensors) for tensor in op.inputs]
            earlier = [copies[one] for one in [*op.control_inputs, *self._after.get(op, ())] if one in copies]
            with tf.control_dependencies(earlier):
                made = self._play_custom(op, inputs, tensors) if op in self._backward else copy_op(op, inputs)
            copies[op] = made
            tensors.update(zip(names(op.outputs), made.outputs))
        return tensors

    def copies(self, ops: Sequence[tf.Operation]) -> List[tf.Operation]:
        """What `ops` became when they were last played in the default graph."""
        return [kept_in(tf.get_default_graph(), self)[op] for op in ops]

    def _value(self, tensor: tf.Tensor, tensors: Tensors) -> tf.Tensor:
        name = tensor.name
        if name in self.variables:
            return self._mirror.copy_of(self.variables[name]).handle
        return tf.constant(self._constants[name], tensor.dtype) if name in self._constants else tensors[name]

    def _play_custom(self, op: tf.Operation, inputs: Sequence[tf.Tensor], tensors: Tensors) -> tf.Operation:
        """The function of a `tf.custom_gradient`, such as swish's, holds recorded tensors, so it is played back too."""
        arriving, ops, leaving = self._backward[op]

        def backward(made: tf.Operation, *gradients: Any) -> List[Any]:
            filled = [tf.zeros_like(output) if one is None else one for output, one in zip(made.outputs, gradients)]
            values = self.play(ops, {**tensors, **dict(zip(names(arriving), map(tf.convert_to_tensor, filled)))})
            return [None if tensor is None else values[tensor.name] for tensor in leaving]

        name = f"KerasCustomGradient{next(_numbers)}"
        tf.RegisterGradient(name)(backward)
        with tf.get_default_graph().gradient_override_map({"IdentityN": name}):
            return tf.identity_n(inputs)[0].op

    def _sort_captures(self) -> None:
        candidates = [*tfcompat.variables_used(self.graph), *self._mirror.known()]
        owners = {id(variable.handle): variable for variable in candidates}
        pairs = list(zip(self.graph.internal_captures, self.graph.external_captures))
        self.variables = {inner.name: owners[id(outer)] for inner, outer in pairs if id(outer) in owners}
        others = [(inner, outer) for inner, outer in pairs if inner.name not in self.variables]
        for inner, _ in others:
            if inner.dtype == tf.resource:
                raise UserError(
                    f"{inner.consumers()[0].name} uses a resource that is no variable, such as a lookup table. "
                    "Apply that layer to the data before it reaches the model."
                )
        values = self._mirror.keras.read([outer for _, outer in others])
        self._constants = {inner.name: value for (inner, _), value in zip(others, values)}
        self._mirror.expect(list(self.variables.values()))

    def _keep_what_matters(self) -> None:
        finder = EffectFinder(self.graph)
        effects = {op: finder.of_node(op.node_def) for op in self.ops if op.type not in ("Const", "Placeholder")}
        live: Set[tf.Operation] = {tensor.op for tensor in nest.flatten(self.outputs) if tensor is not None}
        live.update(op for op in effects if effects[op].must_run)
        live.update(tensor.op for _, ops, _ in self._backward.values() for op in ops for tensor in op.inputs)
        live = set(in_order(live, sources)) - {tensor.op for tensor in [*self.inputs, *self.graph.internal_captures]}
        self.ops = [op for op in self.ops if op in live]
        self.sections = {name: [op for op in ops if op in live] for name, ops in self.sections.items()}
        written = {op.inputs[index].name for op in effects for index in effects[op].writes}
        self.written = [variable for handle, variable in self.variables.items() if handle in written]
        self._after = _program_order(self.ops, written & set(self.variables))


def names(tensors: Iterable[tf.Tensor]) -> List[str]:
    return [tensor.name for tensor in tensors]


def _program_order(ops: Sequence[tf.Operation], handles: Set[str]) -> Dict[tf.Operation, List[tf.Operation]]:
    """Keras counts on a variable being read and written in the order of its code, which a graph does not promise."""
    after: Dict[tf.Operation, List[tf.Operation]] = {}
    last: Dict[str, tf.Operation] = {}
    for op in ops:
        used = [name for name in names(op.inputs) if name in handles]
        after[op] = [last[handle] for handle in used if handle in last]
        last.update(dict.fromkeys(used, op))
    return after


def _outside_functions(create: Callable[..., Any], **arguments: Any) -> Any:
    with tf.init_scope():  # metrics and optimizers make their variables on first use
        return create(**arguments)


def _has_custom_gradient(op: tf.Operation) -> bool:
    return op.type == "IdentityN" and "_gradient_op_type" in op.node_def.attr


def _custom_gradient(op: tf.Operation) -> Any:
    """Record the gradient of `op`: its placeholders, its ops and its results."""
    arriving = [tf.placeholder(output.dtype, output.shape) for output in op.outputs]
    first = len(op.graph.get_operations())
    gradients = tfcompat.gradient_function(op)(op, *arriving)
    leaving = [None if one is None else tf.convert_to_tensor(one) for one in gradients]
    return arriving, [one for one in op.graph.get_operations()[first:] if one.type != "Placeholder"], leaving
