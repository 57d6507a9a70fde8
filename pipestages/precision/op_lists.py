"""The names of ops that steer autocast. A name stands for every version of its op: `Add` is also `AddV2`."""

import re
from typing import Tuple

from pipestages.errors import UserError, suggest


def words(text: str) -> Tuple[str, ...]:
    return tuple(text.split())


LOW_PRECISION = words("BatchMatMul Conv2D Conv2DBackpropInput Conv3D DepthwiseConv2dNative Einsum MatMul")
FLOAT32 = words(
    "Exp L2Loss Log LogSoftmax Mean Pow Rsqrt Softmax SoftmaxCrossEntropyWithLogits "
    "SparseSoftmaxCrossEntropyWithLogits Sqrt Square SquaredDifference Sum"
)
# Unless a list names them, these run in low precision when their activations already are in it. They move values, or
# round them once.
FOLLOWING = words(
    "Add AddN AvgPool BiasAdd Concat Elu Erf Erfc ExpandDims FusedBatchNorm Gather LeakyRelu MaxPool Maximum Minimum "
    "Mul Neg Pack Pad RealDiv Relu Relu6 Reshape Select Selu Sigmoid Slice Split SplitV Squeeze StridedSlice Sub Tanh "
    "Tile Transpose Unpack"
)
_COMMON = frozenset({*LOW_PRECISION, *FLOAT32, *FOLLOWING})


def family(op_type: str) -> str:
    """The name of an op without its version."""
    return re.sub(r"[Vv]\d$", "", op_type)


def spelling(name: str, where: str) -> str:
    """`name` as TensorFlow spells it, without its version."""
    wanted = family(name.strip()).lower()
    known = {common.lower(): common for common in _COMMON}
    if wanted not in known:  # only a rare op is worth the wait for TensorFlow
        from pipestages.tfcompat import tf

        known.update((family(op).lower(), family(op)) for op in dir(tf.raw_ops) if op[0].isupper())
    if wanted not in known:
        raise UserError(f"{where}: {name!r} is not a TensorFlow op.{suggest(name, known.values())}")
    return known[wanted]
