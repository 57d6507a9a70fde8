"""Habana's gaudi_config.json as the settings of a policy."""

from typing import Any, Dict, Iterable, List, Mapping, Set

from pipestages.base.notices import report_once
from pipestages.errors import UserError, suggest
from pipestages.precision.op_lists import words

SWITCHES = {
    "use_fused_adam": "fused_adam",
    "use_fused_clip_norm": "fused_clip_norm",
    "use_dynamic_shapes": "dynamic_shapes",
}
AUTOCAST, LOW_PRECISION_KEY, FLOAT32_KEY = "use_torch_autocast", "autocast_bf16_ops", "autocast_fp32_ops"
# Habana's own mixed precision came before PyTorch's autocast. Releases that have both save the keys of both.
HMP, HMP_LISTS = "use_habana_mixed_precision", ("hmp_bf16_ops", "hmp_fp32_ops")
LISTS = (LOW_PRECISION_KEY, FLOAT32_KEY, *HMP_LISTS)
KEYS = (AUTOCAST, HMP, *LISTS, *SWITCHES)
BOOKKEEPING = ("optimum_version", "transformers_version", "hmp_is_verbose", "hmp_opt_level")

_LOW_PRECISION = words("add addmm bmm div dropout gelu iadd linear layer_norm matmul mm rsub softmax truediv")
_FLOAT32 = words("embedding nll_loss log_softmax")

# PyTorch's names, and the TensorFlow ops that do their work. TensorFlow builds dropout and layer_norm from general
# arithmetic, which cannot be listed without converting all of it.
_TABLE = {
    "add iadd radd": "Add",
    "addmm linear": "MatMul BiasAdd",
    "avg_pool2d": "AvgPool",
    "baddbmm bmm": "BatchMatMul",
    "batch_norm": "FusedBatchNorm",
    "cat": "Concat",
    "conv1d conv2d": "Conv2D DepthwiseConv2dNative",
    "conv3d": "Conv3D",
    "conv_transpose1d conv_transpose2d": "Conv2DBackpropInput",
    "convolution": "Conv2D Conv3D DepthwiseConv2dNative",
    "cross_entropy cross_entropy_loss nll_loss": "SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits",
    "div idiv itruediv truediv": "RealDiv",
    "einsum": "Einsum",
    "embedding": "Gather",
    "erf": "Erf",
    "exp": "Exp",
    "gelu": "Erf Erfc",
    "imul mul rmul": "Mul",
    "isub rsub sub": "Sub",
    "leaky_relu": "LeakyRelu",
    "log": "Log",
    "log_softmax": "LogSoftmax",
    "matmul": "MatMul BatchMatMul",
    "max_pool2d": "MaxPool",
    "mean": "Mean",
    "mm mv": "MatMul",
    "mse_loss": "SquaredDifference",
    "neg": "Neg",
    "pow": "Pow Square",
    "relu": "Relu",
    "rsqrt": "Rsqrt",
    "sigmoid": "Sigmoid",
    "softmax": "Softmax",
    "sqrt": "Sqrt",
    "stack": "Pack",
    "sum": "Sum",
    "tanh": "Tanh",
}
_COUNTERPARTS = {name: ops.split() for names, ops in _TABLE.items() for name in names.split()}


def translated(settings: Mapping[str, Any]) -> Dict[str, Any]:
    """A policy's arguments for Habana's settings, whose types have been checked."""
    arguments = {ours: settings[theirs] for theirs, ours in SWITCHES.items() if theirs in settings}
    low_key, wide_key = _keys_of_lists(settings)
    low, wide = (set(map(_plain, settings.get(key, ()))) for key in (low_key, wide_key))
    if low & wide:
        raise UserError(f"Both {low_key} and {wide_key} hold {_listed(low & wide)}. Keep each op in one.")
    if not (settings.get(AUTOCAST) or settings.get(HMP)):
        return dict(arguments, autocast=None) if AUTOCAST in settings or HMP in settings else arguments
    low = low if low_key in settings else set(_LOW_PRECISION) - wide
    wide = wide if wide_key in settings else set(_FLOAT32) - low
    _report_unmatched((low | wide) - set(_COUNTERPARTS))
    low_ops, wide_ops = _counterparts(low), _counterparts(wide)
    if low_ops & wide_ops:
        report_once(f"Both of the Gaudi config's lists lead to {_listed(low_ops & wide_ops)}, which stays in float32.")
    return dict(arguments, autocast="bfloat16", low_precision_ops=low_ops - wide_ops, float32_ops=wide_ops)


def _keys_of_lists(settings: Mapping[str, Any]) -> List[str]:
    """The keys of the two lists: those of the method that is switched on, or else the other's."""
    kinds = zip((LOW_PRECISION_KEY, FLOAT32_KEY), HMP_LISTS)
    ranked = [keys if settings.get(AUTOCAST) else keys[::-1] for keys in kinds]
    return [first if first in settings else second for first, second in ranked]


def _plain(name: str) -> str:
    """Without the namespace, the overload and the underscores: `aten::add_.Tensor` is `add`."""
    return name.rpartition("::")[2].partition(".")[0].strip("_").lower()


def _counterparts(names: Iterable[str]) -> Set[str]:
    return {op for name in names for op in _COUNTERPARTS.get(name, ())}


def _report_unmatched(names: Set[str]) -> None:
    misspelt: List[str] = sorted(names.difference(_LOW_PRECISION))
    if names:
        report_once(
            f"These PyTorch ops of the Gaudi config have no counterpart here, and steer nothing: {_listed(names)}."
            + (suggest(misspelt[0], _COUNTERPARTS) if len(misspelt) == 1 else "")
        )


def _listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(names))
