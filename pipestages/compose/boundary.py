"""The values that pass from one stage to the next. On an IPU they can only be a flat tuple of tensors."""

import numbers
from typing import Any, Dict, FrozenSet, Mapping, Sequence, Tuple

import numpy as np

from pipestages.errors import UserError
from pipestages.tfcompat import is_tensor, nest, tf

_CONSTANTS = (type(None), numbers.Number, str, bytes, np.ndarray, np.generic, tf.DType, tf.TensorShape)
_TENSOR = object()


class Boundary:
    """The layout of the values that one stage hands on.

    Their tensors go through the pipeline. Constants and variables, which any stage may use, stay here.

    Attributes:
        dropped: the names that were not handed on, at this cut or an earlier one.
    """

    def __init__(self, stage: int, values: Mapping[str, Any], dropped: FrozenSet[str]) -> None:
        for name, value in values.items():
            for leaf in nest.flatten(value):
                if not (is_tensor(leaf) or isinstance(leaf, _CONSTANTS) or hasattr(leaf, "assign")):
                    raise UserError(
                        f"The value {name!r} cannot leave stage {stage}: it holds a {type(leaf).__name__}. Only "
                        "tensors, variables and constants, alone or in tuples, lists and dicts, can cross a cut."
                    )
        self._layout = nest.map_structure(lambda leaf: _TENSOR if is_tensor(leaf) else leaf, dict(values))
        self.dropped = dropped

    @staticmethod
    def pack(values: Mapping[str, Any]) -> Tuple[tf.Tensor, ...]:
        return tuple(leaf for leaf in nest.flatten(dict(values)) if is_tensor(leaf))

    def unpack(self, tensors: Sequence[tf.Tensor]) -> Dict[str, Any]:
        remaining = iter(tensors)
        return nest.map_structure(lambda leaf: next(remaining) if leaf is _TENSOR else leaf, self._layout)
