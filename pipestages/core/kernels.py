"""`Kernels`: how the engine runs a pipeline's ops. It changes speed and rounding, and nothing else."""

import re
from dataclasses import dataclass
from typing import Any, Dict, Mapping, Optional

from pipestages.base import values
from pipestages.base.documents import normal_spelling
from pipestages.errors import UserError, suggest

_FIELDS: Dict[str, values.ValueType] = {
    "xla": values.choice("none", "elementwise", "all"),
    "matmul": values.choice("plain", "batched", "transposed"),
    "in_flight": values.integer(1, 1024),
    "threads": values.integer(1, 4096),
}


@dataclass(frozen=True)
class Kernels:
    """A choice of kernels and threads for the engine. A field that is None is left to the engine's rule.

    `str()` gives the text that `parse`, the `kernels` argument of `pipeline()` and the config key take.

    Args:
        xla: what XLA compiles: "none", "elementwise" (products and convolutions keep their own kernels) or "all".
        matmul: "plain" leaves matrix products as they are. "batched" runs those that are not compiled as batches of
            one, and "transposed" transposes a first operand in a pass of its own. Each reaches other kernels.
        in_flight: how many micro-batches each device may work on at once.
        threads: how many threads may share one CPU kernel.

    Example:
        >>> import pipestages as ps
        >>> print(ps.Kernels(xla="all", in_flight=2))
        xla=all in_flight=2
        >>> ps.Kernels.parse("threads=4").threads
        4
    """

    xla: Optional[str] = None
    matmul: Optional[str] = None
    in_flight: Optional[int] = None
    threads: Optional[int] = None

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            object.__setattr__(self, name, values.checked(f"In kernels, {name}", value, _FIELDS[name]))

    @classmethod
    def parse(cls, value: object) -> "Kernels":
        """Read a choice of kernels.

        Args:
            value: text such as "xla=all in_flight=2", a mapping of the fields, or a `Kernels`.
        """
        if isinstance(value, Kernels):
            return value
        if isinstance(value, Mapping):
            pairs = list(value.items())
        else:
            words = re.sub(r"\s*=\s*", "=", str(value)).replace(",", " ").split()
            if not words or any(word.count("=") != 1 for word in words):
                raise UserError(f"kernels is {value!r}; expected text such as 'xla=all in_flight=2'.")
            pairs = [word.split("=") for word in words]  # type: ignore[misc]
        fields: Dict[str, Any] = {}
        for spelt, setting in pairs:
            name = normal_spelling(spelt)
            if name not in _FIELDS:
                raise UserError(f"kernels has no {spelt!r}, only {', '.join(_FIELDS)}.{suggest(name, _FIELDS)}")
            if name in fields:
                raise UserError(f"kernels gives {name} twice. Keep one.")
            fields[name] = setting
        return cls(**fields)

    def given(self) -> Dict[str, Any]:
        """The fields that are not None, by name."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.given().items())
