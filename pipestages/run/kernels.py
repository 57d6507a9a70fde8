"""A training run's kernels decide its rounding, so a checkpoint records them, and a resumed run keeps them."""

import logging
from dataclasses import replace
from typing import Any, Dict, Optional

from pipestages.core.kernels import Kernels
from pipestages.engine import this_machine
from pipestages.run.runner import Runner
from pipestages.run.storage.checkpoints import Checkpoint

_logger = logging.getLogger(__name__)


def record(runner: Runner) -> Dict[str, Any]:
    """What a checkpoint keeps of a built runner's kernels."""
    return {} if runner.kernels is None else {"kernels": str(runner.kernels), "machine": this_machine()}


def keep_kernels(runner: Runner, resumed: Optional[Checkpoint]) -> None:
    """Before `runner` is built, give it the kernels that `resumed` began with, unless the config names others."""
    if resumed is None or runner.options.get("kernels") is not None or "expected_steps" not in runner.options:
        return
    if resumed.training.get("machine", this_machine()) != this_machine():
        return _logger.info("The run began on another kind of machine, so its kernels are chosen anew.")
    # A record that names none is from before there was a choice: one micro-batch at a time, and the rest by rule.
    kernels = Kernels.parse(resumed.training.get("kernels", "in_flight=1"))
    runner.options["kernels"] = kernels if runner.options.get("jit") is None else replace(kernels, xla=None)
