"""The ops that may go into a compiled function.

XLA has no way back once a function must be compiled, and it clamps or ignores many values that TensorFlow refuses. So
only the ops listed here are compiled: XLA has each of them, and none can hide an error. Any other op runs on its own
kernel, between two functions.
"""

import enum
import re
from typing import Collection, Dict, FrozenSet, List, Set

from pipestages import tfcompat
from pipestages.engine.analyse.dataflow import Dataflow, Rate
from pipestages.engine.trace import marks
from pipestages.graph.effects import PURE
from pipestages.tfcompat import tf


def _names(text: str) -> FrozenSet[str]:
    return frozenset(text.split())


VIEWS = _names("Identity StopGradient PreventGradient Snapshot Reshape ExpandDims Squeeze EnsureShape")
ELEMENTWISE = _names(
    """
    Abs Acos Acosh Add AddN AddV2 Asin Asinh Atan Atan2 Atanh BiasAdd BitwiseAnd BitwiseOr BitwiseXor Cast Ceil
    Cos Cosh Div DivNoNan Elu EluGrad Equal Erf Erfc Exp Expm1 Floor FloorDiv FloorMod Greater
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
    DepthToSpace DynamicStitch Fill IdentityN InvertPermutation L2Loss LogSoftmax Max Mean Min NoOp
    OneHot Pack Pad PadV2 Prod Range ReverseV2 Slice Softmax SoftmaxCrossEntropyWithLogits SpaceToDepth Split SplitV
    StatelessRandomUniformFullIntV2 StridedSlice StridedSliceGrad Sum Tile Transpose Unpack XlaOptimizationBarrier
    """
)
COMPILABLE = VIEWS | ELEMENTWISE | SHAPES | CONTRACTIONS | INDEXED | VARIABLE_ACCESSES | _OTHERS
UNIFORM_DTYPES = {tf.float32: 23, tf.float16: 10, tf.bfloat16: 7}  # the random bits in each

_DTYPES = {*UNIFORM_DTYPES, tf.float64, tf.bool, tf.int32, tf.int64, tf.uint32, tf.uint64, tf.resource}
_NARROW = {tf.uint8, tf.int8, tf.int16}  # XLA lacks some ops on these and overflows otherwise, so it only widens them
# With one of these set so, XLA refuses the op or computes something else.
_ATTRIBUTES = {
    "Truncate": True,
    "use_nesterov": True,
    "incompatible_shape_error": False,
    "bad_indices_policy": b"IGNORE",
}
_DIVISIONS = ("Div", "FloorDiv", "FloorMod", "RealDiv", "Pow")
# An integer input of any other type attribute gives a shape, an axis or an offset, which XLA needs as it compiles.
_DATA_TYPE_ATTRIBUTES = ("T", "SrcT", "TI", "Tparams", "Tindices", "Tlabels", "dtype")
_ALL_STATIC = ("BroadcastGradientArgs", "DynamicStitch", "InvertPermutation", "RandomUniform", "Range")


class _Depends(enum.IntEnum):
    """What a tensor's value depends on."""

    NOTHING = 0
    SHAPES = 1  # that vary between micro-batches
    DATA = 2


def has_xla_form(op: tf.Operation) -> bool:
    """Whether XLA has this op, for its dtypes and attributes."""
    operands = [tensor for tensor in op.inputs if not (op.type == "Cast" and tensor.dtype in _NARROW)]
    if op.type not in COMPILABLE or any(tensor.dtype not in _DTYPES for tensor in (*operands, *op.outputs)):
        return False
    if op.type == "Einsum":  # XLA takes no diagonals, and sums over nothing but what two operands share
        terms = re.split(",|->", op.get_attr("equation").decode().replace("...", ""))
        return all(term.count(label) == 1 < "".join(terms).count(label) for term in terms for label in term)
    if op.type in ("MaxPool", "MaxPoolGrad"):
        return op.get_attr("padding") != b"EXPLICIT"
    if op.type in ("Round", "Rint"):
        return op.outputs[0].dtype.is_floating
    given = () if op.type.endswith("Momentum") else _ATTRIBUTES.keys() & op.node_def.attr.keys()
    return all(op.get_attr(name) != _ATTRIBUTES[name] for name in given)


def compilable_ops(flow: Dataflow, with_varying_shapes: bool, steady: Collection[tf.Tensor] = ()) -> Set[tf.Operation]:
    """The traced ops that may be compiled. XLA compiles anew for each shape, so those that vary are a choice.

    The shapes of `steady` count as fixed, although they are not known yet.
    """
    depends: Dict[tf.Tensor, _Depends] = {}
    varying: Set[tf.Tensor] = set()
    found = set()
    for op in flow.ops:
        is_checked = op.type not in INDEXED or flow.rates[op] is Rate.MICRO_BATCH
        is_known = is_checked and _hides_no_error(op) and bool(flow.needs(op) or op.type == "Const")
        is_known = is_known and marks.mark_of(op).meaning is not marks.Meaning.POSITION
        static = max((depends[t] for t in _static_inputs(op)), default=0) if is_known else _Depends.DATA
        gets_varying = not varying.isdisjoint(op.inputs)
        if static or gets_varying or op.type == "ReadVariableOp":
            varying.update(t for t in op.outputs if not t.shape.is_fully_defined() and t not in steady)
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
    takes_vectors = op.type in ("GatherNd", "TensorScatterAdd", "TensorScatterSub")
    return has_xla_form(op) and (not takes_vectors or op.inputs[1].shape[-1:].is_fully_defined())


def _static_inputs(op: tf.Operation) -> List[tf.Tensor]:
    if op.type in _ALL_STATIC:
        return list(op.inputs)
    arguments = tfcompat.spread_arguments(tfcompat.op_definition(op.graph, op.type).input_arg, op.node_def)
    pairs = zip(op.inputs, arguments)
    return [t for t, (argument, _) in pairs if t.dtype.is_integer and argument.type_attr not in _DATA_TYPE_ATTRIBUTES]
