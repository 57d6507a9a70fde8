"""`Copier`: makes the copies of traced ops that run, in a segment or in the update."""

import copy
from typing import Any, Dict, Iterable, List, Optional, Sequence

from pipestages import tfcompat
from pipestages.engine.analyse.dataflow import Dataflow, Rate
from pipestages.engine.buffers.micro_batch import MicroBatch
from pipestages.engine.kernels import products
from pipestages.engine.kernels.compiler import Region
from pipestages.engine.lower import randomness
from pipestages.engine.trace import marks
from pipestages.graph.copying import copy_op
from pipestages.graph.effects import PURE, called_functions
from pipestages.graph.functions import edit_calls, follow_caller, name_under
from pipestages.graph.types import Dependency
from pipestages.graph.walking import in_order
from pipestages.tfcompat import tf

_DROPPED_ATTRIBUTES = ("_gradient_op_type", marks.ATTRIBUTE)
_PASS_THROUGH = ("Identity", "StopGradient", "PreventGradient")


class Copier:
    """Maps traced tensors to their values at one place in the lowered graph. What it lacks, its parent has.

    Attributes:
        copies: for each traced op, what to wait for to know that it has run.
        region: collects the copies that are to be compiled.
    """

    def __init__(self, flow: Dataflow, seeder: randomness.Seeder, step: tf.Tensor, region: Region) -> None:
        self._flow, self._seeder, self._step, self.region = flow, seeder, step, region
        self._parent: Optional[Copier] = None
        self._position = MicroBatch(copy=0, turn=0, micro_batch=0, local_rank=0, replica=0)
        self._values: Dict[tf.Tensor, tf.Tensor] = {}
        self.copies: Dict[tf.Operation, tf.Operation] = {}

    def child(self, position: Optional[MicroBatch] = None, region: Optional[Region] = None) -> "Copier":
        """A copier for one micro-batch or replica."""
        child = copy.copy(self)
        child._parent, child._position, child.region = self, position or self._position, region or self.region
        child._values, child.copies = {}, {}
        return child

    def bind(self, tensors: Iterable[tf.Tensor], values: Iterable[tf.Tensor]) -> None:
        for tensor, value in zip(tensors, values):
            if tensor.dtype != tf.resource:
                value.set_shape(tensor.shape)
            self._values[tensor] = value

    def has(self, tensor: tf.Tensor) -> bool:
        return tensor in self._values

    def value(self, tensor: tf.Tensor) -> tf.Tensor:
        if tensor not in self._values and self._flow.rates.get(tensor.op) is Rate.CONSTANT:
            # Constants stay beside their users, where TensorFlow and XLA can fold them.
            for op in in_order([tensor.op], lambda op: [t.op for t in op.inputs if t not in self._values]):
                self.copy(op)
        if tensor in self._values:
            return self._values[tensor]
        if self._parent is not None:
            return self._parent.value(tensor)
        assert self._flow.rates.get(tensor.op, Rate.RUN) is Rate.RUN, f"{tensor.name} was not handed to its segment"
        return tensor

    def values(self, tensors: Iterable[tf.Tensor]) -> List[tf.Tensor]:
        return [self.value(tensor) for tensor in tensors]

    def copy(self, op: tf.Operation, after: Sequence[Dependency] = ()) -> None:
        inputs = self.values(op.inputs)
        waits = list(after) + [self.copies[need] for need in self._flow.after.get(op, ()) if need in self.copies]
        with tf.control_dependencies(waits), self.region.compiling(op in self.region.compiled):
            outputs = self._shortcut(op, inputs, bool(waits))
            made = outputs[0].op if outputs else self.remake(op, inputs)
        self.bind(op.outputs, outputs or made.outputs)
        self.copies[op] = made
        if self._flow.effects(op) != PURE and any(called_functions(op.node_def)):
            # Waiting for a conditional itself does not wait for its branch, which then need not run at all.
            self.copies[op] = tf.group(made, *[tf.identity(tensor) for tensor in made.outputs])

    def copy_beside_inputs(self, op: tf.Operation, after: Sequence[Dependency] = ()) -> None:
        """Copy an op that no stage owns to its own device, or else to that of its largest input."""
        largest = max(self.values(op.inputs), key=lambda t: (bool(t.device), t.shape.num_elements() or 0), default=op)
        with tf.device(op.device or largest.device):
            self.copy(op, after)

    def _shortcut(self, op: tf.Operation, inputs: List[tf.Tensor], waits: bool) -> List[tf.Tensor]:
        meaning, number = marks.mark_of(op)
        if meaning is marks.Meaning.REPLICA:
            return [tf.identity(self._position.replica)]
        if meaning is marks.Meaning.POSITION:
            return [tf.identity(self._position.micro_batch * number + self._position.replica)]
        if meaning is marks.Meaning.SUM:  # only those of a value that all replicas have in common get here
            return [inputs[0] * number]
        if op.type == "RandomUniform" and op in self.region.compiled:
            return [self._seeder.compiled_uniform(op, inputs[0], self._base_seed())]
        if op.type == "Identity" and tfcompat.is_ref(inputs[0]):
            return [tf.raw_ops.DeepCopy(x=inputs[0])]  # it would share the buffer that the update changes
        passes = op.type in _PASS_THROUGH or (op.type == "IdentityN" and self.region.is_compiling)
        return inputs if passes and not waits and self._flow.rates[op] is not Rate.UPDATE else []

    def remake(self, op: tf.Operation, inputs: List[tf.Tensor], shapes: Sequence[Any] = ()) -> tf.Operation:
        """An op like `op` on these inputs. Unlike `copy`, it does not stand for `op` from then on."""
        node = op.node_def
        for name in set(_DROPPED_ATTRIBUTES) & set(node.attr):
            del node.attr[name]
        for name, value in self.region.attributes.get(op, {}).items():
            node.attr[name].CopyFrom(value)
        if self.region.attributes and self._flow.rates[op] is Rate.CONSTANT:
            node.attr["_XlaCompile"].b = True  # or a cluster would get its shapes and axes as arguments
        if op.type == "BiasAddGrad" and (inputs[0].shape.rank not in (2, 3) or len(inputs[0].op.outputs) > 1):
            inputs = [_kept_from_fusion(op, inputs[0])]
        if self._flow.rates[op] is Rate.MICRO_BATCH:
            inputs = self._as_chosen(op, node, inputs)
            inputs = randomness.for_replica(self._flow, op, inputs, self._position.replica)
        waits = []
        if self._flow.effects(op).draws:
            waits = self._seeder.seed(op, node, inputs, self._base_seed())
        moves = [] if self._flow.is_update(op) else [follow_caller(self._flow.trace.devices)]
        edit_calls(node, name_under(tf.get_default_graph().get_name_scope()), *moves)
        with tf.control_dependencies(waits):
            made = copy_op(op, inputs, node, shapes)
        if self.region.gate and (any(called_functions(node)) or tfcompat.function_definition(made.graph, node.op)):
            # TensorFlow takes a call apart, and the parts that use only weights would run while the slot is off.
            tfcompat.set_control_inputs(made, list(dict.fromkeys([*made.control_inputs, self.region.gate])))
        return made

    def _as_chosen(self, op: tf.Operation, node: tfcompat.NodeDef, inputs: List[tf.Tensor]) -> List[tf.Tensor]:
        form, is_compiled = self.region.kernels.matmul, self.region.is_compiling
        if form == "batched" and not is_compiled and products.can_batch(op):
            products.make_batched(node)
        elif form == "transposed" and products.can_transpose(op):
            return products.transpose_apart(op, node, inputs, is_compiled)
        return inputs

    def _base_seed(self) -> tf.Tensor:
        return randomness.base_seed(self._step, self._position.micro_batch, self._position.replica)


def _kept_from_fusion(op: tf.Operation, gradient: tf.Tensor) -> tf.Tensor:
    """Put an op between a bias gradient and its input.

    oneDNN fuses a bias gradient with a filter gradient that reads from the same op, even from another of its outputs.
    Behind a stash or a channel that sums the wrong tensor, and elsewhere it makes the rounding depend on the schedule.
    """
    if op.get_attr("data_format") != b"NCHW":
        return tf.expand_dims(gradient, 0)
    return tf.reshape(gradient, tf.concat([tf.shape(gradient)[:2], [-1]], 0))
