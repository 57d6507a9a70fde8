"""Every difference between TensorFlow versions, and every use of TensorFlow's private names."""

import contextlib
import functools
import importlib
import sys
import warnings
from typing import Any, Callable, ContextManager, Dict, Iterator, List, Optional, Sequence, Tuple

import tensorflow
from tensorflow.core.framework import function_pb2, node_def_pb2
from tensorflow.python.framework import function as function_module
from tensorflow.python.framework import kernels, ops
from tensorflow.python.ops import control_flow_util

tf: Any = tensorflow.compat.v1
nest: Any = tf.nest
VERSION = tuple(map(int, tensorflow.__version__.split(".")[:2]))
IS_TF1 = VERSION[0] == 1
COMPILES_FUNCTIONS = VERSION >= (2, 15)  # the oldest release on which compiled actions are tested
HAS_ALL_TO_ALL = VERSION >= (2, 15)
NO_AUTOGRAPH = {"autograph_info__": None}  # AutoGraph calls an object with this attribute as it is
FunctionDef: Any = function_pb2.FunctionDef
NodeDef: Any = node_def_pb2.NodeDef


def onednn_is_off() -> bool:
    """Whether this TensorFlow has oneDNN kernels that it was loaded without."""
    port = sys.modules.get("tensorflow.python.util._pywrap_util_port")
    return port is not None and not port.IsMklEnabled()


def visible_gpus() -> int:
    """How many GPU devices a session will have. Unlike listing them, this does not start TensorFlow."""
    settings = tf.config.experimental
    gpus = settings.get_visible_devices("GPU")
    return sum(len(settings.get_virtual_device_configuration(gpu) or [gpu]) for gpu in gpus)


def has_virtual_gpus() -> bool:
    return visible_gpus() > len(tf.config.experimental.get_visible_devices("GPU"))


def collective(kind: str, tensor: tf.Tensor, shape: tf.TensorShape, **options: Any) -> tf.Tensor:
    """One device's op of a "Reduce", "Gather" or "AllToAll", whose result has `shape`."""
    if IS_TF1:
        options.update({"subdiv_offsets": [0]} if kind == "Reduce" else {"shape": shape})
    else:
        options["ordering_token"] = []
    result = getattr(tf.raw_ops, f"Collective{kind}{'' if IS_TF1 else 'V2'}")(input=tensor, **options)
    result.set_shape(shape)
    return result


@contextlib.contextmanager
def whole_float32() -> Iterator[None]:
    """Keeps GPUs from rounding the operands of float32 products to TensorFloat-32, which has 10 bits of mantissa."""
    settings = tf.config.experimental
    with contextlib.ExitStack() as afterwards:
        if VERSION >= (2, 4) and settings.tensor_float_32_execution_enabled():
            settings.enable_tensor_float_32_execution(False)
            afterwards.callback(settings.enable_tensor_float_32_execution, True)
        yield


@contextlib.contextmanager
def control_flow_version(version: int) -> Iterator[None]:
    """Build conditionals and loops as single nodes (2), or from Switch and Merge (1)."""
    before = control_flow_util.ENABLE_CONTROL_FLOW_V2
    control_flow_util.ENABLE_CONTROL_FLOW_V2 = version == 2
    try:
        yield
    finally:
        control_flow_util.ENABLE_CONTROL_FLOW_V2 = before


def read_record(path: str, offset: int) -> bytes:
    """The record that begins at `offset` in a TFRecord file, checked against its CRC."""
    if not IS_TF1:
        reader = importlib.import_module("tensorflow.python.lib.io.tf_record").tf_record_random_reader(path)
        with contextlib.closing(reader):
            return reader.read(offset)[0]
    native = importlib.import_module("tensorflow.python.pywrap_tensorflow")
    with tf.errors.raise_exception_on_not_ok_status() as status:
        reader = native.PyRecordReader_New(tf.compat.as_bytes(path), offset, b"", status)
    try:
        reader.GetNext()
        return reader.record()
    finally:
        reader.Close()


@contextlib.contextmanager
def version_1_behaviour() -> Iterator[None]:
    """`tf.disable_v2_behavior()` for a while. Its public opposite fails once the default graph has been used."""
    from tensorflow.python import tf2
    from tensorflow.python.eager import context

    was_version_2, mode, thread = tf2.enabled(), context.default_execution_mode, context.context()._thread_local_data
    was_eager, resources, control_flow = thread.is_eager, tf.resource_variables_enabled(), tf.control_flow_v2_enabled()
    level = tf.logging.get_verbosity()
    tf.logging.set_verbosity(tf.logging.ERROR)  # it warns of a deprecation that is not the user's doing
    tf.disable_v2_behavior()
    tf.logging.set_verbosity(level)
    # While this first entry stays, init_scope leaves a function for eager mode, and not for the default graph.
    switches = context.context().context_switches.stack
    eager_entry = [switches.pop(0)] if was_version_2 and mode == context.EAGER_MODE and switches else []
    try:
        yield
    finally:
        switches[:0] = eager_entry
        if was_version_2:
            context.default_execution_mode = context.EAGER_MODE  # so that the next line finds that part done
            tf.enable_v2_behavior()
        context.default_execution_mode, thread.is_eager = mode, was_eager
        control_flow_util.ENABLE_CONTROL_FLOW_V2 = control_flow
        if was_version_2 and not resources:
            tf.disable_resource_variables()


def op_id(op: tf.Operation) -> int:
    """A number that rises with each op that the graph makes."""
    return op._id


def at_top_level(graph: tf.Graph) -> bool:
    """Whether ops made now would be in `graph` itself, outside every function, loop and conditional."""
    return not (tf.executing_eagerly() or graph.building_function or graph._get_control_flow_context())


def is_eager_outside() -> bool:
    """Whether the code around all functions runs eagerly."""
    return ops.executing_eagerly_outside_functions()


def with_autograph(function: Any) -> Callable[..., Any]:
    """`function` with Python's `if` and `for` on tensors converted, as in a `tf.function`."""
    api = importlib.import_module("tensorflow.python.autograph.impl.api")
    converted = api.convert(recursive=True)(function)

    @functools.wraps(converted)
    def enabled(*arguments: Any, **keywords: Any) -> Any:
        with api.ag_ctx.ControlStatusCtx(api.ag_ctx.Status.ENABLED):  # also under `without_autograph`
            return converted(*arguments, **keywords)

    return enabled


def without_autograph(function: Any) -> Any:
    """A decorator: a `tf.function` calls `function` as it is written."""
    api = importlib.import_module("tensorflow.python.autograph.impl.api")
    return api.do_not_convert()(function) if IS_TF1 else api.do_not_convert(function)


def in_xla_computation() -> bool:
    return control_flow_util.GraphOrParentsInXlaContext(tf.get_default_graph())


def op_definition(graph: tf.Graph, op_type: str) -> Any:
    """The `OpDef` of a type of op."""
    return graph._get_op_def(op_type) if hasattr(graph, "_get_op_def") else graph.op_def_for_type(op_type)


def registered_kernels(op_type: str) -> Sequence[Any]:
    return kernels.get_registered_kernels_for_op(op_type).kernel


def is_ref(tensor: tf.Tensor) -> bool:
    """Whether `tensor` is the mutable output of a variable that is not a resource variable."""
    return tensor.dtype._is_ref_dtype


def takes_ref(op: tf.Operation, index: int) -> bool:
    return op._input_types[index]._is_ref_dtype


def in_v1_control_flow(op: tf.Operation) -> bool:
    is_junction = op.type in ("Switch", "Merge", "RefSwitch", "RefMerge", "Exit")
    return is_junction or control_flow_util.IsInWhileLoop(op) or control_flow_util.IsInCond(op)


def current_device() -> str:
    """The device that the enclosing scopes would give an op, found without making one."""
    scratch = tf.Graph()
    scratch._device_function_stack = tf.get_default_graph()._device_function_stack
    with scratch.as_default():
        return tf.no_op().device


def set_device(op: tf.Operation, device: str) -> None:
    op._set_device(device)


def dataset_options(dataset: Any) -> Any:
    with warnings.catch_warnings():
        # In a graph, TensorFlow 2 warns that a deserialized dataset would have lost them.
        warnings.simplefilter("ignore")
        return dataset.options()


def without_autotuner(dataset: Any) -> Any:
    """Closing a session waits for tf.data's tuning thread, which may sleep for a minute. A user's choice is kept."""
    if not hasattr(tf.data.experimental, "AutotuneOptions") or dataset_options(dataset).autotune.enabled is not None:
        return dataset
    options = tf.data.Options()
    options.autotune.enabled = False
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # as in dataset_options
        return dataset.prefetch(2).with_options(options)  # the tuner would have added this buffer


def replace_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    op._update_input(index, tensor)


def redirect(old: tf.Tensor, new: tf.Tensor, users: Sequence[tf.Operation]) -> None:
    """Have `users` take `new` in place of `old`."""
    for user in users:
        for index, tensor in enumerate(list(user.inputs)):
            if tensor is old:
                replace_input(user, index, new)


def set_control_inputs(op: tf.Operation, sources: Sequence[tf.Operation]) -> None:
    op._remove_all_control_inputs()
    op._add_control_inputs(list(sources))


def register_python_function(token: str, function: Callable[..., Any]) -> None:
    """In this process, ops with that token call `function`, for as long as something else keeps it alive."""
    importlib.import_module("tensorflow.python.ops.script_ops")._py_funcs._funcs[token] = function


def control_flow_context(place: Any) -> Any:
    """The innermost version 1 loop or conditional of an op, or the one that a graph is building. None outside all."""
    return place._get_control_flow_context()


def outside_loops(tensor: tf.Tensor) -> tf.Tensor:
    """The tensor itself, of which version 1 loops have made `tensor` their own."""
    while tensor.op.type == "Enter":
        tensor = tensor.op.inputs[0]
    return tensor


def spread_arguments(arguments: Sequence[Any], node: NodeDef) -> List[Tuple[Any, int]]:
    """For each input or output of `node`, the argument of its `OpDef` that it belongs to, and its place in that."""
    spread: List[Tuple[Any, int]] = []
    for argument in arguments:
        if argument.type_list_attr:
            count = len(node.attr[argument.type_list_attr].list.type)
        else:
            count = node.attr[argument.number_attr].i if argument.number_attr else 1
        spread += [(argument, index) for index in range(count)]
    return spread


def pure_call(function: Callable[..., Any], inputs: Sequence[tf.Tensor], dtypes: Any) -> Any:
    """A stateless `tf.py_func`, without its deprecation warning."""
    return importlib.import_module("tensorflow.python.ops.script_ops").py_func_common(function, inputs, dtypes, False)


def attribute_scope(graph: tf.Graph, attributes: Dict[str, tf.AttrValue]) -> ContextManager[None]:
    """Give these private attributes to each op made inside the scope."""
    return graph._attr_scope(attributes)


def create_op(
    op_type: str,
    inputs: List[tf.Tensor],
    name: str,
    attributes: Dict[str, Any],
    original: Optional[tf.Operation] = None,
) -> tf.Operation:
    """An op in the default graph. A run-time error in it also shows where the user made `original`."""
    graph = tf.get_default_graph()
    create: Callable[..., tf.Operation] = getattr(graph, "_create_op_internal", graph.create_op)
    # Only the original knows which old-style variables the op writes, and which it just reads.
    input_types = original._input_types if original and original.type == op_type and any(map(is_ref, inputs)) else None
    with graph._original_op(original):
        return create(op_type, inputs, None, input_types, name=name, attrs=attributes)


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


def set_error_message(error: tf.errors.OpError, message: str) -> None:
    error._message = message


def copy_handle_data(source: tf.Tensor, target: tf.Tensor) -> None:
    """Tell TensorFlow what a variable's handle or a tensor list holds. The gradients of loops need that."""
    module = "custom_gradient" if VERSION < (2, 5) else "handle_data_util"
    importlib.import_module("tensorflow.python.ops." + module).copy_handle_data(source, target)


def gradient_function(op: tf.Operation) -> Callable[..., Any]:
    return ops.get_gradient_function(op)


def registered_gradient(op_type: str) -> Callable[..., Any]:
    return ops._gradient_registry.lookup(op_type)


def set_attribute(op: tf.Operation, name: str, value: tf.AttrValue) -> None:
    op._set_attr(name, value)


def ping(session: tf.Session) -> None:
    """Wait for an answer from the server of a session that has run before, however busy its inter-op threads are.

    The server refuses an empty run without involving them. `Session.run` would not send one.
    """
    with contextlib.suppress(tf.errors.InvalidArgumentError):
        session._call_tf_sessionrun(None, {}, [], [], None)
