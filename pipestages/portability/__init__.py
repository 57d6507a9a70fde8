"""The portability check: it lists what an IPU would refuse in a pipeline, or do differently from the engine."""

from pipestages.portability.check import check_portable
from pipestages.portability.finding import Finding

__all__ = ["Finding", "check_portable"]
