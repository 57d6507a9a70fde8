"""Runs copies of some of a graph's ops elsewhere: once, in a loop, or only to learn their shapes."""

from typing import Callable, Dict, Iterable, List, Mapping, Sequence

from pipestages import tfcompat
from pipestages.graph.copying import copy_op
from pipestages.graph.loops import repeat
from pipestages.graph.types import Dependency, Integer
from pipestages.graph.walking import ancestors
from pipestages.tfcompat import tf

Values = Dict[tf.Tensor, tf.Tensor]


class Pattern:
    """Ops with the inputs that they have now, whatever is rewired later. Those on resources keep their order."""

    def __init__(self, ops: Iterable[tf.Operation]) -> None:
        self._inputs = {op: list(op.inputs) for op in sorted(ops, key=tfcompat.op_id)}

    @property
    def arguments(self) -> List[tf.Tensor]:
        """The tensors that come from other ops."""
        return list(dict.fromkeys(t for inputs in self._inputs.values() for t in inputs if t.op not in self._inputs))

    def play(self, values: Values, after: Sequence[Dependency] = ()) -> List[Dependency]:
        """Copy the ops, and add their outputs to `values`. An argument that it lacks is used as it is.

        Returns what to wait for, to know that their effects have happened.
        """
        last, ends = list(after), []
        for op, inputs in self._inputs.items():
            is_ordered = any(tensor.dtype == tf.resource for tensor in inputs)
            with tf.control_dependencies(last if is_ordered else []):
                made = copy_op(op, [values.get(tensor, tensor) for tensor in inputs])
            values.update(zip(op.outputs, made.outputs))
            if is_ordered or not made.outputs:
                # Waiting for a conditional itself does not wait for its branch.
                ends.append(tf.group(made, *[tf.identity(t) for t in made.outputs if t.dtype != tf.resource]))
                last = ends[-1:] if is_ordered else last
        return [*last, *ends]

    def repeated(
        self, count: Integer, given: Callable[[tf.Tensor], Values], results: Sequence[tf.Tensor] = ()
    ) -> List[tf.Tensor]:
        """Play `count` times in a row, on `given(turn)`. Returns a mark of the end, then each result of all turns."""

        def body(turn: tf.Tensor, *stacks: tf.Tensor) -> List[tf.Tensor]:
            values = given(turn)
            with tf.control_dependencies(self.play(values, [turn])):
                return [turn + 1, *(tf.concat([stack, values[t][None]], 0) for stack, t in zip(stacks, results))]

        with tfcompat.control_flow_version(1):
            end, *stacks = repeat(count, body, [tf.zeros([0, *t.shape], t.dtype) for t in results], "in_order")
        for stack, result in zip(stacks, results):
            stack.set_shape([count if isinstance(count, int) else None, *result.shape])
        return [end, *stacks]


def refine_shapes(ops: Iterable[tf.Operation], shapes: Mapping[tf.Tensor, tf.TensorShape]) -> None:
    """Give some tensors these shapes, and give the outputs of `ops` the shapes that follow from them."""
    copies: Values = {}
    with tf.Graph().as_default():
        for op in ancestors(ops):
            made = copy_op(op, [copies[tensor] for tensor in op.inputs])
            for tensor, copy in zip(op.outputs, made.outputs):
                copies[tensor] = tf.placeholder(tensor.dtype, shapes[tensor]) if tensor in shapes else copy
                if not tensor.shape.is_fully_defined():
                    tensor.set_shape(copies[tensor].shape)
