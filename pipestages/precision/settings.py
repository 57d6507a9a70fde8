"""The settings of a precision policy, and their checks."""

import dataclasses
import reprlib
from typing import Collection, Optional, Tuple

from pipestages.errors import UserError, suggest
from pipestages.precision import op_lists

DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
    **dict.fromkeys(("float16", "fp16", "half"), "float16"),
    **dict.fromkeys(("float32", "fp32", "none", "false", "no", "off")),
}


_FRACTION_BITS = {None: 23, "float16": 10, "bfloat16": 7}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The fields of a `PrecisionPolicy`, checked."""

    autocast: Optional[str] = None
    low_precision_ops: Optional[Collection[str]] = None
    float32_ops: Optional[Collection[str]] = None
    fused_adam: Optional[bool] = None
    fused_clip_norm: Optional[bool] = None
    dynamic_shapes: bool = False

    def __post_init__(self) -> None:
        low, wide = _given_list(self, "low_precision_ops"), _given_list(self, "float32_ops")
        if low is None:
            low = tuple(op for op in op_lists.LOW_PRECISION if op not in (wide or ()))
        if wide is None:
            wide = tuple(op for op in op_lists.FLOAT32 if op not in low)
        both = [op for op in low if op in wide]
        if both:
            raise UserError(f"Both low_precision_ops and float32_ops hold {', '.join(both)}. Keep each op in one.")
        for name in ("fused_adam", "fused_clip_norm", "dynamic_shapes"):
            if not isinstance(getattr(self, name), (bool, type(None))):
                raise UserError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        vars(self).update(autocast=_dtype_name(self.autocast), low_precision_ops=low, float32_ops=wide)

    @property
    def epsilon(self) -> float:
        """The machine epsilon of the narrowest type that the policy computes in."""
        return 2.0 ** -_FRACTION_BITS[self.autocast]


def _dtype_name(value: object) -> Optional[str]:
    name = str(getattr(value, "name", value)).strip().lower()
    if name not in DTYPES:
        raise UserError(f"autocast is {reprlib.repr(value)}, not bfloat16, float16 or float32.{suggest(name, DTYPES)}")
    return DTYPES[name]


def _given_list(policy: Settings, key: str) -> Optional[Tuple[str, ...]]:
    names = getattr(policy, key)
    if names is None:
        return None
    if isinstance(names, str) or not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise UserError(f"{key} must be a list of the names of ops, not {reprlib.repr(names)}.")
    return tuple(sorted({op_lists.spelling(name, key) for name in names}))
