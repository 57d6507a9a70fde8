"""`TracingGraph`: a plain graph to the engine, and the graph of a `tf.function` to the user's code."""

import contextlib
import re
from typing import Any, Dict, Iterator, List, Optional, Sequence, Tuple

from tensorflow.python.eager import context, execute
from tensorflow.python.framework import func_graph, ops
from tensorflow.python.ops import resource_variable_ops

from pipestages.errors import UserError
from pipestages.tfcompat import FunctionDef, copy_handle_data, set_device, tf

_LARGEST_CONSTANT = 128  # elements; a larger eager tensor is passed in, not written into the graph


class TracingGraph(func_graph.FuncGraph):
    """Inside `tracing()`, code has TensorFlow 2's operators, and can use and make variables outside this graph.

    Where `tf.function` has a placeholder for such a variable, this has a `VarHandleOp`, so the engine takes it for any
    other variable. The function that is made of the graph gets the real handle in its place.

    Attributes:
        outer_tensors: pairs of a tensor from outside and the tensor that stands for it here.
        made_variables: those that the traced code has created.
    """

    def __init__(self, variable_device: Optional[str] = None) -> None:
        self._enter_outside = context.eager_mode if tf.executing_eagerly() else tf.get_default_graph().as_default
        super().__init__("pipeline", collections={})
        self._building_function = False
        self._add_control_dependencies = True  # in conditionals and loops, whose writes would be dropped otherwise
        self._variable_device = variable_device
        self._inner: Dict[int, tf.Tensor] = {}
        self.outer_tensors: List[Tuple[tf.Tensor, tf.Tensor]] = []
        self.made_variables: List[tf.Variable] = []

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with self._enter_outside():  # so that `tf.init_scope` leads there
            self._building_function = True
            try:
                with self.as_default():
                    yield
            finally:
                self._building_function = False

    @contextlib.contextmanager
    def as_plain(self) -> Iterator[None]:
        """Lets the engine's tools look at the graph in the middle of `tracing()`."""
        before, self._building_function = self._building_function, False
        try:
            yield
        finally:
            self._building_function = before

    def variables_read(self) -> List[tf.Variable]:
        """In the order of their first use."""
        watched = {id(variable.handle): variable for variable in self._watched_variables}
        return [watched[id(outer)] for outer, _ in self.outer_tensors if id(outer) in watched]

    def stand_in(self, handle: tf.Tensor, initializer: Optional[tf.Operation] = None) -> tf.Variable:
        """A variable object for one of this graph's handles."""
        dtype, shape = handle.op.get_attr("dtype"), tf.TensorShape(handle.op.get_attr("shape"))
        return resource_variable_ops.BaseResourceVariable(
            True, shape, dtype, handle, handle_name=handle.op.name, unique_id=handle.name, initializer_op=initializer
        )

    def capture(self, tensor: tf.Tensor, name: Optional[str] = None, shape: Any = None) -> tf.Tensor:
        graph = getattr(tensor, "graph", None)
        if graph is self:
            return tensor
        if graph is not None and graph.building_function:
            raise UserError(
                f"{tensor.name} belongs to another tf.function, conditional or loop, and a pipeline outlives that. "
                "Pass it with the batch, or keep it in a variable."
            )
        if id(tensor) not in self._inner:
            anywhere = self.colocate_with(None, ignore_existing=True)
            with self.as_default(), self.control_dependencies(None), self.name_scope(None), self.device(None), anywhere:
                self._inner[id(tensor)] = self._stand_for(tensor, is_eager=graph is None)
            self.outer_tensors.append((tensor, self._inner[id(tensor)]))
        return self._inner[id(tensor)]

    def _stand_for(self, tensor: tf.Tensor, is_eager: bool) -> tf.Tensor:
        is_value = is_eager and tensor.dtype not in (tf.resource, tf.variant)
        if is_value and tensor.shape.num_elements() <= _LARGEST_CONSTANT:
            return tf.constant(tensor.numpy(), tensor.dtype)
        contents = _contents(tensor) if tensor.dtype == tf.resource else []
        if len(contents) == 1 and (is_eager or tensor.op.type == "VarHandleOp"):
            inner = self._variable(tensor, contents[0])
        else:
            inner = tf.placeholder(tensor.dtype, tensor.shape, "captured")
        copy_handle_data(tensor, inner)
        return inner

    def _variable(self, handle: tf.Tensor, content: Any) -> tf.Tensor:
        names = [variable.name.rpartition(":")[0] for variable in self._watched_variables if variable.handle is handle]
        name = self.unique_name(re.sub(r"[^\w./-]|^[^A-Za-z0-9]+", "", names[0] if names else "") or "variable")
        with self.device(handle.device if self._variable_device is None else self._variable_device):
            shape = tf.TensorShape(content.shape)
            return tf.raw_ops.VarHandleOp(dtype=content.dtype, shape=shape, shared_name=name, name=name + "/")

    def as_default(self) -> Any:
        return self._kind().as_default(self)

    def create_op(self, *arguments: Any, **keywords: Any) -> tf.Operation:
        return self._kind().create_op(self, *arguments, **keywords)

    def _create_op_internal(self, *arguments: Any, **keywords: Any) -> tf.Operation:
        op = self._kind()._create_op_internal(self, *arguments, **keywords)
        if self._variable_device and op.device.startswith("/job:localhost/"):  # where a user's variable really is
            set_device(op, self._variable_device)
        return op

    def _kind(self) -> Any:
        return func_graph.FuncGraph if self.building_function else ops.Graph


def _contents(handle: tf.Tensor) -> Sequence[Any]:
    """The dtypes and shapes behind a resource's handle."""
    data = resource_variable_ops.get_eager_safe_handle_data(handle)
    return data.shape_and_type if data is not None and data.is_set else []


def register_eagerly(definition: FunctionDef) -> None:
    if not context.context().has_function(definition.signature.name):
        context.context().add_function_def(definition)


def call_eagerly(name: str, inputs: Sequence[tf.Tensor], outputs: int, config: bytes) -> List[tf.Tensor]:
    attributes = ("executor_type", "", "config_proto", config)
    return execute.execute(name, outputs, list(inputs), attributes, context.context()) or []


def release_eagerly(name: str, variables: Sequence[Tuple[str, str]]) -> None:
    """Free a function, and the variables, given by name and device, that it has made."""
    with context.eager_mode():
        context.context().remove_function(name)
        for shared_name, device in variables:
            with tf.device(device):
                handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=None, shared_name=shared_name)
                tf.raw_ops.DestroyResourceOp(resource=handle, ignore_lookup_error=True)
