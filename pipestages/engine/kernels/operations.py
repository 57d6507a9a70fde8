"""The ops that may go into a compiled function.

XLA has no way back once a function must be compiled, and it clamps or ignores many values that TensorFlow refuses. So
only the ops listed here are compiled: XLA has each of them, and none can hide an error. Any other op runs on its own
kernel, between two functions.
"""

import enum
from typing import Dict, FrozenSet, List, Set

from pipestages import tfcompat
from pipestages.engine.analyse.dataflow import Dataflow, Rate
from pipestages.graph.effects import PURE
from pipestages.tfcompat import tf


def _names(text: str) -> FrozenSet[str]:
    return frozenset(text.split())


VIEWS = _names("Identity StopGradient PreventGradient Snapshot Reshape ExpandDims Squeeze EnsureShape")
ELEMENTWISE = _names(
    """
    Abs Acos Acosh Add AddN AddV2 Asin Asinh Atan Atan2 Atanh BiasAdd BitwiseAnd BitwiseOr BitwiseXor Cast Ceil
    ClipByValue Cos Cosh Div DivNoNan Elu EluGrad Equal Erf Erfc Exp Expm1 Floor FloorDiv FloorMod Greater
    GreaterEqual Inv Invert IsFinite IsInf IsNan LeakyRelu LeakyReluGrad Less LessEqual Log Log1p LogicalAnd
    LogicalNot LogicalOr Maximum Minimum Mul MulNoNan Neg NotEqual OnesLike Pow RealDiv Reciprocal ReciprocalGrad Relu
    Relu6 Relu6Grad ReluGrad Rint Round Rsqrt RsqrtGrad Select SelectV2 Selu SeluGrad Sigmoid SigmoidGrad Sign Sin
    Sinh Softplus SoftplusGrad Softsign SoftsignGrad Sqrt SqrtGrad Square SquaredDifference Sub Tan Tanh TanhGrad
    Xdivy Xlogy ZerosLike
    """
)
SHAPES = _names("Shape ShapeN Size Rank")
# They have tuned kernels of their own, which `xla="elementwise"` keeps.
CONTRACTIONS = _names(
    """
    AvgPool AvgPoolGrad BatchMatMul BatchMatMulV2 Conv2D Conv2DBackpropFilter Conv2DBackpropInput Conv3D
    Conv3DBackpropFilterV2 Conv3DBackpropInputV2 DepthwiseConv2dNative DepthwiseConv2dNativeBackpropFilter
    DepthwiseConv2dNativeBackpropInput Einsum FusedBatchNormGradV3 FusedBatchNormV3 MatMul MaxPool MaxPoolGrad
    """
)
# TensorFlow checks their indices, and `buffers.index_checks` does so for the compiled forms in segments.
INDEXED = _names(
    "GatherNd GatherV2 SparseSoftmaxCrossEntropyWithLogits TensorScatterAdd TensorScatterSub UnsortedSegmentSum"
)
VARIABLE_ACCESSES = _names(
    """
    AssignAddVariableOp AssignSubVariableOp AssignVariableOp ReadVariableOp ResourceApplyAdagrad ResourceApplyAdam
    ResourceApplyGradientDescent ResourceApplyKerasMomentum ResourceApplyMomentum ResourceApplyRMSProp
    """
)
_OTHERS = _names(
    """
    All Any ArgMax ArgMin BiasAddGrad BroadcastGradientArgs BroadcastTo ConcatOffset ConcatV2 Const Cumsum
    DepthToSpace DynamicStitch Fill IdentityN InvertPermutation L2Loss LogSoftmax MatrixBandPart Max Mean Min NoOp
    OneHot Pack Pad PadV2 Prod Range ReverseV2 Slice Softmax SoftmaxCrossEntropyWithLogits SpaceToDepth Split SplitV
    StatelessRandomUniformFullIntV2 StridedSlice StridedSliceGrad Sum Tile Transpose Unpack XlaOptimizationBarrier
    """
)
COMPILABLE = VIEWS | ELEMENTWISE | SHAPES | CONTRACTIONS | INDEXED | VARIABLE_ACCESSES | _OTHERS
UNIFORM_DTYPES = {tf.float32: 23, tf.float16: 10, tf.bfloat16: 7}  # the random bits in each

_FLOATS = (tf.float16, tf.bfloat16, tf.float32, tf.float64)
_DTYPES = {*_FLOATS, tf.bool, tf.uint8, tf.int8, tf.int16, tf.int32, tf.int64, tf.uint32, tf.uint64, tf.resource}
_DIVISIONS = ("Div", "FloorDiv", "FloorMod", "RealDiv", "Pow")
# An integer input of any other type attribute gives a shape, an axis or an offset, which XLA needs as it compiles.
_DATA_TYPE_ATTRIBUTES = ("T", "SrcT", "TI", "Tparams", "Tindices", "Tlabels", "dtype")
_ALL_STATIC = ("BroadcastGradientArgs", "DynamicStitch", "InvertPermutation", "RandomUniform")


class _Depends(enum.IntEnum):
    """What a tensor's value depends on."""

    NOTHING = 0
    SHAPES = 1  # that vary between micro-batches
    DATA = 2


def has_xla_form(op: tf.Operation) -> bool:
    """Whether XLA has this op, for its dtypes and attributes."""
    if op.type not in COMPILABLE or any(tensor.dtype not in _DTYPES for tensor in (*op.inputs, *op.outputs)):
        return False
    if op.type == "Einsum":  # XLA takes no diagonals, and sums over nothing but what two operands share
        operands, _, result = op.get_attr("equation").decode().replace("...", "").partition("->")
        labels = operands.replace(",", "") + result
        return all(len(set(one)) == len(one) for one in [*operands.split(","), result]) and all(
            labels.count(label) > 1 for label in labels
        )
    if op.type == "Cast":
        return not op.get_attr("Truncate")
    if op.type == "MaxPool" or op.type == "MaxPoolGrad":
        return op.get_attr("padding") != b"EXPLICIT"
    return not (op.type == "ResourceApplyAdam" and op.get_attr("use_nesterov"))


def compilable_ops(flow: Dataflow, with_varying_shapes: bool) -> Set[tf.Operation]:
    """The traced ops that may be compiled. XLA compiles anew for each shape, so those that vary are a choice."""
    depends: Dict[tf.Tensor, _Depends] = {}
    varying: Set[tf.Tensor] = set()
    found = set()
    for op in flow.ops:
        is_checked = op.type not in INDEXED or flow.rates[op] is Rate.MICRO_BATCH
        is_known = is_checked and _hides_no_error(op) and bool(flow.needs(op) or op.type == "Const")
        static = max((depends[t] for t in _static_inputs(op)), default=0) if is_known else _Depends.DATA
        gets_varying = not varying.isdisjoint(op.inputs)
        if static or gets_varying:
            varying.update(tensor for tensor in op.outputs if not tensor.shape.is_fully_defined())
        if op.type in SHAPES:
            value = _Depends.SHAPES if gets_varying else _Depends.NOTHING
        elif is_known and flow.effects(op) == PURE:
            value = max((depends[tensor] for tensor in op.inputs), default=_Depends.NOTHING)
        else:
            value = _Depends.DATA
        depends.update(dict.fromkeys(op.outputs, value))
        if static < _Depends.DATA and (with_varying_shapes or not (static or gets_varying)):
            found.add(op)
    return found


def _hides_no_error(op: tf.Operation) -> bool:
    if op.type == "RandomUniform":
        return op.outputs[0].dtype in UNIFORM_DTYPES
    if op.type in _DIVISIONS and op.outputs[0].dtype.is_integer:
        divisor = tf.get_static_value(op.inputs[1])
        return divisor is not None and bool((divisor > 0).all()) and has_xla_form(op)
    if op.type == "GatherV2" and (tf.get_static_value(op.inputs[2]) is None or op.inputs[0].shape.rank is None):
        return False
    if (
        op.type in ("GatherNd", "TensorScatterAdd", "TensorScatterSub")
        and not op.inputs[1].shape[-1:].is_fully_defined()
    ):
        return False
    return has_xla_form(op) and not ("bad_indices_policy" in op.node_def.attr and op.get_attr("bad_indices_policy"))


def _static_inputs(op: tf.Operation) -> List[tf.Tensor]:
    integers = [(index, tensor) for index, tensor in enumerate(op.inputs) if tensor.dtype.is_integer]
    if not integers or op.type in _ALL_STATIC:
        return [tensor for _, tensor in integers]
    arguments = tfcompat.spread_arguments(tfcompat.op_definition(op.graph, op.type).input_arg, op.node_def)
    return [tensor for index, tensor in integers if arguments[index][0].type_attr not in _DATA_TYPE_ATTRIBUTES]
