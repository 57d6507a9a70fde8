"""Every difference between TensorFlow versions, and every use of TensorFlow's private names."""

import contextlib
import sys
from typing import Any, Callable, ContextManager, Dict, Iterator, Optional, Sequence

import tensorflow
from tensorflow.core.framework import function_pb2, node_def_pb2
from tensorflow.python.framework import function as function_module
from tensorflow.python.framework import ops
from tensorflow.python.ops import control_flow_util

tf: Any = tensorflow.compat.v1
nest: Any = tf.nest
IS_TF1 = tensorflow.__version__.startswith("1.")
FunctionDef: Any = function_pb2.FunctionDef
NodeDef: Any = node_def_pb2.NodeDef


def onednn_is_off() -> bool:
    """Whether this TensorFlow has oneDNN kernels that it was loaded without."""
    port = sys.modules.get("tensorflow.python.util._pywrap_util_port")
    return port is not None and not port.IsMklEnabled()


@contextlib.contextmanager
def control_flow_version(version: int) -> Iterator[None]:
    """Build conditionals and loops as single nodes (2), or from Switch and Merge (1)."""
    before = control_flow_util.ENABLE_CONTROL_FLOW_V2
    control_flow_util.ENABLE_CONTROL_FLOW_V2 = version == 2
    try:
        yield
    finally:
        control_flow_util.ENABLE_CONTROL_FLOW_V2 = before


def op_id(op: tf.Operation) -> int:
    """A number that rises with each op that the graph makes."""
    return op._id


def last_op_id(graph: tf.Graph) -> int:
    return graph._last_id


def is_stateful(op: tf.Operation) -> bool:
    return op.op_def is not None and op.op_def.is_stateful


def op_type_is_stateful(graph: tf.Graph, op_type: str) -> bool:
    return graph._get_op_def(op_type).is_stateful


def is_ref(tensor: tf.Tensor) -> bool:
    """Whether `tensor` is the mutable output of a variable that is not a resource variable."""
    return tensor.dtype._is_ref_dtype


def in_v1_control_flow(op: tf.Operation) -> bool:
    return op._get_control_flow_context() is not None


def replace_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    op._update_input(index, tensor)


def attribute_scope(graph: tf.Graph, attributes: Dict[str, tf.AttrValue]) -> ContextManager[None]:
    """Give these private attributes to each op made inside the scope."""
    return graph._attr_scope(attributes)


def copy_op(op: tf.Operation, inputs: Sequence[tf.Tensor], attributes: Dict[str, tf.AttrValue], name: str) -> Any:
    """Make an op of the same type as `op` in the default graph."""
    graph = tf.get_default_graph()
    create: Callable[..., tf.Operation] = getattr(graph, "_create_op_internal", graph.create_op)
    dtypes = [output.dtype for output in op.outputs]
    return create(op.type, list(inputs), dtypes, op._input_types, name=name, attrs=attributes, op_def=op.op_def)


def function_definition(graph: tf.Graph, name: str) -> Optional[FunctionDef]:
    """The library function called `name`, if there is one."""
    function = graph._get_function(name)
    if function is None:
        return None
    return function.cached_definition if hasattr(function, "cached_definition") else function.definition


def add_function(graph: tf.Graph, definition: FunctionDef) -> None:
    function_module._from_definition(definition).add_to_graph(graph)


def is_tensor(value: object) -> bool:
    """True for a graph tensor; false for a variable, which `tf.is_tensor` also accepts."""
    return isinstance(value, tensorflow.Tensor)


def register_gradient(name: str, gradient: Callable[..., Any]) -> None:
    if name not in ops._gradient_registry.list():
        tf.RegisterGradient(name)(gradient)
