"""Makes an op again in another type, and knows when TensorFlow could not run the result."""

import contextlib
from typing import Any, Iterator, List, Mapping, Optional, Sequence

from pipestages import tfcompat
from pipestages.base.notices import report_once
from pipestages.core.backends import ENGINE, choose_backend
from pipestages.errors import UserError
from pipestages.graph.copying import copy_op
from pipestages.tfcompat import tf


def typed_inputs(op: tf.Operation, dtype: tf.DType) -> List[int]:
    """The positions of the inputs that have the type of the op's result, if the op also exists in `dtype`.

    The others keep their type: indices, or the float32 scale and offset of a batch norm.
    """
    definition, attribute = tfcompat.op_definition(op.graph, op.type), _type_attribute(op)
    if attribute is None or definition.is_stateful or any(one.type_list_attr for one in definition.input_arg):
        return []
    allowed = next(one for one in definition.attr if one.name == attribute).allowed_values.list.type
    if allowed and dtype.as_datatype_enum not in allowed:
        return []
    arguments = tfcompat.spread_arguments(definition.input_arg, op.node_def)
    return [index for index, (argument, _) in enumerate(arguments) if argument.type_attr == attribute]


def retyped(op: tf.Operation, dtype: tf.DType, inputs: Sequence[tf.Tensor]) -> tf.Operation:
    """An op like `op` that computes in `dtype`."""
    node = op.node_def
    node.name, node.attr[_type_attribute(op)].type = f"{op.name}/{dtype.name}", dtype.as_datatype_enum
    with _beside(op), tf.control_dependencies(op.control_inputs):
        return copy_op(op, inputs, node)


def cast_for(op: tf.Operation, tensor: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """A cast of `tensor` on the device of `op`."""
    with _beside(op):
        return tf.raw_ops.Cast(x=tensor, DstT=dtype, name=f"{op.name}/to_{dtype.name}")


def redirect(op: tf.Operation, replacements: Mapping[tf.Tensor, tf.Tensor]) -> None:
    """Make `op` take the replacement of each input that has one."""
    for index, tensor in enumerate(list(op.inputs)):
        if tensor in replacements:
            tfcompat.replace_input(op, index, replacements[tensor])


def check_platform(dtype: tf.DType) -> None:
    on_ipus = choose_backend() != ENGINE
    if dtype == tf.bfloat16 and on_ipus:
        raise UserError("IPUs have no bfloat16. Autocast to float16.")
    if dtype == tf.bfloat16 and tfcompat.IS_TF1:
        raise UserError(
            "TensorFlow 1.15 has no bfloat16 kernels for convolutions, batched matmuls or softmax. "
            "Autocast to float16, or use TensorFlow 2."
        )
    if tfcompat.IS_TF1 and not on_ipus:
        report_once("On a CPU, TensorFlow 1.15 emulates float16 and is many times slower than in float32.")


def require_kernel(op: tf.Operation, dtype: tf.DType) -> None:
    """Refuse now, and by name, what a session would refuse later with a page of kernels."""
    used = {name for name, value in op.node_def.attr.items() if value.type == dtype.as_datatype_enum}
    if not used or choose_backend() != ENGINE:
        return
    devices = {"CPU", "DEFAULT", tf.DeviceSpec.from_string(op.device).device_type}
    kernels = [kernel for kernel in tfcompat.registered_kernels(op.type) if kernel.device_type in devices]
    if kernels and not any(_accepts(kernel, used, dtype) for kernel in kernels):
        raise UserError(
            f"TensorFlow {tf.__version__} has no {dtype.name} kernel for {op.type}, which {op.name} needs. "
            "Put that op, or the one whose gradient it is, in float32_ops."
        )


def _accepts(kernel: Any, attributes: Any, dtype: tf.DType) -> bool:
    limits = [limit.allowed_values.list.type for limit in kernel.constraint if limit.name in attributes]
    return all(dtype.as_datatype_enum in allowed for allowed in limits)


def _type_attribute(op: tf.Operation) -> Optional[str]:
    outputs = tfcompat.op_definition(op.graph, op.type).output_arg
    return (outputs[0].type_attr or None) if outputs else None


@contextlib.contextmanager
def _beside(op: tf.Operation) -> Iterator[None]:
    graph = op.graph
    with graph.as_default(), graph.name_scope(None), graph.control_dependencies(None):  # noqa: SIM117
        with graph.device(None), graph.device(op.device):
            yield
